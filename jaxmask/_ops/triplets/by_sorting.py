"""Sort each anchor's thresholds in among its negatives, and count those that pass each other."""

import jax.numpy as jnp
from jax import Array, lax

from jaxmask._core.pairs import Pairs
from jaxmask._ops.triplets.reference import Kind, Tally
from jaxmask._ops.triplets.threshold import threshold


def tally(distances: Array, margin: Array, shrink: Array, pairs: Pairs, kind: Kind) -> Tally:
    places, reaches = _bits(distances), _bits(jnp.maximum(threshold(distances, margin), 0))
    # The next float above a positive's distance is the threshold of its hard negatives.
    hard = jnp.minimum(reaches, places + 1)
    counts = _counts(places, hard if kind == "hard" else reaches, pairs)
    if kind == "semihard":
        counts -= _counts(places, hard, pairs)
    return Tally.of_counts(counts.astype(distances.dtype), distances, shrink)


def _bits(nonnegative: Array) -> Array:
    """Nonnegative floats sort as their bits do."""
    unsigned = jnp.dtype(f"uint{8 * nonnegative.dtype.itemsize}")
    return lax.bitcast_convert_type(jnp.abs(nonnegative), unsigned)


def _counts(places: Array, reaches: Array, pairs: Pairs) -> Array:
    negative = pairs.negative()
    keys = jnp.where(negative, places, jnp.where(pairs.positive(), reaches, 0))
    # Dropping the sign makes room for a last bit that marks the negatives and settles ties, and a
    # single integer key lets a GPU sort by radix.
    keys = keys << 1 | negative.astype(keys.dtype)
    columns = lax.broadcasted_iota(jnp.int32, keys.shape, 1)
    keys, columns = lax.sort_key_val(keys, columns, is_stable=False)

    is_negative = (keys & 1).astype(jnp.int32)
    negatives_before = lax.cumsum(is_negative, 1)
    thresholds_after = lax.cumsum(1 - is_negative, 1, reverse=True)
    in_order = jnp.where(is_negative == 1, -thresholds_after, negatives_before)
    return lax.sort_key_val(columns, in_order, is_stable=False)[1]
