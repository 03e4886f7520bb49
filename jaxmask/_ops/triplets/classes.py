"""Each anchor's positives, found by sorting the references by label."""

import jax.numpy as jnp
from jax import Array, lax

from jaxmask._core.pairs import Pairs
from jaxmask._ops.reduce import count_by_row


def with_classes(pairs: Pairs) -> Pairs:
    anchors, labels, kept, _ = pairs
    # Masked references sort to the very end.
    keys = jnp.where(kept, labels, labels.dtype.type(jnp.iinfo(labels.dtype).max))
    columns = jnp.where(kept, lax.iota(jnp.int32, len(labels)), len(labels))
    _, members = lax.sort((keys, columns), num_keys=2, is_stable=False)
    own, others = anchors.labels[:, None], keys[None]
    start, size = count_by_row(others < own, kept[None] & (others == own))
    positives = jnp.where(anchors.kept, jnp.where(anchors.columns < 0, size, size - 1), 0)
    anchors = anchors._replace(class_start=start, positives=positives)
    return pairs._replace(anchors=anchors, members=members)


def positives_at(first: Array | int, count: int, pairs: Pairs) -> Array:
    """The columns of `count` positives, as `(count, anchors)`. Past the last, any number."""
    members, start, own = pairs.members, pairs.anchors.class_start, pairs.anchors.columns[None]
    assert members is not None and start is not None
    ranks = first + lax.iota(jnp.int32, count + 1)[:, None]
    found = members.at[start[None] + ranks].get(mode="clip", wrap_negative_indices=False)
    # A class is in order of column. From the anchor's own place on, its positives are one further.
    return jnp.where((own >= 0) & (found[:-1] >= own), found[1:], found[:-1])
