"""The triplets in plain `jax.numpy`, every one of them formed."""

from typing import Literal, NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxmask._core.pairs import Pairs
from jaxmask._ops.triplets.threshold import reaches

Kind = Literal["all", "semihard", "hard"]


class Tally(NamedTuple):
    """The active triplets of a slab of anchors.

    Attributes:
        gaps: The sum of their `d(a, p) - d(a, n)`, times `shrink`.
        active: How many there are.
        counts: In how many each pair is (a, p), or minus in how many it is (a, n). If `mirrored`,
            the slab is a whole symmetric matrix, and these have their transpose added.
    """

    gaps: Array
    active: Array
    counts: Float[Array, "anchors references"]

    @staticmethod
    def of_counts(counts: Array, distances: Array, shrink: Array) -> "Tally":
        """A row's counts add up to zero, so its distances may be measured from any origin.

        From its farthest active positive, little cancels. An idle pair may be infinitely far apart.
        """
        farthest = jnp.where(counts > 0, distances, 0).max(1, keepdims=True, initial=0)
        origin = jnp.minimum(farthest, jnp.finfo(farthest.dtype).max)
        gaps = jnp.where(counts == 0, 0, counts * ((distances - origin) * shrink)).sum()
        return Tally(gaps, jnp.abs(counts).sum() / 2, counts)

    def with_transpose(self, mirrored: bool) -> "Tally":
        return self._replace(counts=self.counts + self.counts.T) if mirrored else self


def is_active(to_positive: Array, reach: Array, to_negative: Array, kind: Kind) -> Array:
    """`reach` is the positive's `threshold`."""
    within = to_negative < reach
    if kind == "all":
        return within
    return within & (
        to_positive < to_negative if kind == "semihard" else to_negative <= to_positive
    )


def tally(
    distances: Array, margin: Array, shrink: Array, pairs: Pairs, *, kind: Kind, mirrored: bool
) -> Tally:
    to_positive, to_negative = distances[:, :, None], distances[:, None, :]
    reach = reaches(distances, margin, pairs.positive())[:, :, None]
    active = is_active(to_positive, reach, to_negative, kind) & pairs.negative()[:, None, :]
    ones = active.astype(distances.dtype)
    return Tally.of_counts(ones.sum(2) - ones.sum(1), distances, shrink).with_transpose(mirrored)
