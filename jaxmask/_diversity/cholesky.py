"""The inverse and log determinant of a positive definite matrix, on each platform's schedule."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxmask._core.precision import matmul
from jaxmask._core.sharding import by_platform

_LEAF = 64
# Below this many levels the recursion is a loop, so the program grows only with log(n).
_UNROLLED_LEVELS = 2


def invert(matrix: Float[Array, "n n"]) -> tuple[Array, Float[Array, "n n"]]:
    """`log det` and the inverse. They hold NaN if the matrix is not positive definite."""
    return by_platform(matrix, cpu=_recursively, default=_at_once)


def _at_once(matrix: Array) -> tuple[Array, Array]:
    lower = lax.linalg.cholesky(matrix, symmetrize_input=False)
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    root = lax.linalg.triangular_solve(lower, identity, left_side=True, lower=True).T
    return _from_root(root)[:2]


def _recursively(matrix: Array) -> tuple[Array, Array]:
    """A recursion of matmuls, which on a CPU are several times faster than LAPACK's solves."""
    size = len(matrix)
    leaves = 2 ** ((size - 1) // _LEAF).bit_length()
    if spare := -size % leaves:
        identity = jnp.eye(size + spare, dtype=matrix.dtype)
        inside = jnp.arange(size + spare) < size
        matrix = jnp.where(inside[:, None], jnp.pad(matrix, (0, spare)), identity)
    log_det, inverse, _ = _by_halves(matrix, 0)
    return log_det, inverse[:size, :size]


def _by_halves(matrix: Array, level: int) -> tuple[Array, Array, Array]:
    """`log det`, the inverse, and the upper triangular `root` with `root @ root.T` the inverse.

    Taking the Schur complement through the root is what keeps the recursion stable.
    """
    if len(matrix) <= _LEAF:
        return _from_root(_leaf_root(matrix))
    half = len(matrix) // 2

    def complement(root: Array) -> tuple[Array, Array]:
        below = matmul(matrix[half:, :half], root)
        return matrix[half:, half:] - matmul(below, below.T), below

    def factor_half(state: tuple[Array, Array], is_first: Array) -> tuple[Any, Any]:
        result = _by_halves(state[0], level + 1)
        return lax.cond(is_first, lambda: complement(result[2]), lambda: state), result

    state = matrix[:half, :half], matrix[half:, :half]
    unroll = level < _UNROLLED_LEVELS
    (_, below), halves = lax.scan(factor_half, state, jnp.array([True, False]), unroll=unroll)
    log_dets, (first_inverse, last_inverse), (first_root, last_root) = halves
    solved = matmul(-first_root, below.T)
    across = matmul(solved, last_inverse)
    return (
        log_dets.sum(),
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
