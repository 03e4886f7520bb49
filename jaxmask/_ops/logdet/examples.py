import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmask._ops.examples import Example, normal
from jaxmask._ops.logdet import determinant, factor_or_doubt, reference
from jaxmask._ops.logdet.factor import INVERT


def _log_det(matrix: Array) -> Array:
    return determinant(True, matrix, factor_or_doubt(matrix)[0], jnp.zeros((), matrix.dtype))[0]


def _definite(rng: np.random.Generator, side: int) -> tuple[np.ndarray]:
    rows = normal(rng, side, side)
    return (np.eye(side, dtype=np.float32) + rows @ rows.T / np.float32(side),)


EXAMPLES = [
    Example(
        INVERT,
        f"log det of a {name} matrix",
        _log_det,
        lambda matrix: reference.invert(matrix)[0],
        lambda rng, size, side=side: _definite(rng, side * size),
    )
    for name, side in (("small", 50), ("large", 601))
] + [
    Example(
        INVERT,
        "log det of many tiny matrices",
        jax.vmap(_log_det),
        jax.vmap(lambda matrix: reference.invert(matrix)[0]),
        lambda rng, size: (np.stack([_definite(rng, 8)[0] for _ in range(1000 * size)]),),
    )
]
