"""Conditioning on given samples, which may repeat or depend on each other."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxmask._core.branching import only_if
from jaxmask._core.directions import unit_rows
from jaxmask._core.precision import matmul
from jaxmask._diversity.ensemble import Ensemble
from jaxmask._diversity.greedy import greedy
from jaxmask._diversity.near_duplicates import assemble
from jaxmask._diversity.similarities import similarity_of
from jaxmask._ops.logdet import diagonal, factor_or_doubt


def noise_of(samples: Ensemble) -> float:
    """A sample of which the given ones leave less than this share lies in their span."""
    if samples.slack is not None:
        return 16 * samples.rounding
    return max((8 * samples.rounding) ** 2, 16 * float(jnp.finfo(samples.dtype).eps))


def without_dependent_given(samples: Ensemble, needed: Array | bool = True) -> Ensemble:
    """Mask the given samples that add nothing to the span of the others."""
    given = lax.stop_gradient(samples.take(slice(samples.given)))
    count, noise = len(given), noise_of(samples)
    rank = min(given.x.shape) if given.has_dual else count
    suspect = jnp.asarray(needed)
    if not given.has_dual:
        suspect &= factor_or_doubt(given.similarity(), 16 * noise)[1]

    def independent() -> Array:
        similarity, lengths = similarity_of(given.kernel, given.x, given.dtype)
        result = greedy(similarity, lengths, 0 * given.quality, rank, floor=noise, rounds=False)
        picked = (result.picks[:, None] == lax.iota(jnp.int32, count)[None, :]).any(0)
        # A fault in the data must stay, to show.
        return picked | ~suspect | ~(result.deficit <= (samples.slack or 1))

    kept = only_if(suspect, independent, lambda: jnp.ones(count, bool))
    return samples.only(jnp.pad(kept, (0, len(samples) - count), constant_values=True))


class Span(NamedTuple):
    """An orthonormal basis of the given samples' span, by its products with something else."""

    products: Float[Array, "basis n"]

    @classmethod
    def of(cls, among_given: Array, with_others: Array, kept: Array) -> "Span":
        gain = kept.astype(among_given.dtype)
        lower = lax.linalg.cholesky(assemble(among_given, gain, 1 - gain))
        others = gain[:, None] * with_others
        return cls(lax.linalg.triangular_solve(lower, others, left_side=True, lower=True))

    def removed_from(self, matrix: Array) -> Array:
        return matrix - matmul(self.products.T, self.products)


def conditional_similarity(samples: Ensemble, similarity: Array) -> tuple[Array, Array]:
    """The Schur complement of the given samples, and its diagonal with zeros for noise."""
    count = samples.given
    kept = without_dependent_given(samples).mask[:count]
    span = Span.of(similarity[:count, :count], similarity[:count, count:], kept)
    schur = span.removed_from(similarity[count:, count:])
    is_noise = diagonal(schur) <= noise_of(samples) * diagonal(similarity)[count:]
    return schur, jnp.where(is_noise, 0, diagonal(schur))


def projector(samples: Ensemble) -> Float[Array, "d d"]:
    """For the cosine kernel: what takes the given samples' span out of a direction."""
    count, features = samples.given, samples.x.shape[1]
    kept = without_dependent_given(samples).mask[:count]
    (rows,) = jnp.nonzero(kept, size=min(count, features))
    basis = unit_rows(samples.x[rows].astype(samples.dtype))
    span = Span.of(matmul(basis, basis.T), basis, jnp.arange(len(rows)) < kept.sum())
    return span.removed_from(jnp.eye(features, dtype=samples.dtype))
