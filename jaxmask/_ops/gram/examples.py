import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmask._ops.examples import Example, normal
from jaxmask._ops.gram import reference, rule


def _of_directions(x: Array, scales: Array) -> Array:
    return reference.gram(x, scales[:, None], (1 / jnp.linalg.norm(x, axis=1, keepdims=True),))


def _rows(rng: np.random.Generator, size: int) -> tuple[np.ndarray, np.ndarray]:
    x = normal(rng, 100_001 * size, 128) * np.linspace(0.5, 2, 128, dtype=np.float32)
    return x, rng.random(len(x), np.float32)


EXAMPLES = [
    Example(
        operation,
        "of directions",
        lambda x, scales: rule.gram(x, scales, normalise=True),
        _of_directions,
        _rows,
        differentiable=operation is rule.GRADIENTS,
    )
    for operation in (rule.GRAM, rule.GRADIENTS)
]
