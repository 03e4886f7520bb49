"""The triplet loss over all triplets of a batch, in memory that grows only with the pairs."""

from __future__ import annotations

from typing import Literal, Unpack, overload

import jax.numpy as jnp
from jax import Array, lax

from jaxmask._core.checks import ArrayLike, as_scalar
from jaxmask._core.entry import jitted, labels_from_host, mask_from_host
from jaxmask._core.sharding import AxisName, psum
from jaxmask._losses.averaging import AveragingOptions, mean_of
from jaxmask._losses.pairs import pair_distances, pairs_of, shrink_for
from jaxmask._ops.distances import Metric
from jaxmask._ops.triplets import total_and_active


class _Options(AveragingOptions, total=False):
    margin: ArrayLike
    metric: Metric
    where: ArrayLike | None


@overload
def triplet_loss(
    embeddings: ArrayLike,
    labels: ArrayLike,
    *,
    return_count: Literal[False] = False,
    **options: Unpack[_Options],
) -> Array: ...
@overload
def triplet_loss(
    embeddings: ArrayLike,
    labels: ArrayLike,
    *,
    return_count: Literal[True],
    **options: Unpack[_Options],
) -> tuple[Array, Array]: ...
@overload
def triplet_loss(
    embeddings: ArrayLike, labels: ArrayLike, *, return_count: bool, **options: Unpack[_Options]
) -> Array | tuple[Array, Array]: ...
@jitted("metric", "axis_name", "return_count", labels=labels_from_host, where=mask_from_host)
def triplet_loss(
    embeddings: ArrayLike,
    labels: ArrayLike,
    *,
    margin: ArrayLike = 0.2,
    metric: Metric = "euclidean",
    where: ArrayLike | None = None,
    axis_name: AxisName = None,
    empty: ArrayLike = 0.0,
    return_count: bool = False,
) -> Array | tuple[Array, Array]:
    """The nonzero mean of `max(d(a, p) - d(a, n) + margin, 0)` over all valid triplets.

    A triplet is valid if `p` is another sample with the label of `a`, and `n` has a different one.
    It is active if its term is above zero; one that is exactly at zero has no gradient.

    Args:
        embeddings: Shape `(samples, features)`. They are not normalised here.
        labels: One integer per sample, of any value and in any order.
        margin: How much farther than a positive each negative should be.
        metric: `"euclidean"`, `"sqeuclidean"`, `"manhattan"` or `"cosine"`.
        where: True for the samples to keep.
        axis_name: A mapped axis (`shard_map`, `pmap`, `vmap`) that the batch is spread over.
            Triplets span the devices, and each device works on its own anchors.
        empty: The result when no triplet is active.
        return_count: Return `(loss, active triplets)`, with the count as a float.

    Examples:
        >>> loss, active = jm.triplet_loss(
        ...     [[0.0], [2.0], [3.0]], [7, 7, 4], margin=0.5, return_count=True
        ... )
        >>> print(loss, active)
        1.5 1.0
    """
    pairs = pairs_of(labels, where, axis_name)
    distances, largest = pair_distances(embeddings, pairs, metric, axis_name, symmetric=False)
    margin = as_scalar("margin", margin, distances.dtype)
    shrink = shrink_for(largest, margin)
    total, active = psum(total_and_active(distances, margin, pairs, shrink), axis_name)
    # A NaN compares as inactive, and must not pass for a batch with nothing left to learn.
    active = jnp.where(jnp.isnan(total), lax.stop_gradient(total), active)
    loss = mean_of(total, active * shrink, empty=empty)
    return (loss, active) if return_count else loss


@jitted("axis_name", labels=labels_from_host, where=mask_from_host)
def count_triplets(
    labels: ArrayLike, *, where: ArrayLike | None = None, axis_name: AxisName = None
) -> Array:
    """The number of valid triplets: `sum(k * (k - 1) * (n - k))` over classes of size `k`.

    It is a float, because it passes int32 at about 2000 samples.

    Args:
        labels: One integer per sample.
        where: True for the samples to keep.
        axis_name: A mapped axis that the batch is spread over.

    Examples:
        >>> print(jm.count_triplets([7, 7, 4]))
        2.0
    """
    labels, kept, anchors = pairs_of(labels, where, axis_name)
    # Masked samples sort to the end, where the count of the kept ones cuts them off.
    in_order = jnp.sort(jnp.where(kept, labels, labels.dtype.type(jnp.iinfo(labels.dtype).max)))
    start, stop = (jnp.searchsorted(in_order, labels[anchors], side) for side in ("left", "right"))
    samples = kept.sum(dtype=stop.dtype)
    size = jnp.minimum(stop, samples) - start
    per_anchor = (size - 1).astype(jnp.float32) * (samples - size).astype(jnp.float32)
    return psum(jnp.where(kept[anchors], per_anchor, 0).sum(), axis_name)
