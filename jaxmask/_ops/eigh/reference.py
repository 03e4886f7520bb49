"""By the platform's solver."""

from jax import Array, lax
from jaxtyping import Float


def eigenvectors(matrix: Float[Array, "n n"], *, amid: int) -> Float[Array, "n n"]:
    """`amid` is how many multiply-adds the caller's matmuls take."""
    return lax.linalg.eigh(matrix, symmetrize_input=False)[0]
