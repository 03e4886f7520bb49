"""Block Jacobi, on blocks so small that OpenBLAS solves them without its threads.

Once woken, those spin for a tenth of a second, and XLA's matmuls meanwhile run at half speed.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmask._core.branching import only_if
from jaxmask._core.precision import matmul, power_of_two_below
from jaxmask._core.sharding import vary_alike
from jaxmask._ops.eigh import reference
from jaxmask._ops.tuning import CPU

# The three ways to pair four blocks. Each pair is sorted, and so in the end is the whole.
_PAIRINGS = np.array([[0, 3, 1, 2], [0, 2, 1, 3], [0, 1, 2, 3]], np.int32)
_MOST_SWEEPS = 8


def suits(matrix: Array, *, amid: int) -> bool:
    return CPU.QUIET_EIGH < len(matrix) <= 2 * CPU.QUIET_EIGH and amid >= CPU.LONG_MATMUL


def eigenvectors(matrix: Array, *, amid: int) -> Array:
    spare, eps = -len(matrix) % 4, jnp.finfo(matrix.dtype).eps
    size = len(matrix) + spare
    identity = jnp.eye(size, dtype=matrix.dtype)
    # The padding is below every eigenvalue of a semidefinite matrix, and so stays in front.
    scaled = jnp.pad(matrix * (1 / power_of_two_below(jnp.abs(matrix).max())), (spare, 0))
    scaled = jnp.where((jnp.arange(size) < spare)[:, None], -identity, scaled)

    def rotate(rows: Array, pairing: Array) -> tuple[Array, None]:
        pairs = rows.reshape(4, -1, size)[pairing].reshape(2, -1, size)
        blocks = matmul(matmul(pairs, scaled), pairs.mT)
        pairs = matmul(lax.linalg.eigh(blocks, symmetrize_input=False)[0].mT, pairs)
        return pairs.reshape(4, -1, size)[pairing.argsort()].reshape(size, size), None

    def sweep(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        rows, _ = lax.scan(rotate, state[0], jnp.asarray(_PAIRINGS))
        rows += matmul(identity - matmul(rows, rows.T), rows) / 2  # orthonormal again
        turned = jnp.abs(matmul(matmul(rows, scaled), rows.T))
        values = jnp.diagonal(turned)
        # About what LAPACK leaves.
        allowed = eps * (8 * jnp.maximum(values[:, None], values[None, :]) + 4 * values.max())
        return rows, ((identity == 1) | (turned <= allowed)).all(), state[2] + 1

    start, _ = vary_alike((identity, jnp.bool(False), jnp.int32(0)), matrix)
    rows, converged, _ = lax.while_loop(lambda s: ~s[1] & (s[2] < _MOST_SWEEPS), sweep, start)
    return only_if(
        ~converged,
        lambda: reference.eigenvectors(matrix, amid=amid),
        lambda: rows[spare:, spare:].T,
    )
