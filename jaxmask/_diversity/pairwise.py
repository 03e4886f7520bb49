"""The public distance matrix."""

from __future__ import annotations

from jax import Array
from jaxtyping import Float

from jaxmask._core.checks import ArrayLike
from jaxmask._core.entry import jitted
from jaxmask._diversity.samples import as_feature_weights, as_point_sets
from jaxmask._ops.distances import Metric, distances


@jitted("metric")
def pairwise_distances(
    x: ArrayLike,
    y: ArrayLike | None = None,
    *,
    metric: Metric = "euclidean",
    feature_weights: ArrayLike | None = None,
) -> Float[Array, "n m"]:
    """The distance from each row of `x` to each row of `y`, accurate however close they are.

    Between equal points the distance is exactly 0, and so is its gradient. For the cosine
    distance, a row of zeros is at distance 1 from every other row.

    Args:
        x: `n` points, one per row. A vector is a set of scalars.
        y: `m` points; by default `x` itself.
        metric: `"euclidean"`, `"sqeuclidean"`, `"manhattan"` or `"cosine"`.
        feature_weights: A nonnegative weight for each feature's term, as `w` is in
            `scipy.spatial.distance`.

    Examples:
        >>> print(jm.pairwise_distances([[10000.0, 0.0], [10003.0, 4.0]]))
        [[0. 5.]
         [5. 0.]]
    """
    x, y = as_point_sets(x, y)
    return distances(x, y, metric, weights=as_feature_weights(feature_weights, x))
