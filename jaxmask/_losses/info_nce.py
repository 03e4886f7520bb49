"""InfoNCE: the cross-entropy of finding an anchor's positives among all its references."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple, Unpack, overload

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmask._core.checks import ArrayLike, as_scalar
from jaxmask._core.derivatives import custom_vjp
from jaxmask._core.dispatch import by_platform
from jaxmask._core.entry import jitted
from jaxmask._core.pairs import Pairs
from jaxmask._core.precision import divide, nan_unless, unfolded
from jaxmask._core.sharding import AxisName
from jaxmask._losses.averaging import mean_of
from jaxmask._losses.pair_devices import sum_over_devices
from jaxmask._losses.pair_slabs import Sums, sum_over_slabs
from jaxmask._losses.pairs import FROM_HOST, PairOptions, batch_of, extent
from jaxmask._ops.distances import Metric
from jaxmask._ops.reduce import SHRINK, sums
from jaxmask._ops.softmax import exp_of_nonpositive, log_weights, softmax

# A row of distances times this adds up without overflow.
_HEADROOM = 2.0**-24


class _Options(PairOptions, total=False):
    temperature: ArrayLike


@overload
def info_nce_loss(
    embeddings: ArrayLike,
    labels: ArrayLike,
    *,
    return_count: Literal[False] = False,
    **options: Unpack[_Options],
) -> Array: ...
@overload
def info_nce_loss(
    embeddings: ArrayLike,
    labels: ArrayLike,
    *,
    return_count: Literal[True],
    **options: Unpack[_Options],
) -> tuple[Array, Array]: ...
@overload
def info_nce_loss(
    embeddings: ArrayLike, labels: ArrayLike, *, return_count: bool, **options: Unpack[_Options]
) -> Array | tuple[Array, Array]: ...
@jitted("metric", "axis_name", "return_count", **FROM_HOST)
def info_nce_loss(
    embeddings: ArrayLike,
    labels: ArrayLike,
    *,
    temperature: ArrayLike = 0.1,
    metric: Metric = "cosine",
    references: ArrayLike | None = None,
    reference_labels: ArrayLike | None = None,
    reference_where: ArrayLike | None = None,
    where: ArrayLike | None = None,
    axis_name: AxisName = None,
    empty: ArrayLike = 0.0,
    return_count: bool = False,
) -> Array | tuple[Array, Array]:
    """The mean over anchors of the mean of `-log softmax(-d / temperature)` over their positives.

    The softmax runs over all the other samples, or over the references. Anchors with no positive
    are left out of the mean, and still serve as negatives. This is the supervised contrastive
    loss; with one positive each it is NT-Xent, and with references, in-batch negatives.

    Args:
        embeddings: Shape `(samples, features)`.
        labels: One integer per sample, of any value and in any order.
        temperature: Above zero, or the result is NaN. It may be trained, and may be very small.
        metric: `"cosine"`, `"euclidean"`, `"sqeuclidean"` or `"manhattan"`.
        references: Shape `(others, features)`: a memory bank, or the other tower's embeddings.
            Positives and negatives then come from these alone.
        reference_labels: One integer per reference.
        reference_where: True for the references to keep.
        where: True for the samples to keep.
        axis_name: A mapped axis (`shard_map`, `pmap`, `vmap`) that the batch is spread over.
            Pairs span the devices, and each device works on its own anchors.
        empty: The result when no anchor has a positive.
        return_count: Return `(loss, anchors with a positive)`, with the count as a float.

    Examples:
        >>> loss, anchors = jm.info_nce_loss(jnp.eye(3), [7, 7, 4], return_count=True)
        >>> print(f"{loss:.4f}", anchors)  # each finds its positive with probability 1/2
        0.6931 2.0
    """
    batch = batch_of(
        embeddings, labels, where, references, reference_labels, reference_where, metric, axis_name
    )
    temperature = as_scalar("temperature", temperature, batch.anchors.dtype)
    shrink = jnp.asarray(SHRINK, temperature.dtype)
    # An error in a distance matters only beside the temperature, which is thus the resolution.
    (total,), (count,) = sum_over_devices(
        lambda own: sum_over_slabs(_cross_entropies, own, temperature, shrink, temperature), batch
    )
    is_sound = extent(batch)[0] & (temperature > 0)
    loss = nan_unless(is_sound, mean_of(total, count * shrink, empty=empty))
    return (loss, count) if return_count else loss


def _cross_entropies(
    distances: Array, temperature: Array, shrink: Array, pairs: Pairs, *, mirrored: bool
) -> Sums:
    return _sums(mirrored, distances, temperature, shrink, pairs)


class _Rows(NamedTuple):
    """Per anchor: its softmax's peak, one over its total, and one over its positives.

    The last two are zero for an anchor with no positive.
    """

    peak: Array
    per_weight: Array
    per_positive: Array


def _scores(distances: Array, pairs: Pairs) -> Array:
    return jnp.where(pairs.valid(), -distances, -jnp.inf)


def _held_exp(x: Array) -> Array:
    """Fused into its sum, a CPU's polynomial may get a whole slab for each of its coefficients."""
    weights = exp_of_nonpositive(x)
    return by_platform({"cpu": lambda: unfolded(weights)}, lambda: weights)


def _forward(
    mirrored: bool, distances: Array, temperature: Array, shrink: Array, pairs: Pairs
) -> tuple[Sums, Any]:
    scores, positive = _scores(distances, pairs), pairs.positive()
    peak = lax.stop_gradient(scores).max(1, keepdims=True, initial=-jnp.inf)  # there may be none
    peak, total, *_ = softmax(scores, (1,), peak=peak, temperature=temperature, exp=_held_exp)
    # Measured from the peak, a small temperature magnifies nothing that has cancelled.
    gaps, positives = sums([jnp.where(positive, (peak - scores) * _HEADROOM, 0), positive], (1,))
    counts = positives > 0
    per_positive = jnp.where(counts, 1 / jnp.maximum(positives, 1), 0)
    excess = divide(gaps * per_positive, temperature) / _HEADROOM
    terms = jnp.where(counts, jnp.log(total) + excess, 0)
    rows = _Rows(peak, jnp.where(counts, 1 / total, 0), per_positive)
    result = (terms * shrink).sum(0), counts.sum(0, terms.dtype)
    return result, (distances, temperature, shrink, pairs, rows, excess)


def _backward(mirrored: bool, saved: Any, cotangents: Sums) -> tuple[Array | None, ...]:
    """Autodiff would square the temperature, and has no symmetric cotangent."""
    distances, temperature, shrink, pairs, rows, excess = saved
    scores, scale = _scores(distances, pairs), cotangents[0][0] * shrink / temperature

    def slopes(rows: _Rows) -> Array:
        weights = exp_of_nonpositive(log_weights(scores, rows.peak, temperature))
        return jnp.where(pairs.positive(), rows.per_positive, 0) - weights * rows.per_weight

    grad_distances = slopes(rows)
    if mirrored:  # an anchor's column is its row, so no transpose is needed
        grad_distances = (grad_distances + slopes(jax.tree.map(jnp.transpose, rows))) / 2
    logits = log_weights(scores, rows.peak, temperature)
    mean_logit = (exp_of_nonpositive(logits) * logits).sum(1, keepdims=True) * rows.per_weight
    return scale * grad_distances, -scale * (excess + mean_logit).sum(), None, None


_sums = custom_vjp(_forward, _backward, static=1)
