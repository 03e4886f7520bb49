"""The inverse and log determinant of a positive definite matrix, on each platform's schedule."""

import functools

import jax.numpy as jnp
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
    log_det, _, inverse = by_platform(
        matrix, cpu=functools.partial(_by_halves, leaf=leaf), default=_at_once
    )
    return log_det, inverse


def _at_once(matrix: Array) -> tuple[Array, Array, Array]:
    """`log det`, the upper triangular `root` with `root @ root.T` the inverse, and that inverse."""
    lower = lax.linalg.cholesky(matrix, symmetrize_input=False)
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    root = lax.linalg.triangular_solve(lower, identity, left_side=True, lower=True).T
    return 2 * jnp.log(jnp.diagonal(lower)).sum(), root, matmul(root, root.T)


def _by_halves(matrix: Array, leaf: int) -> tuple[Array, Array, Array]:
    """The same from matmuls, which on a CPU are several times faster than LAPACK's solves.

    Going through the Cholesky factor keeps this stable; a recursion on the inverse alone is not.
    """
    if len(matrix) <= leaf:
        return _at_once(matrix)
    half = len(matrix) // 2
    first_log_det, first_root, first_inverse = _by_halves(matrix[:half, :half], leaf)
    below = matmul(matrix[half:, :half], first_root)
    complement = matrix[half:, half:] - matmul(below, below.T)
    last_log_det, last_root, last_inverse = _by_halves(complement, leaf)
    corner = matmul(-matmul(first_root, below.T), last_root)
    across = matmul(corner, last_root.T)
    return (
        first_log_det + last_log_det,
        jnp.block([[first_root, corner], [jnp.zeros_like(below), last_root]]),
        jnp.block([[first_inverse + matmul(corner, corner.T), across], [across.T, last_inverse]]),
    )
