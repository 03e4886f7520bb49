"""Sort each anchor's thresholds in among its negatives, and count those that pass each other."""

import jax.numpy as jnp
from jax import Array, lax

from jaxmask._core.pairs import Pairs
from jaxmask._ops.triplets.threshold import threshold


def counts(distances: Array, margin: Array, pairs: Pairs) -> Array:
    positive, negative = pairs.positive(), pairs.negative()
    thresholds = jnp.where(positive, jnp.maximum(threshold(distances, margin), 0), 0)
    # Nonnegative floats sort as their bits do. Dropping the sign makes room for a last bit that
    # marks the negatives and settles ties, and a single integer key lets a GPU sort by radix.
    unsigned = jnp.dtype(f"uint{8 * distances.dtype.itemsize}")
    keys = lax.bitcast_convert_type(jnp.where(negative, distances, thresholds), unsigned)
    keys = keys << 1 | negative.astype(unsigned)
    columns = lax.broadcasted_iota(jnp.int32, keys.shape, 1)
    keys, columns = lax.sort_key_val(keys, columns, is_stable=False)

    is_negative = (keys & 1).astype(jnp.int32)
    negatives_before = lax.cumsum(is_negative, 1)
    thresholds_after = lax.cumsum(1 - is_negative, 1, reverse=True)
    in_order = jnp.where(is_negative == 1, -thresholds_after, negatives_before)
    return lax.sort_key_val(columns, in_order, is_stable=False)[1].astype(distances.dtype)
