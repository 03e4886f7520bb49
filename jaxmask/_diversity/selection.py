"""Picking a diverse subset: greedy maximisation of the determinant."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial
from jaxtyping import Bool, Int

from jaxmask._core.checks import ArrayLike, as_int
from jaxmask._core.distances import distances_to
from jaxmask._core.entry import jitted
from jaxmask._core.metrics import unit_rows
from jaxmask._core.precision import matmul
from jaxmask._diversity.greedy import Similarity, greedy
from jaxmask._diversity.kernels import (
    CosineKernel,
    DistanceKernel,
    InverseKernel,
    Kernel,
    with_device_leaves,
)
from jaxmask._diversity.samples import as_samples, per_sample
from jaxmask._diversity.sources import KernelLike, as_kernel_matrix, call_kernel, check_kernel


def select_diverse(
    x: ArrayLike,
    k: int,
    *,
    kernel: KernelLike = InverseKernel(),
    sample_axis: int | None = None,
    quality: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> tuple[Int[Array, " k"], Bool[Array, " k"]]:
    """Pick `k` samples one by one, each time the one that most increases `dpp_diversity`.

    Ties go to the lowest index. The `n × n` kernel matrix is never formed.

    Args:
        x: One sample per index of `sample_axis`. Its other axes are flattened into features.
        k: How many to pick.
        kernel: A built-in kernel, a function `(x, y) -> matrix`, or `"precomputed"` if `x` is the
            matrix itself. Outside `jit` a plain function is compiled anew on each call; one
            wrapped in `jax.tree_util.Partial` is compiled once.
        sample_axis: The axis that counts the samples. For a vector or a matrix it is 0 by default.
        quality: One factor per sample, by which a good sample adds more volume.
        where: True for the samples that may be picked.

    Returns:
        The indices in the order picked, and which of them are valid. Once no sample would add any
        volume, the index is -1 and `valid` is False. A NaN in the data makes every pick invalid.

    Examples:
        >>> indices, valid = jm.select_diverse([0.0, 0.0, 1.0, 9.0], 4)
        >>> print(indices, valid)
        [ 0  3  2 -1] [ True  True  True False]

    Reference:
        Chen, Zhang and Zhou, "Fast Greedy MAP Inference for Determinantal Point Process to Improve
        Recommendation Diversity", 2018.
    """
    check_kernel(kernel)
    if isinstance(kernel, str):
        return _select(x, k, None, sample_axis, quality, where)
    if not isinstance(kernel, Kernel | Partial):
        # A new object: jit's cache would not notice a change in what the old one closes over.
        kernel = Partial(functools.partial(call_kernel, kernel))
    return _select(x, k, kernel, sample_axis, quality, where)


@jitted("k", "sample_axis", kernel=with_device_leaves)
def _select(
    x: ArrayLike,
    k: int,
    kernel: Kernel | Partial | None,
    sample_axis: int | None,
    quality: ArrayLike | None,
    where: ArrayLike | None,
) -> tuple[Array, Array]:
    k = as_int("k", k, minimum=0)
    if kernel is None:
        x, kept, _ = as_kernel_matrix(x, sample_axis, where)
    else:
        x, kept = as_samples(x, sample_axis, where)
    x, kernel, quality = lax.stop_gradient((x, kernel, per_sample("quality", quality, x, kept)))
    rank = min(k, *x.shape) if isinstance(kernel, CosineKernel) else min(k, len(x))
    picks = jnp.full(k, -1, jnp.int32)
    if rank:
        picks = picks.at[:rank].set(greedy(*_similarity(kernel, x), quality, rank))
    return picks, picks >= 0


def _similarity(kernel: Kernel | Partial | None, x: Array) -> tuple[Similarity, Array]:
    """A way to get rows of the kernel matrix, and its diagonal, which is NaN for bad data."""
    finite = 0 * x.sum(1) + 1
    if kernel is None:
        index = jnp.arange(len(x))
        return _rows_of(lambda a, b: x[a[:, None], b[None, :]], index), jnp.diagonal(x) * finite
    if isinstance(kernel, CosineKernel):
        x = unit_rows(x)
        return _rows_of(lambda a, b: matmul(a, b.T), x), jnp.round((x * x).sum(1))
    if isinstance(kernel, DistanceKernel):
        scale, weights = kernel.parameters(x)

        def similarity(samples: Array | slice) -> Callable[[Array], Array]:
            distances = distances_to(x[samples], kernel.metric, weights)
            return lambda rows: kernel.profile(distances(rows) / scale)

        return similarity, finite + 0 * (scale if weights is None else scale + weights.sum())

    def own(a: Array, b: Array) -> Array:
        return call_kernel(kernel, a, b).astype(x.dtype)

    return _rows_of(own, x), jax.vmap(lambda row: own(row[None], row[None])[0, 0])(x)


def _rows_of(kernel: Callable[[Array, Array], Array], x: Array) -> Similarity:
    def similarity(samples: Array | slice) -> Callable[[Array], Array]:
        points = x[samples]
        return lambda rows: kernel(points[rows], points)

    return similarity
