"""The pairs of a labelled batch, and their distances, on one device or spread over several."""

import functools

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxmask._core.checks import ArrayLike, as_float, as_mask
from jaxmask._core.pairs import Pairs
from jaxmask._core.precision import nan_unless, unfolded
from jaxmask._core.sharding import AxisName, pmax
from jaxmask._core.stand_ins import with_stand_ins
from jaxmask._losses.labels import as_labels
from jaxmask._ops.distances import Metric, distances
from jaxmask._ops.reduce import SHRINK


def pairs_of(labels: ArrayLike, where: ArrayLike | None, axis_name: AxisName) -> Pairs:
    labels = unfolded(as_labels(labels))
    if labels.ndim != 1:
        raise ValueError(
            f"`labels` must be a vector, got shape {labels.shape}. Flatten it to make one batch, "
            "or use `jax.vmap` for several."
        )
    mask = as_mask("where", where, labels.shape)
    kept = jnp.broadcast_to(True if mask is None else mask, labels.shape)
    anchors = lax.iota(jnp.int32, len(labels))
    if axis_name is None:
        return Pairs(labels, kept, anchors)
    anchors += len(labels) * lax.axis_index(axis_name)
    gather = functools.partial(lax.all_gather, axis_name=axis_name, tiled=True)
    return Pairs(gather(labels), gather(kept), anchors)


def pair_distances(
    embeddings: ArrayLike, pairs: Pairs, metric: Metric, axis_name: AxisName, *, symmetric: bool
) -> tuple[Float[Array, "anchors samples"], Array]:
    """The distance of each valid pair, and 0 for the rest; all NaN if an embedding is not finite.

    Also the largest coordinate. `symmetric` promises that `(i, j)` and `(j, i)` count alike.
    """
    own = as_float("embeddings", embeddings)
    if own.ndim != 2 or len(own) != len(pairs.anchors):
        raise ValueError(
            f"`embeddings` has shape {own.shape}, but must be a matrix with a row for each of the "
            f"{len(pairs.anchors)} labels. Use `embeddings.reshape(len(labels), -1)`, or "
            "`jax.vmap` for several batches."
        )
    everyone = own if axis_name is None else lax.all_gather(own, axis_name, tiled=True)
    everyone = unfolded(with_stand_ins(everyone, pairs.kept))
    if axis_name is None:
        result = distances(everyone, None, metric, needed=pairs.valid(), symmetric=symmetric)
    else:
        result = distances(everyone[pairs.anchors], everyone, metric, needed=pairs.valid())
    sizes = jnp.where(jnp.isnan(everyone), jnp.inf, jnp.abs(everyone))
    largest = pmax(sizes.max(initial=0), axis_name)
    return nan_unless(largest < jnp.inf, result), largest


def shrink_for(*sizes: Array) -> Array:
    """What to multiply hinges by before they are summed, given the coordinates and margins."""
    largest = functools.reduce(jnp.maximum, map(jnp.abs, sizes))
    return jnp.where(largest > 2**28, SHRINK, 1).astype(largest.dtype)
