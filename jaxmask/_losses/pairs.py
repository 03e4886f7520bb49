"""From a pair loss's arguments to its anchors and references, on one device or on several."""

from __future__ import annotations

from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxmask._core.checks import ArrayLike, as_float, as_mask, check_choice, in_widest_dtype
from jaxmask._core.entry import labels_from_host, mask_from_host
from jaxmask._core.pairs import Anchors, Pairs
from jaxmask._core.precision import unfolded
from jaxmask._core.sharding import AxisName, psum
from jaxmask._core.stand_ins import with_stand_ins
from jaxmask._losses.averaging import AveragingOptions
from jaxmask._losses.labels import as_labels
from jaxmask._ops.distances import METRICS, Metric
from jaxmask._ops.reduce import SHRINK

T = TypeVar("T")

FROM_HOST = {
    "labels": labels_from_host,
    "where": mask_from_host,
    "reference_labels": labels_from_host,
    "reference_where": mask_from_host,
}


class PairOptions(AveragingOptions, total=False):
    """The options that every pair loss takes."""

    metric: Metric
    references: ArrayLike | None
    reference_labels: ArrayLike | None
    reference_where: ArrayLike | None
    where: ArrayLike | None


class Batch(NamedTuple):
    """This device's anchors, and every device's references. Masked rows hold stand-ins.

    Attributes:
        references: `None` if they are the anchors, all of them.
        is_closed: The devices' anchors together are the references.
    """

    anchors: Float[Array, "anchors features"]
    references: Float[Array, "references features"] | None
    pairs: Pairs
    metric: Metric
    is_closed: bool
    axis_name: AxisName

    def all_references(self) -> Array:
        return self.anchors if self.references is None else self.references


def pairs_of(
    labels: ArrayLike,
    where: ArrayLike | None,
    reference_labels: ArrayLike | None,
    reference_where: ArrayLike | None,
    axis_name: AxisName,
) -> Pairs:
    labels, kept = _labelled("", labels, where)
    if reference_labels is None:
        if reference_where is not None:
            raise ValueError(
                "`reference_where` masks references, and there are none. Pass their labels too, "
                "or mask the batch with `where`."
            )
        columns, references = lax.iota(jnp.int32, len(labels)), (labels, kept)
        if axis_name is not None:
            columns += len(labels) * lax.axis_index(axis_name)
    else:
        columns = jnp.full(len(labels), -1, jnp.int32)
        others, others_kept = _labelled("reference_", reference_labels, reference_where)
        dtype = max(labels.dtype, others.dtype, key=lambda dtype: dtype.itemsize)
        labels, references = labels.astype(dtype), (others.astype(dtype), others_kept)
    return Pairs(Anchors(labels, kept, columns), *_gathered(references, axis_name))


def _labelled(prefix: str, labels: ArrayLike, where: ArrayLike | None) -> tuple[Array, Array]:
    labels = unfolded(as_labels(labels, f"{prefix}labels"))
    if labels.ndim != 1:
        raise ValueError(
            f"`{prefix}labels` must be a vector, got shape {labels.shape}. Flatten it to make one "
            "batch, or use `jax.vmap` for several."
        )
    mask = as_mask(f"{prefix}where", where, labels.shape)
    return labels, jnp.broadcast_to(True if mask is None else mask, labels.shape)


def batch_of(
    embeddings: ArrayLike,
    labels: ArrayLike,
    where: ArrayLike | None,
    references: ArrayLike | None,
    reference_labels: ArrayLike | None,
    reference_where: ArrayLike | None,
    metric: Metric,
    axis_name: AxisName,
) -> Batch:
    check_choice("metric", metric, METRICS)
    if (references is None) != (reference_labels is None):
        raise ValueError(
            "`references` and `reference_labels` go together, and only one was given. For two "
            "towers whose rows match, pass `jnp.arange(len(references))` as both sets of labels."
        )
    pairs = pairs_of(labels, where, reference_labels, reference_where, axis_name)

    def filled(rows: Array, kept: Array, mask: ArrayLike | None) -> Array:
        return unfolded(rows if mask is None else with_stand_ins(rows, kept))

    anchors = _as_rows("embeddings", embeddings, labels)
    if references is None or reference_labels is None:
        everyone = filled(_gathered(anchors, axis_name), pairs.kept, where)
        if axis_name is None:
            return Batch(everyone, None, pairs, metric, True, axis_name)
        anchors = filled(anchors, pairs.anchors.kept, where)
        return Batch(anchors, everyone, pairs, metric, True, axis_name)
    anchors, others = in_widest_dtype(anchors, _as_rows("references", references, reference_labels))
    if anchors.shape[1] != others.shape[1]:
        raise ValueError(
            f"`embeddings` has {anchors.shape[1]} features and `references` has {others.shape[1]}. "
            "Project them into one space."
        )
    anchors = filled(anchors, pairs.anchors.kept, where)
    others = filled(_gathered(others, axis_name), pairs.kept, reference_where)
    return Batch(anchors, others, pairs, metric, False, axis_name)


def _as_rows(name: str, value: ArrayLike, labels: ArrayLike) -> Array:
    rows, count = as_float(name, value), len(jnp.asarray(labels))
    if rows.ndim != 2 or len(rows) != count:
        raise ValueError(
            f"`{name}` has shape {rows.shape}, but must be a matrix with a row for each of the "
            f"{count} labels. Use `{name}.reshape({count}, -1)`, or `jax.vmap` for several batches."
        )
    return rows


def _gathered(tree: T, axis_name: AxisName) -> T:
    return tree if axis_name is None else lax.all_gather(tree, axis_name, tiled=True)


def extent(batch: Batch, *margins: Array) -> tuple[Array, Array]:
    """Whether all coordinates are finite and no margin is NaN, and `shrink`, on every device.

    Hinges are multiplied by `shrink` before they are summed, so that the sum cannot overflow.
    """
    sets = lax.stop_gradient(jax.tree.leaves((batch.anchors, batch.references)))
    size = psum(sum(jnp.abs(x * SHRINK).sum() for x in sets), batch.axis_name)
    with_margins = size + sum(jnp.abs(each) * SHRINK for each in margins)
    shrink = jnp.where(with_margins > 2**36 * SHRINK, SHRINK, 1).astype(batch.anchors.dtype)
    return (size < jnp.inf) & ~jnp.isnan(with_margins), shrink
