"""The three things that `kernel=` can be: a built-in kernel, the user's own, or `"precomputed"`."""

from collections.abc import Callable
from typing import Any, Literal

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float

from jaxmask._core.checks import ArrayLike, as_float
from jaxmask._core.precision import nan_unless, unfolded
from jaxmask._core.sharding import on_any_mesh
from jaxmask._diversity.kernels import Kernel
from jaxmask._diversity.samples import as_kept, as_samples

KernelLike = Kernel | Callable[[Array, Array], ArrayLike] | Literal["precomputed"]


def check_kernel(kernel: KernelLike) -> None:
    named = isinstance(kernel, str)
    if isinstance(kernel, type):
        raise TypeError(f"`kernel` is a class. Pass an instance: `{kernel.__name__}()`.")
    if not (kernel == "precomputed" if named else callable(kernel)):
        raise (ValueError if named else TypeError)(
            "`kernel` must be a kernel such as `InverseKernel()`, a function `(x, y) -> matrix` "
            f'or "precomputed", with the matrix passed as `x`; got {kernel!r:.60}.'
        )


def resolve(
    x: ArrayLike, kernel: KernelLike, sample_axis: int | None, where: ArrayLike | None
) -> tuple[Any, Kernel | None, int | None]:
    """`x`, `kernel` and `sample_axis` for a jitted function; no kernel means `x` is the matrix.

    The user's own kernel is called here, outside `jit`, whose cache would not notice a change in
    what the function closes over.
    """
    check_kernel(kernel)
    if isinstance(kernel, Kernel):
        return x, kernel, sample_axis
    if isinstance(kernel, str):
        return x, None, sample_axis
    samples, _ = as_samples(x, sample_axis, where)
    return on_any_mesh(lambda x: call_kernel(kernel, x, x))(samples), None, None


def call_kernel(kernel: Callable[[Array, Array], ArrayLike], x: Array, y: Array) -> Array:
    matrix = jnp.asarray(kernel(x, y))
    if matrix.shape != (len(x), len(y)):
        raise ValueError(
            f"`kernel` returned shape {matrix.shape} for {len(x)} and {len(y)} samples. It must "
            "return their whole matrix; use `jax.vmap` twice on a function of two samples."
        )
    return matrix


def as_set(
    x: ArrayLike, kernel: Any, sample_axis: int | None, where: ArrayLike | None
) -> tuple[Array, Array | None, float | None]:
    """The samples, or with no kernel their matrix; the kept rows; and that matrix's slack."""
    if kernel is None:
        return _as_kernel_matrix(x, sample_axis, where)
    return *as_samples(x, sample_axis, where), None


def slack_for(given: DTypeLike, working: DTypeLike) -> float:
    """An eigenvalue further below zero than this share of the largest makes a matrix indefinite."""
    rounding = jnp.finfo(given).eps if jnp.issubdtype(given, jnp.floating) else 0
    return max(float(jnp.finfo(working).eps) ** 0.5, float(rounding))


def _as_kernel_matrix(
    x: ArrayLike, sample_axis: int | None, where: ArrayLike | None
) -> tuple[Float[Array, "n n"], Array | None, float]:
    """A given matrix with zeros behind the mask, the kept rows, and the rounding to forgive it."""
    matrix = unfolded(as_float("x", x))
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise ValueError(
            f"A precomputed `x` must be a square matrix, got shape {matrix.shape}. "
            "Use `jax.vmap` for a batch of them."
        )
    if sample_axis is not None:
        raise ValueError(
            f"`sample_axis={sample_axis}` means nothing for a precomputed `x`; omit it."
        )
    kept = as_kept(where, len(matrix))
    if kept is not None:
        matrix = jnp.where(kept[:, None] & kept[None, :], matrix, 0)
    slack = slack_for(jnp.asarray(x).dtype, matrix.dtype)
    # Asymmetry changes a determinant or an eigenvalue only in second order.
    lopsided = jnp.abs(matrix - matrix.T) > slack**0.5 * jnp.abs(matrix).max(initial=0)
    return nan_unless(~lopsided.any(), matrix + (matrix.T - matrix) / 2), kept, slack
