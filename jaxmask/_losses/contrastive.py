"""The contrastive loss over all pairs of a batch."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxmask._core.checks import ArrayLike, as_scalar
from jaxmask._core.derivatives import custom_vjp
from jaxmask._core.entry import jitted
from jaxmask._core.pairs import Pairs
from jaxmask._core.precision import nan_unless
from jaxmask._core.sharding import AxisName
from jaxmask._losses.averaging import mean_of
from jaxmask._losses.pair_devices import sum_over_devices
from jaxmask._losses.pair_slabs import Sums, sum_over_slabs
from jaxmask._losses.pairs import FROM_HOST, batch_of, extent
from jaxmask._ops.distances import Metric
from jaxmask._ops.reduce import sums


@jitted("metric", "axis_name", **FROM_HOST)
def contrastive_loss(
    embeddings: ArrayLike,
    labels: ArrayLike,
    *,
    pos_margin: ArrayLike = 0.0,
    neg_margin: ArrayLike = 1.0,
    metric: Metric = "euclidean",
    references: ArrayLike | None = None,
    reference_labels: ArrayLike | None = None,
    reference_where: ArrayLike | None = None,
    where: ArrayLike | None = None,
    axis_name: AxisName = None,
    empty: ArrayLike = 0.0,
) -> Array:
    """Pull samples with one label together, and push the others apart.

    The loss is the nonzero mean of `max(d - pos_margin, 0)` over the pairs with one label, plus
    that of `max(neg_margin - d, 0)` over the others. A pair exactly at its margin has no gradient.

    Args:
        embeddings: Shape `(samples, features)`. They are not normalised here.
        labels: One integer per sample, of any value and in any order.
        pos_margin: The distance within which a pair with one label is left alone.
        neg_margin: The distance beyond which a pair with two labels is left alone.
        metric: `"euclidean"`, `"sqeuclidean"`, `"manhattan"` or `"cosine"`.
        references: Shape `(others, features)`: a memory bank, or the other tower's embeddings.
            Positives and negatives then come from these alone.
        reference_labels: One integer per reference.
        reference_where: True for the references to keep.
        where: True for the samples to keep.
        axis_name: A mapped axis (`shard_map`, `pmap`, `vmap`) that the batch is spread over.
            Pairs span the devices, and each device works on its own anchors.
        empty: The result when no pair of either kind is active. If only one kind has none, its
            mean is 0.

    Examples:
        >>> print(jm.contrastive_loss([[0.0], [2.0], [2.25]], [7, 7, 4]))
        2.75
    """
    batch = batch_of(
        embeddings, labels, where, references, reference_labels, reference_where, metric, axis_name
    )
    dtype = batch.anchors.dtype
    margins = as_scalar("pos_margin", pos_margin, dtype), as_scalar("neg_margin", neg_margin, dtype)
    is_sound, shrink = extent(batch, *margins)
    totals, counts = sum_over_devices(
        lambda own: sum_over_slabs(_hinges, own, margins, shrink, symmetric=True), batch
    )
    pull, push = (mean_of(totals[k], counts[k] * shrink, empty=0.0) for k in range(2))
    loss = jnp.where(counts[0] + counts[1] == 0, as_scalar("empty", empty, dtype), pull + push)
    # A NaN compares as inactive, and must not pass for a batch with nothing left to learn.
    return nan_unless(is_sound, loss)


def _hinges(
    distances: Array, margins: tuple[Array, Array], shrink: Array, pairs: Pairs, *, mirrored: bool
) -> Sums:
    return _sums(distances, margins, shrink, pairs)


def _forward(
    distances: Array, margins: tuple[Array, Array], shrink: Array, pairs: Pairs
) -> tuple[Sums, Any]:
    """The positive pairs that are too far apart, and the negative ones that are too close."""

    def by_row(excess: Array, valid: Array) -> tuple[Array, ...]:
        active = valid & (excess > 0)
        return sums([jnp.where(active, excess * shrink, 0), active], (1,))

    too_far = by_row(distances - margins[0], pairs.positive())
    too_close = by_row(margins[1] - distances, pairs.negative())
    totals, counts = jnp.array([too_far, too_close]).sum((2, 3)).T
    return (totals, counts), (distances, margins, shrink, pairs, counts)


def _backward(saved: Any, cotangents: Sums) -> tuple[Any, ...]:
    """Autodiff would keep a mask for each kind. `between` ignores the pairs that are not valid."""
    distances, margins, shrink, pairs, counts = saved
    pull, push = cotangents[0] * shrink
    grad_distances = jnp.where(
        pairs.labels[None] == pairs.anchors.labels[:, None],
        jnp.where(distances > margins[0], pull, 0),
        jnp.where(distances < margins[1], -push, 0),
    )
    return grad_distances, (-pull * counts[0], push * counts[1]), None, None


_sums = custom_vjp(_forward, _backward)
