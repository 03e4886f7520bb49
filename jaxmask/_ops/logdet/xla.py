"""By the platform's Cholesky factorisation, which gives NaN unless the matrix is definite."""

import jax.numpy as jnp
from jax import Array, lax

from jaxmask._core.precision import matmul


def invert(matrix: Array) -> tuple[Array, Array]:
    lower = lax.linalg.cholesky(matrix, symmetrize_input=False)
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    return from_root(lax.linalg.triangular_solve(lower, identity, left_side=True, lower=True).T)


def from_root(root: Array) -> tuple[Array, Array]:
    """`log det` and the inverse, from the triangular `root` with `root @ root.T` the inverse."""
    return -2 * jnp.log(jnp.abs(diagonal(root))).sum(), matmul(root, root.T)


def diagonal(matrix: Array) -> Array:
    """`jnp.diagonal` as a strided slice, which XLA fuses into whatever reads it."""
    return lax.slice(matrix.ravel(), (0,), (matrix.size,), (len(matrix) + 1,))
