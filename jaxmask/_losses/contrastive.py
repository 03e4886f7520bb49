"""The contrastive loss over all pairs of a batch."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxmask._core.checks import ArrayLike, as_scalar
from jaxmask._core.derivatives import custom_vjp
from jaxmask._core.entry import jitted, labels_from_host, mask_from_host
from jaxmask._core.pairs import Pairs
from jaxmask._core.precision import nan_unless
from jaxmask._core.sharding import AxisName, psum
from jaxmask._losses.averaging import mean_of
from jaxmask._losses.pairs import pair_distances, pairs_of, shrink_for
from jaxmask._ops.distances import Metric
from jaxmask._ops.reduce import count_by_row


@jitted("metric", "axis_name", labels=labels_from_host, where=mask_from_host)
def contrastive_loss(
    embeddings: ArrayLike,
    labels: ArrayLike,
    *,
    pos_margin: ArrayLike = 0.0,
    neg_margin: ArrayLike = 1.0,
    metric: Metric = "euclidean",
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
        where: True for the samples to keep.
        axis_name: A mapped axis (`shard_map`, `pmap`, `vmap`) that the batch is spread over.
            Pairs span the devices, and each device works on its own rows.
        empty: The result when no pair of either kind is active. If only one kind has none, its
            mean is 0.

    Examples:
        >>> print(jm.contrastive_loss([[0.0], [2.0], [2.25]], [7, 7, 4]))
        2.75
    """
    pairs = pairs_of(labels, where, axis_name)
    distances, largest = pair_distances(embeddings, pairs, metric, axis_name, symmetric=True)
    pos_margin = as_scalar("pos_margin", pos_margin, distances.dtype)
    neg_margin = as_scalar("neg_margin", neg_margin, distances.dtype)
    shrink = shrink_for(largest, pos_margin, neg_margin)
    totals, counts = psum(_hinges(distances, pos_margin, neg_margin, pairs, shrink), axis_name)
    loss = mean_of(totals, counts * shrink, empty=0.0).sum()
    loss = jnp.where(counts.sum() == 0, as_scalar("empty", empty, loss.dtype), loss)
    # A NaN compares as inactive, and must not pass for a batch with nothing left to learn.
    return nan_unless(~jnp.isnan(totals[0]), loss)


def _forward(
    distances: Array, pos_margin: Array, neg_margin: Array, pairs: Pairs, shrink: Array
) -> tuple[Any, Any]:
    """The sums, times `shrink`, and the counts of the positive and the negative pairs' hinges."""
    # Above zero for a pair that is too far apart, and below for one that is too close. A pair that
    # is not valid keeps its distance of 0.
    excess = shrink * jnp.where(
        pairs.positive(),
        jax.nn.relu(distances - pos_margin),
        jnp.where(pairs.negative(), -jax.nn.relu(neg_margin - distances), distances),
    )
    # The positive and negative parts, spelt so as to share no term that XLA would write to memory.
    too_far = (jnp.maximum(excess, -excess) + excess).sum() / 2
    too_close = (jnp.abs(excess) - excess).sum() / 2
    counts = jnp.stack(count_by_row(excess > 0, excess < 0)).sum(1, excess.dtype)
    return (jnp.stack([too_far, too_close]), counts), (excess, counts, shrink)


def _backward(saved: Any, cotangents: tuple[Array, Array]) -> tuple[Array | None, ...]:
    """One signed matrix serves both passes, where autodiff would keep a mask for each kind."""
    excess, counts, shrink = saved
    per_positive, per_negative = cotangents[0] * shrink
    grad_distances = jnp.where(excess > 0, per_positive, jnp.where(excess < 0, -per_negative, 0))
    return grad_distances, -per_positive * counts[0], per_negative * counts[1], None, None


_hinges = custom_vjp(_forward, _backward)
