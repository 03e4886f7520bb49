"""Distance matrices that are accurate for close points, exact for small integers, at any scale."""

from jaxmask._ops.distances.reference import METRICS, Metric
from jaxmask._ops.distances.rule import distances, distances_to

__all__ = ["METRICS", "Metric", "distances", "distances_to"]
