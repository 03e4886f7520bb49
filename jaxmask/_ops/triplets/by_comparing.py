"""Compare a few of each anchor's positives at a time with all its negatives."""

import functools
import operator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float

from jaxmask._core.branching import any_in_batch
from jaxmask._core.pairs import Pairs
from jaxmask._core.sharding import vary_alike
from jaxmask._ops.reduce import sums
from jaxmask._ops.triplets.classes import positives_at
from jaxmask._ops.triplets.reference import Kind, Tally, is_active
from jaxmask._ops.triplets.threshold import reaches
from jaxmask._ops.tuning import TripletPasses

# The column of a missing positive may be any. It is not active, and adds zero.
_UNCHECKED: dict[str, Any] = {"mode": "clip", "wrap_negative_indices": False}


def tally(
    distances: Array,
    margin: Array,
    shrink: Array,
    pairs: Pairs,
    kind: Kind,
    mirrored: bool,
    passes: TripletPasses,
) -> Tally:
    dtype, rows = distances.dtype, lax.iota(jnp.int32, len(distances))[None]
    positives = jnp.asarray(pairs.anchors.positives)

    def count(flags: list[Array]) -> Array:
        return functools.reduce(operator.add, (x.astype(jnp.int32) for x in flags)).astype(dtype)

    def one_pass(so_far: Tally, done: Array | int, width: int) -> Tally:
        """The totals stay apart by anchor, or XLA would make a reduction for each positive."""
        columns = positives_at(done, width, pairs)
        to_positives = distances.at[rows, columns].get(**_UNCHECKED)
        exists = done + lax.iota(jnp.int32, width)[:, None] < positives[None]
        limits = reaches(to_positives, margin, exists)

        def active(distances: Array, anchor_axis: int) -> list[Array]:
            per_anchor = functools.partial(jnp.expand_dims, axis=1 - anchor_axis)
            return [
                is_active(per_anchor(to_positives[k]), per_anchor(limits[k]), distances, kind)
                for k in range(width)
            ]

        def weighed(counts: Array, offsets: Array) -> Array:
            """What is not active may be infinitely far away."""
            return jnp.where(counts > 0, counts * (offsets * shrink), 0)

        to_negatives = jnp.where(pairs.negative(), distances, jnp.inf)
        flags, origin = active(to_negatives, 0), _origin(to_positives, exists, kind)
        nearer, *per_positive = sums([weighed(count(flags), origin.T - to_negatives), *flags], (1,))
        triplets = functools.reduce(operator.add, per_positive).T
        per_positive = jnp.concatenate([each.T for each in per_positive])
        gaps = nearer.T + weighed(per_positive, to_positives - origin).sum(0, keepdims=True)

        # In a symmetric matrix an anchor's column equals its row, and no transpose is needed.
        flags = [each for axis in range(1 + mirrored) for each in active(distances, axis)]
        counts = so_far.counts - jnp.where(pairs.negative(), count(flags), 0)
        for at in [(rows, columns), (columns, rows)][: 1 + mirrored]:
            counts = counts.at[at].add(per_positive, **_UNCHECKED)
        return Tally(so_far.gaps + gaps, so_far.active + triplets, counts)

    zero = jnp.zeros((), dtype)
    first = np.int32(passes.first), one_pass(Tally(zero, zero, zero), 0, passes.first)
    most = positives.max()
    gaps, active, counts = lax.while_loop(
        lambda state: any_in_batch(state[0] < most),  # a pass too many adds nothing
        lambda state: (state[0] + passes.later, one_pass(state[1], state[0], passes.later)),
        vary_alike(first, pairs)[0],
    )[1]
    return Tally(gaps.sum(), active.sum(), counts)


def _origin(
    to_positives: Float[Array, "ranks anchors"], exists: Bool[Array, "ranks anchors"], kind: Kind
) -> Float[Array, "1 anchors"]:
    """Where to measure an anchor's distances from, so that little cancels in the sum of the gaps.

    The farthest positive is active if any is. Among semihard triplets it may be an idle outlier.
    """
    if kind == "semihard":
        return jnp.where(exists, to_positives, jnp.inf).min(0, keepdims=True)
    largest = jnp.finfo(to_positives.dtype).max
    return jnp.where(exists, jnp.minimum(to_positives, largest), 0).max(0, keepdims=True)
