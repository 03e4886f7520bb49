"""A recursion of matmuls, which on a CPU are several times faster than LAPACK's solves."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmask._core.batching import as_batch
from jaxmask._core.precision import matmul
from jaxmask._ops.logdet import sweep
from jaxmask._ops.logdet.xla import from_root
from jaxmask._ops.tuning import CPU


def invert(matrix: Array, around: Array | None = None) -> tuple[Array, Array]:
    if around is not None:
        log_det, inverse = invert(matrix)
        return log_det, _product(around.T, _product(inverse, around))
    size = len(matrix)
    if size <= CPU.TINY_MATRIX:
        return as_batch(_invert_tiny, matrix)
    leaves = 2 ** ((size - 1) // CPU.CHOLESKY_LEAF).bit_length()
    if spare := -size % leaves:
        identity = jnp.eye(size + spare, dtype=matrix.dtype)
        inside = jnp.arange(size + spare) < size
        matrix = jnp.where(inside[:, None], jnp.pad(matrix, (0, spare)), identity)
    log_det, inverse, _ = _by_halves(matrix, 0)
    return log_det, inverse[:size, :size]


def _product(a: Array, b: Array) -> Array:
    """`a @ b`. Under `vmap` a matmul spends most of a microsecond on each matrix, however tiny."""
    if len(b) > CPU.UNROLL:
        return matmul(a, b)
    return functools.reduce(jnp.add, (a[:, k, None] * b[None, k] for k in range(len(b))))


def _invert_tiny(matrices: Array) -> tuple[Array, Array]:
    """LAPACK is called for each matrix, which only a few of the larger ones repay."""
    if matrices.shape[1] <= max(2 * len(matrices), CPU.LONE_MATRIX):
        return sweep.invert(matrices)
    return jax.vmap(lambda matrix: from_root(_leaf_root(matrix)))(matrices)


def _by_halves(matrix: Array, level: int) -> tuple[Array, Array, Array]:
    """`log det`, the inverse, and the upper triangular `root` with `root @ root.T` the inverse.

    Taking the Schur complement through the root is what keeps the recursion stable.
    """
    if len(matrix) <= CPU.CHOLESKY_LEAF:
        root = _leaf_root(matrix)
        return *from_root(root), root
    half = len(matrix) // 2

    def schur(root: Array) -> tuple[Array, Array]:
        below = matmul(matrix[half:, :half], root)
        return matrix[half:, half:] - matmul(below, below.T), below

    def factor_half(state: tuple[Array, Array], is_first: Array) -> tuple[Any, Any]:
        result = _by_halves(state[0], level + 1)
        return lax.cond(is_first, lambda: schur(result[2]), lambda: state), result

    state = matrix[:half, :half], matrix[half:, :half]
    # Further down the recursion is a loop, so the program grows only with log(n).
    unroll = level < CPU.UNROLLED_LEVELS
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
