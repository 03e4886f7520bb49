"""The size of each block of a matrix."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmask._core.branching import only_if
from jaxmask._core.checks import ArrayLike, as_float
from jaxmask._core.derivatives import custom_vjp
from jaxmask._core.entry import jitted
from jaxmask._core.precision import nan_unless, power_of_two_below, safe_sqrt
from jaxmask._ops.block_matmul.tiling import pad
from jaxmask._sparse.base import SparseMatrix, as_operand, each_layer, is_sparse
from jaxmask._sparse.dynamic import DynamicBlockSparse
from jaxmask._sparse.host import as_shape
from jaxmask._sparse.pattern import Shape, regular_grid
from jaxmask._sparse.storage import stacks

Grid = tuple[tuple[int, ...], tuple[int, ...]]


@jitted("block_shape", matrix=as_operand)
def block_norms(matrix: SparseMatrix | ArrayLike, block_shape: Shape | int | None) -> Array:
    """The Frobenius norm of each block of a grid, of shape `(..., block rows, block columns)`.

    The gradient of a block of zeros is zero, so the sum of the norms is a group lasso.

    Args:
        matrix: Dense or sparse, with any leading axes. A block that is not stored has norm 0.
        block_shape: A block's rows and columns; the last blocks may be cut short. `None` takes the
            blocks that a sparse matrix has.

    Examples:
        >>> print(jm.block_norms(jnp.array([[3.0, 4.0, 0.0, 0.0, 1.0]]), (1, 2)))
        [[5. 0. 1.]]
    """
    if is_sparse(matrix):
        matrix._check()
        if has_blocks(matrix, block_shape):
            return each_layer(_on_own_grid, matrix.ndim)(matrix)
        matrix = matrix.todense()
    dense = jnp.asarray(matrix)
    if dense.ndim < 2:
        raise ValueError(f"`matrix` must have rows and columns, got shape {dense.shape}.")
    *layers, rows, cols = dense.shape
    height, width = as_shape("block_shape", block_shape)
    dense = pad(dense, [(0, 0)] * len(layers) + [(0, -rows % height), (0, -cols % width)])
    grid = -(-rows // height), -(-cols // width)
    return frobenius(dense.reshape(*layers, grid[0], height, grid[1], width), (-3, -1))


def own_grid(w: Any) -> Grid:
    if isinstance(w, DynamicBlockSparse):
        return regular_grid(w.matrix_shape, w.block_shape)
    return w.pattern.row_sizes, w.pattern.col_sizes


def has_blocks(w: Any, block_shape: Shape | int | None) -> bool:
    """Whether `w` is sparse, and `block_shape` names the blocks that it has."""
    if not is_sparse(w):
        return False
    return block_shape is None or own_grid(w) == regular_grid(w.shape[-2:], block_shape)


def frobenius(blocks: Array, axes: tuple[int, ...] = (-2, -1)) -> Array:
    return _norm(axes, as_float("matrix", blocks)).squeeze(axes)


def _forward(axes: tuple[int, ...], blocks: Array) -> tuple[Array, tuple[Array, Array]]:
    """Where a square may have overflowed or vanished, the blocks are scaled and summed again."""

    def squares(scale: Array | float) -> Array:
        return jnp.square(blocks / scale).sum(axes, keepdims=True)

    def rescaled() -> Array:
        scale = power_of_two_below(jnp.abs(blocks).max(axes, keepdims=True))
        return scale * safe_sqrt(squares(scale))

    plain, info = squares(1.0), jnp.finfo(blocks.dtype)
    is_held = (plain > info.tiny / info.eps**2) & (plain <= info.max)
    norms = only_if(~is_held, rescaled, lambda: safe_sqrt(plain))
    return norms, (blocks, norms)


def _backward(_: Any, residuals: tuple[Array, Array], cotangent: Array) -> tuple[Array]:
    """Autodiff would take the cotangent through the scale, where it can overflow or vanish."""
    blocks, norms = residuals
    return (cotangent * (blocks / jnp.where(norms == 0, 1, norms)),)


_norm = custom_vjp(_forward, _backward, static=1)


def _on_own_grid(w: Any) -> Array:
    if isinstance(w, DynamicBlockSparse):
        places, is_valid = (w.block_rows, w.block_cols), w._layout()[1]
    else:
        places = np.concatenate([[each.rows, each.cols] for each in stacks(w.pattern)], axis=1)
        is_valid = None
    norms = jnp.concatenate([frobenius(stack) for stack in w._stacks])
    grid = jnp.zeros_like(norms, shape=tuple(map(len, own_grid(w))))
    return nan_unless(is_valid, grid.at[tuple(places)].add(norms))
