"""In how many active triplets each pair stands, counted without forming the triplets.

A triplet (a, p, n) is active if `d[a, n]` is below `d[a, p] + margin`, the reach of `p`. The tally
of a pair is the number of active triplets in which it is (a, p), or minus the number as (a, n).
"""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxmask._core.sharding import by_platform, vary_alike
from jaxmask._core.sums import variadic_sum
from jaxmask._losses.pairs import Pairs

# On a CPU, a block of this many distances and its tallies stay in cache from pass to pass.
_BLOCK_ENTRIES = 2**20
# Enough comparisons per pass that arithmetic bounds it, and not memory.
_RANKS_PER_PASS = 16


def tallies(
    distances: Float[Array, "anchors samples"], margin: Array, pairs: Pairs
) -> Float[Array, "anchors samples"]:
    """Each pair's tally, which is a constant to every derivative."""
    if not distances.size:
        return jnp.zeros_like(distances)
    distances, margin = lax.stop_gradient((distances, margin))
    return by_platform(distances, margin, pairs, cpu=_by_comparing, default=_by_sorting)


def _reach(distances: Array, margin: Array) -> Array:
    """`distances + margin`, rounded up, so that a large distance cannot swallow the margin."""
    reach = distances + margin
    rounded_down = (reach - distances < margin) | (reach - margin < distances)
    return jnp.where(rounded_down, jnp.nextafter(reach, np.array(np.inf, reach.dtype)), reach)


def _by_sorting(distances: Array, margin: Array, pairs: Pairs) -> Array:
    """Sort each anchor's reaches in among its negatives, and count those that pass each other."""
    positive, negative = pairs.positive(), pairs.negative()
    reach = jnp.where(positive, jnp.maximum(_reach(distances, margin), 0), 0)
    # Nonnegative floats sort as their bits do. Dropping the sign makes room for a last bit that
    # marks the negatives and settles ties, and a single integer key lets a GPU sort by radix.
    unsigned = jnp.dtype(f"uint{8 * distances.dtype.itemsize}")
    keys = lax.bitcast_convert_type(jnp.where(negative, distances, reach), unsigned)
    keys = keys << 1 | negative.astype(unsigned)
    columns = lax.broadcasted_iota(jnp.int32, keys.shape, 1)
    keys, columns = lax.sort_key_val(keys, columns, is_stable=False)

    is_negative = (keys & 1).astype(jnp.int32)
    negatives_before = lax.cumsum(is_negative, 1)
    reaches_after = lax.cumsum(1 - is_negative, 1, reverse=True)
    tally = jnp.where(is_negative == 1, -reaches_after, negatives_before)
    return lax.sort_key_val(columns, tally, is_stable=False)[1].astype(distances.dtype)


def _by_comparing(distances: Array, margin: Array, pairs: Pairs) -> Array:
    """Compare each positive with every negative. XLA's sort is too slow on a CPU to beat that."""
    members, start, size = _classes(pairs)
    block = functools.partial(_compare_block, margin=margin, members=members)
    count, width = distances.shape
    blocks = -(-count * width // _BLOCK_ENTRIES)
    if blocks == 1:
        return block(distances, pairs, start, size)

    # A block takes as long as its largest class, so anchors go in order of class size.
    order, height = jnp.argsort(size), -(-count // blocks)

    def add_block(index: Array, tally: Array) -> Array:
        rows = lax.dynamic_slice_in_dim(order, index * height, height)
        own = pairs._replace(anchors=pairs.anchors[rows])
        return tally.at[rows].set(block(distances[rows], own, start[rows], size[rows]))

    return lax.fori_loop(0, blocks, add_block, vary_alike(jnp.zeros_like(distances), pairs)[0])


def _classes(pairs: Pairs) -> tuple[Array, Array, Array]:
    """The kept samples in order of label, and the start and size of each anchor's class there."""
    labels, kept, anchors = pairs
    places = lax.iota(jnp.int32, len(labels))
    lower = kept[None] & (labels[None] < labels[:, None])
    same = kept[None] & (labels[None] == labels[:, None])
    start, size, rank = variadic_sum([lower, same, same & (places[None] < places[:, None])], 1)
    members = places.at[jnp.where(kept, start + rank, len(labels))].set(places, mode="drop")
    return members, start[anchors], jnp.where(kept, size, 0)[anchors]


def _compare_block(
    distances: Array, pairs: Pairs, start: Array, size: Array, margin: Array, members: Array
) -> Array:
    """Each pass takes the next few members of every anchor's class as its positives."""
    to_negatives = jnp.where(pairs.negative(), distances, jnp.inf)
    rows = jnp.arange(len(distances))[:, None]

    def one_pass(state: tuple[Array, Array]) -> tuple[Array, Array]:
        done, tally = state
        ranks = done + jnp.arange(_RANKS_PER_PASS, dtype=size.dtype)[None]
        positives = members.at[start[:, None] + ranks].get(mode="clip")
        exists = (ranks < size[:, None]) & (positives != pairs.anchors[:, None])
        reach = jnp.where(exists, _reach(distances[rows, positives], margin), -jnp.inf)
        active = [to_negatives < each[:, None] for each in reach.T]
        per_negative = jnp.asarray(sum(each.astype(jnp.int32) for each in active), tally.dtype)
        per_positive = jnp.stack(variadic_sum(active, 1), 1).astype(tally.dtype)
        return done + _RANKS_PER_PASS, (tally - per_negative).at[rows, positives].add(per_positive)

    first = vary_alike(jnp.zeros((), size.dtype), jnp.zeros_like(distances), pairs)[:2]
    largest = size.max()
    return lax.while_loop(lambda state: state[0] < largest, one_pass, first)[1]
