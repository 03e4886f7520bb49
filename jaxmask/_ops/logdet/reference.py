"""The log determinant and its gradient in plain `jax.numpy`."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float


def invert(matrix: Float[Array, "n n"]) -> tuple[Array, Float[Array, "n n"]]:
    """`log det` and the inverse of a positive definite matrix."""
    return jnp.linalg.slogdet(matrix)[1], jnp.linalg.inv(matrix)
