import functools

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmask._core.directions import unit_rows
from jaxmask._core.precision import matmul
from jaxmask._ops.examples import Example, normal
from jaxmask._ops.gram import rule


def _of_directions(x: Array, scales: Array) -> Array:
    rows = x / jnp.linalg.norm(x, axis=1, keepdims=True) * scales[:, None]
    return matmul(rows.T, rows)


def _cosines(x: Array, scales: Array) -> Array:
    return matmul(unit_rows(x), jnp.linspace(0, 1, x.shape[1], dtype=x.dtype)) * scales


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
] + [
    Example(
        rule.map_rows,
        "cosines with one vector",
        functools.partial(rule.map_rows, _cosines),
        _cosines,
        _rows,
        differentiable=False,
    ),
    Example(
        rule.gram_of,
        "of directions",
        functools.partial(rule.gram_of, lambda x, scales: unit_rows(x) * scales[:, None]),
        _of_directions,
        _rows,
    ),
]
