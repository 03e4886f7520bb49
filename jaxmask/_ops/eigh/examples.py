import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmask._core.precision import matmul
from jaxmask._ops.eigh import eigenvectors, reference
from jaxmask._ops.examples import Example, normal


def _whitened(solve: Callable[..., Array], x: Array) -> Array:
    """Eigenvectors have no one sign, but a function of their matrix is unique."""
    matrix = matmul(x.T, x)
    vectors = solve(matrix, amid=x.size * x.shape[1])
    values = jnp.sum(vectors * matmul(matrix, vectors), 0)
    return matmul(x, matmul(vectors * values[None, :] ** -0.5, vectors.T))


def _rows(rng: np.random.Generator, size: int) -> tuple[np.ndarray]:
    return (normal(rng, 60_000 * size, 127) * np.linspace(1, 2, 127, dtype=np.float32),)


EXAMPLES = [
    Example(
        eigenvectors,
        "between long matmuls",
        functools.partial(_whitened, eigenvectors),
        functools.partial(_whitened, reference.eigenvectors),
        _rows,
        differentiable=False,
    )
]
