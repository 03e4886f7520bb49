"""The three things that `kernel=` can be: a built-in kernel, the user's own, or `"precomputed"`."""

from collections.abc import Callable
from typing import Any, Literal

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float

from jaxmask._core.checks import ArrayLike, as_float
from jaxmask._core.entry import jitted, mask_from_host
from jaxmask._core.precision import nan_unless, unfolded
from jaxmask._core.sharding import on_any_mesh
from jaxmask._diversity.kernels import Kernel
from jaxmask._diversity.samples import as_given, as_kept, as_samples

KernelLike = Kernel | Callable[[Array, Array], ArrayLike] | Literal["precomputed"]


def check_kernel(kernel: KernelLike, given: ArrayLike | None) -> None:
    named = isinstance(kernel, str)
    if isinstance(kernel, type):
        raise TypeError(f"`kernel` is a class. Pass an instance: `{kernel.__name__}()`.")
    if not (kernel == "precomputed" if named else callable(kernel)):
        raise (ValueError if named else TypeError)(
            "`kernel` must be a kernel such as `InverseKernel()`, a function `(x, y) -> matrix` "
            f'or "precomputed", with the matrix passed as `x`; got {kernel!r:.60}.'
        )
    if named and given is not None:
        raise ValueError(
            '`given` needs a kernel that can measure it, which "precomputed" cannot. Pass the '
            "Schur complement of the given samples as `x`, or pass the samples and their kernel."
        )


def resolve(
    x: ArrayLike,
    kernel: KernelLike,
    sample_axis: int | None,
    where: ArrayLike | None,
    given: ArrayLike | None = None,
) -> tuple[Any, Kernel | None, int | None, Any]:
    """`x`, `kernel`, `sample_axis` and `given` for a jitted function.

    No kernel means that `x` is the matrix. It then starts with a row for each row of `given`.
    The user's own kernel is called here, outside `jit`, whose cache would not notice a change in
    what the function closes over.
    """
    check_kernel(kernel, given)
    if isinstance(kernel, Kernel):
        return x, kernel, sample_axis, given
    if isinstance(kernel, str):
        return x, None, sample_axis, None
    given, samples = split_off_given(x, sample_axis, where, given)
    return on_any_mesh(lambda x: call_kernel(kernel, x, x))(samples), None, None, given


@jitted("sample_axis", where=mask_from_host)
def split_off_given(
    x: ArrayLike, sample_axis: int | None, where: ArrayLike | None, given: ArrayLike | None
) -> tuple[Array | None, Array]:
    """The rows of the given samples, and those followed by the rows of `x`."""
    samples, _ = as_samples(x, sample_axis, where)
    if given is None:
        return None, samples
    count, samples = as_given(given, samples, sample_axis)
    return samples[:count], samples


def call_kernel(kernel: Callable[[Array, Array], ArrayLike], x: Array, y: Array) -> Array:
    matrix = jnp.asarray(kernel(x, y))
    if matrix.shape != (len(x), len(y)):
        raise ValueError(
            f"`kernel` returned shape {matrix.shape} for {len(x)} and {len(y)} samples. It must "
            "return their whole matrix; use `jax.vmap` twice on a function of two samples."
        )
    return matrix


def as_set(
    x: ArrayLike, kernel: Any, sample_axis: int | None, where: ArrayLike | None, given: int = 0
) -> tuple[Array, Array | None, float | None]:
    """The samples, or with no kernel their matrix; the kept rows; and that matrix's slack.

    The mask leaves out the `given` rows with which a matrix starts.
    """
    if kernel is None:
        return _as_kernel_matrix(x, sample_axis, where, given)
    return *as_samples(x, sample_axis, where), None


def slack_for(given: DTypeLike, working: DTypeLike) -> float:
    """An eigenvalue further below zero than this share of the largest makes a matrix indefinite."""
    rounding = jnp.finfo(given).eps if jnp.issubdtype(given, jnp.floating) else 0
    return max(float(jnp.finfo(working).eps) ** 0.5, float(rounding))


def _as_kernel_matrix(
    x: ArrayLike, sample_axis: int | None, where: ArrayLike | None, given: int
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
    kept = as_kept(where, len(matrix) - given)
    if kept is not None:
        rows = jnp.pad(kept, (given, 0), constant_values=True)
        matrix = jnp.where(rows[:, None] & rows[None, :], matrix, 0)
    slack = slack_for(jnp.asarray(x).dtype, matrix.dtype)
    # Asymmetry changes a determinant or an eigenvalue only in second order.
    lopsided = jnp.abs(matrix - matrix.T) > slack**0.5 * jnp.abs(matrix).max(initial=0)
    return nan_unless(~lopsided.any(), matrix + (matrix.T - matrix) / 2), kept, slack
