"""The log determinant and its gradient in plain `jax.numpy`."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxmask._core.precision import matmul


def invert(
    matrix: Float[Array, "n n"], around: Float[Array, "n n"] | None = None
) -> tuple[Array, Float[Array, "n n"]]:
    """`log det` and the inverse of a positive definite matrix, or `around.T @ inverse @ around`."""
    inverse = jnp.linalg.inv(matrix)
    if around is not None:
        inverse = matmul(around.T, matmul(inverse, around))
    return jnp.linalg.slogdet(matrix)[1], inverse
