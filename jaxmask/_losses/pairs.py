"""The pairs of a labelled batch, and their distances, on one device or spread over several."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Integer

from jaxmask._core.checks import ArrayLike, as_float, as_mask
from jaxmask._core.distances import distances
from jaxmask._core.metrics import Metric
from jaxmask._core.precision import nan_unless
from jaxmask._core.sharding import AxisName
from jaxmask._losses.labels import as_labels


class Pairs(NamedTuple):
    """A matrix of pairs: a row for each anchor on this device, a column for each sample on any."""

    labels: Integer[Array, " samples"]
    kept: Bool[Array, " samples"]
    anchors: Integer[Array, " anchors"]

    def valid(self) -> Bool[Array, "anchors samples"]:
        distinct = self.anchors[:, None] != lax.iota(jnp.int32, len(self.labels))[None]
        return self.kept[self.anchors, None] & self.kept[None] & distinct

    def positive(self) -> Bool[Array, "anchors samples"]:
        return self.valid() & self._same_label()

    def negative(self) -> Bool[Array, "anchors samples"]:
        return self.valid() & ~self._same_label()

    def _same_label(self) -> Array:
        return self.labels[self.anchors, None] == self.labels[None]


def pairs_of(labels: ArrayLike, where: ArrayLike | None, axis_name: AxisName) -> Pairs:
    labels = as_labels(labels)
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
) -> Float[Array, "anchors samples"]:
    """The distance of each valid pair, and 0 for the rest; all NaN if an embedding is not finite.

    `symmetric` promises that the loss treats `(i, j)` and `(j, i)` alike.
    """
    own = as_float("embeddings", embeddings)
    if own.ndim != 2 or len(own) != len(pairs.anchors):
        raise ValueError(
            f"`embeddings` has shape {own.shape}, but must be a matrix with a row for each of the "
            f"{len(pairs.anchors)} labels. Use `embeddings.reshape(len(labels), -1)`, or "
            "`jax.vmap` for several batches."
        )
    everyone = own if axis_name is None else lax.all_gather(own, axis_name, tiled=True)
    everyone = _without_padding(everyone, pairs.kept)
    if axis_name is None:
        result = distances(everyone, None, metric, needed=pairs.valid(), symmetric=symmetric)
    else:
        result = distances(everyone[pairs.anchors], everyone, metric, needed=pairs.valid())
    return nan_unless(jnp.isfinite(everyone).all(), result)


def _without_padding(embeddings: Array, kept: Array) -> Array:
    """Masked rows move to the mean of the others, where they cost the distances no accuracy."""
    share = kept.astype(embeddings.dtype) / jnp.maximum(kept.sum(dtype=embeddings.dtype), 1)
    mean = jnp.sum(share[:, None] * jnp.where(kept[:, None], embeddings, 0), 0, keepdims=True)
    return jnp.where(kept[:, None], embeddings, lax.stop_gradient(mean))
