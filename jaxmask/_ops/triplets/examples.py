from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmask._core.pairs import Pairs
from jaxmask._ops.examples import Example
from jaxmask._ops.triplets import reference, rule


def _batch(rng: np.random.Generator, size: int) -> tuple[np.ndarray, np.ndarray, Pairs]:
    """Integer distances, so that there are ties and no rounding."""
    count = 250
    pairs = Pairs._make([rng.integers(12, size=count), rng.random(count) < 0.9, np.arange(count)])
    return rng.integers(50, size=(count, count)).astype(np.float32), np.array(2, np.float32), pairs


def _mean_of(total_and_active: Callable[..., tuple[Array, Array]]) -> Callable[..., Array]:
    def mean(distances: Array, margin: Array, pairs: Pairs) -> Array:
        return jnp.divide(*total_and_active(distances, margin, pairs))

    return mean


EXAMPLES = [
    Example(
        rule.COUNTS,
        "the mean active hinge",
        _mean_of(rule.total_and_active),
        _mean_of(reference.total_and_active),
        _batch,
    )
]
