"""Compare a few of each anchor's positives at a time with all its negatives."""

import functools
import operator
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmask._core.branching import any_in_batch
from jaxmask._core.pairs import Pairs
from jaxmask._core.sharding import vary_alike
from jaxmask._ops.reduce import sums
from jaxmask._ops.triplets.classes import positives_at
from jaxmask._ops.triplets.reference import Kind, Tally, is_active
from jaxmask._ops.triplets.threshold import threshold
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
    dtype, references = distances.dtype, distances.shape[1]
    rows = lax.iota(jnp.int32, len(distances))[None]
    positives = pairs.anchors.positives
    assert positives is not None

    def one_pass(so_far: Tally, done: Array | int, width: int) -> Tally:
        columns = positives_at(done, width, pairs)
        to_positives = distances.ravel().at[rows * references + columns].get(**_UNCHECKED)
        exists = done + lax.iota(jnp.int32, width)[:, None] < positives[None]
        # A missing positive reaches to -inf. After any cheaper last step than a division, XLA would
        # compute the thresholds again for every pair.
        reaches = jnp.where(exists, threshold(to_positives, margin), -1) / exists.astype(dtype)

        def active(distances: Array, anchor_axis: int) -> list[Array]:
            per_anchor = functools.partial(jnp.expand_dims, axis=1 - anchor_axis)
            return [
                is_active(per_anchor(to_positives[k]), per_anchor(reaches[k]), distances, kind)
                for k in range(width)
            ]

        to_negatives = jnp.where(pairs.negative(), distances, jnp.inf)
        flags = active(to_negatives, 0)
        gaps = _add(
            jnp.where(each, to_positives[k, :, None] * shrink - to_negatives * shrink, 0)
            for k, each in enumerate(flags)
        )
        gaps, *per_positive = sums([gaps, *flags], (1,))
        # In a symmetric matrix an anchor's column equals its row, and no transpose is needed.
        flags = [each for axis in range(1 + mirrored) for each in active(distances, axis)]
        per_negative = _add(each.astype(jnp.int32) for each in flags).astype(dtype)
        counts = so_far.counts - jnp.where(pairs.negative(), per_negative, 0)
        by_rank = jnp.concatenate([each.T for each in per_positive])
        for at in [rows * references + columns, columns * references + rows][: 1 + mirrored]:
            counts = counts.ravel().at[at].add(by_rank, **_UNCHECKED).reshape(counts.shape)
        return Tally(so_far.gaps + gaps.sum(), so_far.active + _add(per_positive).sum(), counts)

    zero = jnp.zeros((), dtype)
    first = np.int32(passes.first), one_pass(Tally(zero, zero, zero), 0, passes.first)
    most = positives.max()
    return lax.while_loop(
        lambda state: any_in_batch(state[0] < most),  # a pass too many adds nothing
        lambda state: (state[0] + passes.later, one_pass(state[1], state[0], passes.later)),
        vary_alike(first, pairs)[0],
    )[1]


def _add(terms: Iterable[Array]) -> Array:
    return functools.reduce(operator.add, terms)
