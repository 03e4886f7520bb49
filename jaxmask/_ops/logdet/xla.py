"""By the platform's Cholesky factorisation, which gives NaN unless the matrix is definite."""

import jax.numpy as jnp
from jax import Array, lax

from jaxmask._core.precision import matmul


def invert(matrix: Array, around: Array | None = None) -> tuple[Array, Array]:
    lower = lax.linalg.cholesky(matrix, symmetrize_input=False)
    right = jnp.eye(len(matrix), dtype=matrix.dtype) if around is None else around
    solved = lax.linalg.triangular_solve(lower, right, left_side=True, lower=True)
    return 2 * jnp.log(diagonal(lower)).sum(), matmul(solved.T, solved)


def from_root(root: Array) -> tuple[Array, Array]:
    """`log det` and the inverse, from the triangular `root` with `root @ root.T` the inverse."""
    return -2 * jnp.log(jnp.abs(diagonal(root))).sum(), matmul(root, root.T)


def diagonal(matrix: Array) -> Array:
    """`jnp.diagonal` as a strided slice, which XLA fuses into whatever reads it."""
    return lax.slice(matrix.ravel(), (0,), (matrix.size,), (len(matrix) + 1,))
