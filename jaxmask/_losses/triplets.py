"""The triplet loss over all triplets of a batch, in memory that grows only with the pairs."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmask._core.checks import ArrayLike, as_scalar
from jaxmask._core.entry import jitted
from jaxmask._core.metrics import Metric
from jaxmask._core.sharding import AxisName, psum, vary_alike
from jaxmask._losses.counting import tallies
from jaxmask._losses.means import mean_of
from jaxmask._losses.pairs import Pairs, pair_distances, pairs_of


@jitted("metric", "axis_name", "return_count")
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
) -> Any:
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
    distances = pair_distances(embeddings, pairs, metric, axis_name, symmetric=False)
    margin = as_scalar("margin", margin, distances.dtype)
    total, active = psum(_total_and_active(*vary_alike(distances, margin, pairs)), axis_name)
    # A NaN compares as inactive, and must not pass for a batch with nothing left to learn.
    active = jnp.where(jnp.isnan(total), lax.stop_gradient(total), active)
    return mean_of(total, active, empty=empty, return_count=return_count)


@jitted("axis_name")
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


@jax.custom_vjp
def _total_and_active(distances: Array, margin: Array, pairs: Pairs) -> tuple[Array, Array]:
    """The sum of the hinges, and how many are active.

    The sum is linear in the distances, with each pair's tally as its coefficient. So the tallies
    are the gradient, and neither pass needs the triplets themselves.
    """
    return _forward(distances, margin, pairs)[0]


def _forward(distances: Array, margin: Array, pairs: Pairs) -> tuple[Any, Any]:
    tally = tallies(distances, margin, pairs)
    # A row's tallies add up to zero, so its distances may be measured from any origin. From its
    # farthest active positive, no term is much larger than a hinge, and little cancels.
    origin = lax.stop_gradient(jnp.where(tally > 0, distances, 0)).max(1, initial=0, keepdims=True)
    differences = jnp.sum(tally * (distances - origin))
    active = jnp.abs(tally).sum() / 2
    return (differences + margin * active, active), (tally, active)


def _backward(saved: Any, cotangents: tuple[Array, Array]) -> tuple[Array, Array, None]:
    tally, active = saved
    return cotangents[0] * tally, cotangents[0] * active, None


_total_and_active.defvjp(_forward, _backward)
