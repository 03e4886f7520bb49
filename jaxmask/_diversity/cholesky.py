"""The inverse and log determinant of a positive definite matrix, on each platform's schedule."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxmask._core.precision import matmul
from jaxmask._core.sharding import by_platform

_SMALLEST_LEAF = 64
# Bounds the size of the program, and so the time to compile it.
_MOST_LEAVES = 16


def invert(matrix: Float[Array, "n n"]) -> tuple[Array, Float[Array, "n n"]]:
    """`log det` and the inverse. They hold NaN if the matrix is not positive definite."""
    leaf = max(_SMALLEST_LEAF, -(-len(matrix) // _MOST_LEAVES))
    return by_platform(matrix, cpu=lambda matrix: _by_halves(matrix, leaf)[:2], default=_at_once)


def _at_once(matrix: Array) -> tuple[Array, Array]:
    lower = lax.linalg.cholesky(matrix, symmetrize_input=False)
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    root = lax.linalg.triangular_solve(lower, identity, left_side=True, lower=True).T
    return _from_root(root)[:2]


def _by_halves(matrix: Array, leaf: int) -> tuple[Array, Array, Array]:
    """A recursion of matmuls, which on a CPU are several times faster than LAPACK's solves.

    It also returns the upper triangular `root` with `root @ root.T` the inverse. Taking the Schur
    complement through that is what keeps the recursion stable.
    """
    if len(matrix) <= leaf:
        return _from_root(_leaf_root(matrix))
    half = len(matrix) // 2
    first_log_det, first_inverse, first_root = _by_halves(matrix[:half, :half], leaf)
    below = matmul(matrix[half:, :half], first_root)
    complement = matrix[half:, half:] - matmul(below, below.T)
    last_log_det, last_inverse, last_root = _by_halves(complement, leaf)
    solved = matmul(-first_root, below.T)
    across = matmul(solved, last_inverse)
    return (
        first_log_det + last_log_det,
        jnp.block([[first_inverse + matmul(across, solved.T), across], [across.T, last_inverse]]),
        jnp.block([[first_root, matmul(solved, last_root)], [jnp.zeros_like(below), last_root]]),
    )


def _leaf_root(matrix: Array) -> Array:
    """The Cholesky factor of `[[matrix, I], [I, huge]]` holds the root, so no solve is needed.

    OpenBLAS wakes its threads for even a small solve, and they then spin against XLA's.
    """
    size = len(matrix)
    border = np.kron([[0, 1], [1, np.finfo(matrix.dtype).max / 2]], np.eye(size))
    bordered = jnp.pad(matrix, (0, size)) + border.astype(matrix.dtype)
    # LAPACK wants columns, and the transpose of a symmetric matrix gives them for nothing.
    return lax.linalg.cholesky(bordered.T, symmetrize_input=False)[size:, :size]


def diagonal(matrix: Array) -> Array:
    """`jnp.diagonal` as a strided slice, which XLA fuses into whatever reads it."""
    return lax.slice(matrix.ravel(), (0,), (matrix.size,), (len(matrix) + 1,))


def _from_root(root: Array) -> tuple[Array, Array, Array]:
    return -2 * jnp.log(diagonal(root)).sum(), matmul(root, root.T), root
