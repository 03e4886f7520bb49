"""Dropping and growing blocks under `jit`, as RigL and SET do."""

from __future__ import annotations

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmask._core.checks import ArrayLike, as_float
from jaxmask._core.entry import jitted
from jaxmask._sparse.base import as_operand, each_layer
from jaxmask._sparse.dynamic import DynamicBlockSparse
from jaxmask._sparse.norms import frobenius


@jitted(matrix=as_operand)
def regrow(matrix: DynamicBlockSparse, scores: ArrayLike, k: ArrayLike) -> DynamicBlockSparse:
    """Drop the `k` blocks of least norm, and grow, as zeros, the `k` best that were not stored.

    The other blocks keep their slots. `repattern(opt_state, params, previous=...)` then clears the
    moments of the new ones. Ties go to the first slot, and to the first in row-major order.

    Args:
        matrix: Stacked layers are regrown one by one.
        scores: One per block of the grid, after any axes of layers. RigL's are the `block_norms` of
            the dense gradient, and SET's are random. A NaN is grown first, as a block of NaN.
        k: An integer, which may be traced. No more blocks move than are stored, or than are free.

    Examples:
        >>> d = jm.prune(jnp.array([[5.0, 1.0], [0.0, 0.0]]), 1, 0.5).to_dynamic()
        >>> jm.regrow(d, jnp.array([[9.0, 9.0], [1.0, 2.0]]), 1).pattern.block_mask.astype(int)
        array([[1, 0],
               [0, 1]])
    """
    if not isinstance(matrix, DynamicBlockSparse):
        raise TypeError(
            f"`matrix` must be a DynamicBlockSparse, got {type(matrix).__name__}. "
            "Call `to_dynamic()` on a BlockSparse."
        )
    matrix._check()
    scores, k = as_float("scores", scores), jnp.asarray(k)
    if scores.shape != (wanted := (*matrix.shape[:-2], *matrix.grid)):
        raise ValueError(
            f"`scores` has shape {scores.shape}, but {matrix} needs {wanted}: one per block. "
            "`block_norms` makes them from a score per entry."
        )
    if k.ndim or not jnp.issubdtype(k.dtype, jnp.integer):
        raise TypeError(
            f"`k` must be one integer, got {k.dtype} of shape {k.shape}. "
            "Round a share of the blocks with `jnp.round(share * count).astype(int)`."
        )
    return each_layer(functools.partial(_regrow, k=k), matrix.ndim)(matrix, scores)


def _regrow(d: DynamicBlockSparse, scores: Array, k: Array) -> DynamicBlockSparse:
    count = len(d.blocks)
    most = min(count, scores.size - count)
    if most <= 0:
        return d
    # Only the stored blocks are at minus infinity, so they come after all others.
    ranked = jnp.nan_to_num(scores, nan=np.inf, posinf=np.inf).at[d.block_rows, d.block_cols]
    _, best = lax.top_k(ranked.set(-np.inf).ravel(), most)
    weakness = jnp.argsort(jnp.argsort(frobenius(jnp.abs(d.blocks))))
    moves = (weakness < k) & (weakness < most)
    places = best.at[weakness].get(mode="clip")
    rows, cols = jnp.divmod(places, d.grid[1])
    is_fault = (k < 0) | ~d._layout()[1] | (moves & jnp.isnan(scores.ravel()[places]))
    fresh = jnp.where(is_fault, np.nan, 0).astype(d.dtype)[:, None, None]
    return d._with_leaves(
        jnp.where((moves | is_fault)[:, None, None], fresh, d.blocks),
        jnp.where(moves, rows, d.block_rows),
        jnp.where(moves, cols, d.block_cols),
    )
