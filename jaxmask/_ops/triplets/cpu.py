"""Compare each positive with every negative. XLA's sort is too slow on a CPU to beat that."""

import jax.numpy as jnp
from jax import Array, lax

from jaxmask._core.pairs import Pairs
from jaxmask._core.sharding import vary_alike
from jaxmask._core.slabs import over_slabs
from jaxmask._ops.reduce import count_by_row
from jaxmask._ops.triplets.threshold import threshold
from jaxmask._ops.tuning import CPU


def counts(distances: Array, margin: Array, pairs: Pairs) -> Array:
    members, start, size = _classes(pairs)

    def one_slab(fresh: Array, distances: Array, anchors: Array, start: Array, size: Array):
        own = pairs._replace(anchors=anchors)
        return None, _compare(distances, margin, own, members, start, size)

    slabs = -(-distances.size // CPU.TRIPLET_SLAB)
    height = -(-len(distances) // slabs)
    # A slab takes as long as its largest class, so anchors go in order of class size.
    order = jnp.argsort(size)
    return over_slabs(one_slab, height, distances, pairs.anchors, start, size, order=order)[1]


def _classes(pairs: Pairs) -> tuple[Array, Array, Array]:
    """The kept samples in order of label, and the start and size of each anchor's class there."""
    labels, kept, anchors = pairs
    places = lax.iota(jnp.int32, len(labels))
    lower = kept[None] & (labels[None] < labels[:, None])
    same = kept[None] & (labels[None] == labels[:, None])
    start, size, rank = count_by_row(lower, same, same & (places[None] < places[:, None]))
    members = places.at[jnp.where(kept, start + rank, len(labels))].set(places, mode="drop")
    return members, start[anchors], jnp.where(kept, size, 0)[anchors]


def _compare(
    distances: Array, margin: Array, pairs: Pairs, members: Array, start: Array, size: Array
) -> Array:
    """Each pass takes the next few members of every anchor's class as its positives."""
    to_negatives = jnp.where(pairs.negative(), distances, jnp.inf)
    rows = jnp.arange(len(distances))[:, None]

    def one_pass(state: tuple[Array, Array]) -> tuple[Array, Array]:
        done, counts = state
        ranks = done + jnp.arange(CPU.POSITIVES_PER_PASS, dtype=size.dtype)[None]
        positives = members.at[start[:, None] + ranks].get(mode="clip")
        exists = (ranks < size[:, None]) & (positives != pairs.anchors[:, None])
        thresholds = jnp.where(exists, threshold(distances[rows, positives], margin), -jnp.inf)
        active = [to_negatives < each[:, None] for each in thresholds.T]
        per_negative = jnp.asarray(sum(each.astype(jnp.int32) for each in active), counts.dtype)
        per_positive = jnp.stack(count_by_row(*active), 1).astype(counts.dtype)
        counts = (counts - per_negative).at[rows, positives].add(per_positive)
        return done + CPU.POSITIVES_PER_PASS, counts

    first = vary_alike(jnp.zeros((), size.dtype), jnp.zeros_like(distances), pairs)[:2]
    largest = size.max()
    return lax.while_loop(lambda state: state[0] < largest, one_pass, first)[1]
