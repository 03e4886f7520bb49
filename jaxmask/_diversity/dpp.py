"""Diversity as the volume that a set spans: the determinant of its kernel matrix."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmask._core.checks import ArrayLike, as_scalar
from jaxmask._core.distances import distances
from jaxmask._core.entry import jitted
from jaxmask._core.metrics import unit_rows
from jaxmask._core.precision import nan_unless, power_of_two_below
from jaxmask._core.sharding import vary_alike
from jaxmask._diversity.coding import rate
from jaxmask._diversity.determinant import determinant
from jaxmask._diversity.kernels import (
    CosineKernel,
    DistanceKernel,
    InverseKernel,
    Kernel,
    with_device_leaves,
)
from jaxmask._diversity.near_duplicates import Geometry, assemble
from jaxmask._diversity.samples import as_samples, per_sample
from jaxmask._diversity.sources import KernelLike, as_kernel_matrix, resolve


def dpp_diversity(
    x: ArrayLike,
    *,
    kernel: KernelLike = InverseKernel(),
    sample_axis: int | None = None,
    quality: ArrayLike | None = None,
    where: ArrayLike | None = None,
    jitter: ArrayLike = 0.0,
) -> Array:
    """`det(q K q + jitter * I)`, for the samples' kernel matrix `K` and `q = diag(quality)`.

    It is 0 if two samples are equal, and 1 for the empty set. It underflows float32 at about 45
    points in the plane, so train on `log_dpp_diversity`, which takes the same arguments.

    Examples:
        >>> print(f"{jm.dpp_diversity([[0, 0], [1, 0], [0, 2]]):.5f}")
        0.64640
    """
    return _dpp(*resolve(x, kernel, sample_axis, where), quality, where, jitter, False)


def log_dpp_diversity(
    x: ArrayLike,
    *,
    kernel: KernelLike = InverseKernel(),
    sample_axis: int | None = None,
    quality: ArrayLike | None = None,
    where: ArrayLike | None = None,
    jitter: ArrayLike = 0.0,
) -> Array:
    """`log det(q K q + jitter * I)`, for the samples' kernel matrix `K` and `q = diag(quality)`.

    It stays accurate as samples draw together, without jitter. Equal samples give `-inf` and a
    finite gradient, which with a distance kernel pushes them apart by about `1 / scale`.

    Args:
        x: One sample per index of `sample_axis`. Its other axes are flattened into features.
        kernel: A built-in kernel, a function `(x, y) -> matrix`, or `"precomputed"` if `x` is the
            matrix itself. A matrix that is not symmetric and semidefinite gives NaN.
        sample_axis: The axis that counts the samples. For a vector or a matrix it is 0 by default.
        quality: One factor per sample, by which a good sample adds more volume.
        where: True for the samples to keep, to pad sets to one size.
        jitter: Added to the diagonal, to match tools that do. It must not be negative.

    Examples:
        >>> print(f"{jm.log_dpp_diversity([0.0, 1e-8, 1.0, 3.0]):.4f}")
        -18.1435

    Reference:
        Kulesza and Taskar, "Determinantal Point Processes for Machine Learning", 2012.
    """
    return _dpp(*resolve(x, kernel, sample_axis, where), quality, where, jitter, True)


@jitted("sample_axis", "log", kernel=with_device_leaves)
def _dpp(
    x: ArrayLike,
    kernel: Kernel | None,
    sample_axis: int | None,
    quality: ArrayLike | None,
    where: ArrayLike | None,
    jitter: ArrayLike,
    log: bool,
) -> Array:
    if kernel is None:
        x, kept, slack = as_kernel_matrix(x, sample_axis, where)
    else:
        (x, kept), slack = as_samples(x, sample_axis, where), None
    quality = per_sample("quality", quality, x, kept)
    jitter = as_scalar("jitter", jitter, x.dtype)
    jitter = nan_unless(jitter >= 0, jitter)

    def by_matrix() -> Array:
        gain, ridge, log_factor = _normalised(quality, jitter, kept)
        if not len(x):
            return log_factor if log else jnp.exp(log_factor)
        geometry = None
        if isinstance(kernel, DistanceKernel):
            geometry = _geometry(x, kernel, kept, gain, ridge)
            matrix, log_factor = geometry.matrix(), nan_unless(jnp.isfinite(x).all(), log_factor)
        else:
            matrix = assemble(x if kernel is None else kernel.matrix(x, None), gain, ridge)
        return determinant(log, slack, *vary_alike(matrix, log_factor, geometry))

    if not (isinstance(kernel, CosineKernel) and len(x) > x.shape[1] > 0):
        return by_matrix()

    # With more samples than features only the jitter holds the determinant up, and rounding the
    # n × n matrix would lose it. The d × d form has the same value.
    count = jnp.sum(per_sample("where", None, x, kept))
    low_rank = (jitter > 0) & (count > x.shape[1])

    def by_features() -> Array:
        held = jnp.where(low_rank, jitter, 1)
        rows = unit_rows(x) * (quality / jnp.sqrt(held))[:, None]
        result = count * jnp.log(held) + 2 * rate(rows)
        return result if log else jnp.exp(result)

    return lax.cond(low_rank, by_features, by_matrix)


def _geometry(
    x: Array, kernel: DistanceKernel, kept: Array | None, gain: Array, ridge: Array
) -> Geometry:
    _, weights = kernel.parameters(x)
    needed = None if kept is None else kept[:, None] & kept[None, :]
    distance = distances(x, None, kernel.metric, weights=weights, needed=needed, symmetric=True)
    return Geometry(jax.tree.map(jnp.asarray, kernel), x, distance, gain, ridge)


def _normalised(quality: Array, jitter: Array, kept: Array | None) -> tuple[Array, Array, Array]:
    """Divide each row and column by `sqrt(quality² + jitter)`.

    Returns what is left of the quality and of the jitter, and the log of what that took out of the
    determinant. So no quality overflows the matrix, and its gradient needs no ill-conditioned sum.
    """
    if kept is not None:
        jitter = jnp.where(kept, jitter, 1)  # a masked sample is a row of the identity
    unit = power_of_two_below(jnp.maximum(jnp.abs(quality), jnp.sqrt(jitter)))
    dead = (quality == 0) & (jitter == 0)
    limit = jnp.finfo(quality.dtype).tiny ** 0.5  # so that the unit has a square
    unit = jnp.where(dead, 1, jnp.clip(unit, limit, 1 / limit))
    quality, jitter = quality / unit, jitter * (1 / (unit * unit))
    squared = jnp.where(dead, 1, quality * quality + jitter)
    log_factor = jnp.sum(jnp.log(squared) + 2 * jnp.log(unit))
    return quality / jnp.sqrt(squared), jitter / squared, log_factor
