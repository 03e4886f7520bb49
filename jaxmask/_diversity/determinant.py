"""The determinant of a set's kernel matrix: quickly if that is well conditioned, else with care."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from jaxmask._core.dispatch import by_platform
from jaxmask._core.float64 import Doubt, quick_or_careful
from jaxmask._core.precision import all_finite, nan_unless, power_of_two_below
from jaxmask._diversity import near_duplicates
from jaxmask._diversity.kernels import CosineKernel, DistanceKernel, Kernel
from jaxmask._diversity.near_duplicates import Geometry, assemble
from jaxmask._ops.distances import distances
from jaxmask._ops.gram import gram
from jaxmask._ops.logdet import Factored, determinant, factor, factor_or_doubt
from jaxmask._ops.tuning import CPU


class Set(NamedTuple):
    """Checked arguments. With no kernel, `x` is the matrix. A masked sample has quality 0."""

    x: Float[Array, "n d"]
    kernel: Kernel | None
    quality: Float[Array, " n"]
    jitter: Array
    kept: Bool[Array, " n"] | None

    @property
    def has_dual(self) -> bool:
        """Whether the features' Gram matrix is smaller than the samples', and can stand for it."""
        return isinstance(self.kernel, CosineKernel) and len(self.x) > self.x.shape[1] > 0

    @property
    def beyond_rank(self) -> Array:
        """How many more kept samples there are than features."""
        count = len(self.x) if self.kept is None else self.kept.sum()
        return jnp.asarray(count - self.x.shape[1], self.x.dtype)


class _Matrix(NamedTuple):
    """The determinant is `exp(log_factor) * det(matrix)`."""

    matrix: Array
    log_factor: Array
    geometry: Geometry | None = None


def determinant_of(samples: Set, *, log: bool, slack: float | None) -> Array:
    """`det(q K q + jitter * I)` or its log. `slack` is as in `factor`."""
    careful = functools.partial(_careful, log, slack, float(jnp.finfo(samples.x.dtype).eps))
    if isinstance(samples.kernel, DistanceKernel) and samples.kernel.metric == "euclidean":
        # This distance has a corner in every direction, so subtracting each point's nearest leaves
        # a well-conditioned matrix in any dtype.
        return careful(samples)
    careful_only = functools.partial(quick_or_careful, None, careful, samples)
    value = by_platform(
        {"cpu": careful_only} if len(samples.x) <= CPU.SMALL_SET else {},
        functools.partial(quick_or_careful, functools.partial(_quick, log), careful, samples),
    )
    if not samples.has_dual:
        return value
    # Each sample beyond the rank is a factor of the jitter. Of none, `_dual` has taken no log.
    extra, jitter = samples.beyond_rank, samples.jitter
    singular = value - jnp.inf if log else value * jnp.where(extra == 1, jitter, 0)
    return jnp.where((extra > 0) & (jitter == 0), singular, value)


def _quick(log: bool, samples: Set) -> tuple[Array, Doubt]:
    matrix, log_factor, geometry = _matrix_of(samples)
    factored, doubtful = factor_or_doubt(matrix)
    # Exact copies are pushed apart, even if jitter keeps the matrix well conditioned.
    has_copies = doubtful if geometry is None else near_duplicates.any_within(0.0, geometry)
    return determinant(log, matrix, factored, log_factor)[0], Doubt(doubtful, has_copies)


def _careful(log: bool, slack: float | None, rounding: float, samples: Set) -> Array:
    matrix, log_factor, geometry = _matrix_of(samples)
    if geometry is None:
        return determinant(log, matrix, factor(matrix, slack), log_factor)[0]

    def gradient_of(factored: Factored) -> Array:
        return determinant(log, factored.inverse, factored, lax.stop_gradient(log_factor))[1]

    factored, push = near_duplicates.factor_and_push(
        lax.stop_gradient(geometry), rounding, gradient_of
    )
    # Zero, with the push as its gradient.
    pushed = jnp.sum(push * (samples.x - lax.stop_gradient(samples.x)))
    return determinant(log, matrix, factored, log_factor)[0] + pushed


def _matrix_of(samples: Set) -> _Matrix:
    if samples.has_dual:
        return _dual(samples)
    x, kernel, quality, jitter, kept = samples
    gain, ridge, log_factor = _normalised(quality, jitter, kept)
    if not isinstance(kernel, DistanceKernel):
        similarity = x if kernel is None else kernel.matrix(x, None)
        return _Matrix(assemble(similarity, gain, ridge), log_factor)
    _, weights = kernel.parameters(x)
    needed = None if kept is None else kept[:, None] & kept[None, :]
    unscaled = distances(x, None, kernel.metric, weights=weights, needed=needed, symmetric=True)
    geometry = Geometry(kernel, x, unscaled, gain, ridge)
    # Recomputing the similarities is cheaper than holding them across the branch.
    matrix = jax.checkpoint(Geometry.matrix, prevent_cse=False)(geometry)
    return _Matrix(matrix, nan_unless(all_finite(x), log_factor), geometry)


def _dual(samples: Set) -> _Matrix:
    """`det(A Aᵀ + jitter I) = jitter**(n - d) * det(Aᵀ A + jitter I)`, with no n × n matrix."""
    x, kernel, quality, jitter, kept = samples
    features, extra = x.shape[1], samples.beyond_rank
    matrix = gram(x, quality, normalise=True) + jitter * jnp.eye(features, dtype=x.dtype)
    log_factor = extra * jnp.log(jnp.where(jitter == 0, 1, jitter))
    if kept is None:
        return _Matrix(matrix, log_factor)
    # If the mask leaves no more samples than features, their own matrix is as small.
    (rows,) = jnp.nonzero(kept, size=features)
    real = jnp.arange(features, dtype=x.dtype) < features + extra
    few = _matrix_of(Set(x[rows], kernel, jnp.where(real, quality[rows], 0), jitter, real))
    return _Matrix(
        jnp.where(extra > 0, matrix, few.matrix), jnp.where(extra > 0, log_factor, few.log_factor)
    )


def _normalised(quality: Array, jitter: Array, kept: Array | None) -> tuple[Array, Array, Array]:
    """Divide each row and column by `sqrt(quality² + jitter)`.

    Returns what is left of the quality and of the jitter, and the log of what that took out of the
    determinant. So no quality overflows the matrix, and its gradient needs no ill-conditioned sum.
    """
    if kept is not None:
        jitter = jnp.where(kept, jitter, 1)  # a masked sample is a row of the identity
    unit = power_of_two_below(jnp.maximum(quality, jnp.sqrt(jitter)))
    dead = (quality == 0) & (jitter == 0)
    limit = jnp.finfo(quality.dtype).tiny ** 0.5  # so that the unit has a square
    unit = jnp.where(dead, 1, jnp.clip(unit, limit, 1 / limit))
    quality, jitter = quality / unit, jitter * (1 / (unit * unit))
    squared = jnp.where(dead, 1, quality * quality + jitter)
    log_factor = jnp.sum(jnp.log(squared) + 2 * jnp.log(unit))
    return quality / jnp.sqrt(squared), jitter / squared, log_factor
