"""The contrastive loss over all pairs of a batch."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxmask._core.checks import ArrayLike, as_scalar
from jaxmask._core.entry import jitted
from jaxmask._core.metrics import Metric
from jaxmask._core.precision import nan_unless
from jaxmask._core.sharding import AxisName, psum, vary_alike
from jaxmask._core.sums import variadic_sum
from jaxmask._losses.means import mean_of
from jaxmask._losses.pairs import Pairs, pair_distances, pairs_of


@jitted("metric", "axis_name")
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
    distances = pair_distances(embeddings, pairs, metric, axis_name, symmetric=True)
    pos_margin = as_scalar("pos_margin", pos_margin, distances.dtype)
    neg_margin = as_scalar("neg_margin", neg_margin, distances.dtype)
    totals = _totals_and_counts(*vary_alike(distances, pos_margin, neg_margin, pairs))
    pull, push, pulled, pushed = psum(totals, axis_name)
    loss = mean_of(pull, pulled, empty=0.0) + mean_of(push, pushed, empty=0.0)
    loss = jnp.where(pulled + pushed == 0, as_scalar("empty", empty, loss.dtype), loss)
    # A NaN compares as inactive, and must not pass for a batch with nothing left to learn.
    return nan_unless(~jnp.isnan(pull), loss)


@jax.custom_vjp
def _totals_and_counts(
    distances: Array, pos_margin: Array, neg_margin: Array, pairs: Pairs
) -> tuple[Array, ...]:
    """The sum and the count of each kind of hinge. One signed matrix serves both passes."""
    return _forward(distances, pos_margin, neg_margin, pairs)[0]


def _forward(
    distances: Array, pos_margin: Array, neg_margin: Array, pairs: Pairs
) -> tuple[Any, Any]:
    # Above zero for a pair that is too far apart, and below for one that is too close. A pair that
    # is not valid keeps its distance of 0.
    excess = jnp.where(
        pairs.positive(),
        jax.nn.relu(distances - pos_margin),
        jnp.where(pairs.negative(), -jax.nn.relu(neg_margin - distances), distances),
    )
    # The positive and negative parts, spelt so as to share no term that XLA would write to memory.
    pull = (jnp.maximum(excess, -excess) + excess).sum() / 2
    push = (jnp.abs(excess) - excess).sum() / 2
    by_row = variadic_sum([excess > 0, excess < 0], 1)
    pulled, pushed = (each.sum(dtype=excess.dtype) for each in by_row)
    return (pull, push, pulled, pushed), (excess, pulled, pushed)


def _backward(saved: Any, cotangents: tuple[Array, ...]) -> tuple[Array, Array, Array, None]:
    excess, pulled, pushed = saved
    of_pull, of_push = cotangents[:2]
    of_distances = jnp.where(excess > 0, of_pull, jnp.where(excess < 0, -of_push, 0))
    return of_distances, -of_pull * pulled, of_push * pushed, None


_totals_and_counts.defvjp(_forward, _backward)
