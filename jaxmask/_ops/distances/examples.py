import functools

import numpy as np
from jax import Array

from jaxmask._ops.distances import METRICS, Metric, distances, reference
from jaxmask._ops.examples import Example, normal
from jaxmask._ops.reduce import sum_over


def _run(metric: Metric, x: Array, y: Array, weights: Array) -> Array:
    return distances(x, y, metric, weights=weights)


def _points(spread: float, rng: np.random.Generator, size: int) -> tuple[np.ndarray, ...]:
    centres = normal(rng, 10, 48)
    x, y = (centres[np.arange(n) % 10] + spread * normal(rng, n, 48) for n in (300 * size, 333))
    return x, y, rng.random(48, np.float32)


def _example(metric: Metric, name: str, spread: float) -> Example:
    return Example(
        sum_over,
        f"{metric} distances of {name}",
        functools.partial(_run, metric),
        lambda x, y, weights: reference.distances(x, y, metric, weights),
        functools.partial(_points, spread),
        is_typical=metric == "manhattan" or spread < 1,
    )


EXAMPLES = [
    *(_example(each, "points apart", 1) for each in METRICS),
    _example("euclidean", "clusters", 1e-3),
]
