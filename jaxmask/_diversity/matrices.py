"""The matrix whose determinant is `det(q K q + jitter * I)`, scaled so that nothing overflows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmask._core.precision import all_finite, nan_unless, power_of_two_below
from jaxmask._diversity.ensemble import Ensemble
from jaxmask._diversity.kernels import DistanceKernel
from jaxmask._diversity.near_duplicates import Geometry, assemble
from jaxmask._ops.distances import distances
from jaxmask._ops.gram import gram


class Set(NamedTuple):
    """Stands for `exp(log_factor) * det(q K q + jitter * I)`."""

    samples: Ensemble
    jitter: Array
    log_factor: Array

    @property
    def beyond_rank(self) -> Array:
        """How many more kept samples there are than features."""
        kept, (count, features) = self.samples.kept, self.samples.x.shape
        return jnp.asarray((count if kept is None else kept.sum()) - features, self.jitter.dtype)

    def within_rank(self) -> "Set":
        """The first kept samples, up to as many as there are features."""
        features = self.samples.x.shape[1]
        (rows,) = jnp.nonzero(self.samples.mask, size=features)
        real = jnp.arange(features, dtype=self.jitter.dtype) < features + self.beyond_rank
        return self._replace(samples=self.samples.take(rows).only(real))

    def normalised(self) -> tuple[Array, Array, Array]:
        """Divide each row and column by `sqrt(q² + jitter)`.

        Returns what is left of the quality and of the jitter, and the log of the determinant's
        factor. So no quality overflows the matrix, and its gradient needs no ill-conditioned sum.
        """
        samples, jitter, log_factor = self
        quality, scores, info = samples.quality, samples.log_quality, jnp.finfo(jitter.dtype)
        if samples.kept is not None:
            jitter = jnp.where(samples.kept, jitter, 1)  # a masked sample is a row of the identity
        if scores is None:
            unit = power_of_two_below(jnp.maximum(quality, jnp.sqrt(jitter)))
            limit = info.tiny**0.5  # so that the unit has a square
            unit = jnp.where((quality == 0) & (jitter == 0), 1, jnp.clip(unit, limit, 1 / limit))
            quality, jitter, log_unit = quality / unit, jitter * (1 / (unit * unit)), jnp.log(unit)
        else:
            log_unit = lax.stop_gradient(
                jnp.maximum(scores, jnp.log(lax.stop_gradient(jitter)) / 2)
            )
            log_unit = jnp.where(jnp.isneginf(log_unit), 0, log_unit)
            quality *= jnp.exp(scores - log_unit)
            jitter *= jnp.minimum(jnp.exp(-2 * log_unit), info.max)
        squared = jnp.where((quality == 0) & (jitter == 0), 1, quality * quality + jitter)
        log_factor += jnp.sum(jnp.log(squared) + 2 * log_unit)
        return quality / jnp.sqrt(squared), jitter / squared, log_factor


class Matrix(NamedTuple):
    """The determinant is `exp(log_factor) * det(matrix)`."""

    matrix: Array
    log_factor: Array
    geometry: Geometry | None = None


def matrix_of(problem: Set) -> Matrix:
    samples = problem.samples
    if samples.has_dual:
        return _dual(problem)
    x, kernel, kept = samples.x, samples.kernel, samples.kept
    gain, ridge, log_factor = problem.normalised()
    if not isinstance(kernel, DistanceKernel):
        return Matrix(assemble(samples.similarity(), gain, ridge), log_factor)
    _, weights = kernel.parameters(x)
    needed = None if kept is None else kept[:, None] & kept[None, :]
    unscaled = distances(x, None, kernel.metric, weights=weights, needed=needed, symmetric=True)
    geometry = Geometry(kernel, x, unscaled, gain, ridge)
    # Recomputing the similarities is cheaper than holding them across the branch.
    matrix = jax.checkpoint(Geometry.matrix, prevent_cse=False)(geometry)
    return Matrix(matrix, nan_unless(all_finite(x), log_factor), geometry)


def _dual(problem: Set) -> Matrix:
    """`det(A Aᵀ + jitter I) = jitter**(n - d) * det(Aᵀ A + jitter I)`, with no n × n matrix."""
    (samples, jitter, log_factor), extra = problem, problem.beyond_rank
    identity = jnp.eye(samples.x.shape[1], dtype=jitter.dtype)
    matrix = gram(samples.x, samples.quality, normalise=True) + jitter * identity
    log_factor += extra * jnp.log(jnp.where(jitter == 0, 1, jitter))
    if samples.kept is None:
        return Matrix(matrix, log_factor)
    # If the mask leaves no more samples than features, their own matrix is as small.
    few = matrix_of(problem.within_rank())
    return Matrix(
        jnp.where(extra > 0, matrix, few.matrix), jnp.where(extra > 0, log_factor, few.log_factor)
    )
