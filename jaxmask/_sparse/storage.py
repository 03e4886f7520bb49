"""The stored format: one `(count, height, width)` array per block shape, in row-major order."""

import functools
from typing import NamedTuple

import jax
import numpy as np
from jax import Array, lax

from jaxmask._ops.block_matmul.tiling import Axis, Blocks, Layout, Tiling, starts
from jaxmask._sparse.pattern import BlockPattern, Shape


class Stack(NamedTuple):
    """The stored blocks of one shape, and the block row and column of each."""

    block_shape: Shape
    rows: np.ndarray
    cols: np.ndarray

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.rows), *self.block_shape


@functools.lru_cache(maxsize=256)
def stacks(pattern: BlockPattern) -> tuple[Stack, ...]:
    """What each leaf holds, by decreasing height and then width."""
    rows, cols = pattern.block_rows, pattern.block_cols
    if not len(rows):
        return (Stack((pattern.row_sizes[0], pattern.col_sizes[0]), rows, cols),)
    base = max(pattern.col_sizes) + 1
    codes = np.take(pattern.row_sizes, rows) * base + np.take(pattern.col_sizes, cols)
    return tuple(
        Stack(divmod(code, base), rows[codes == code], cols[codes == code])
        for code in np.unique(codes)[::-1].tolist()
    )


def leaf_names(pattern: BlockPattern) -> list[str]:
    """Each leaf's key. With the fingerprint in it, a checkpoint cannot fill another pattern."""
    return ["{}x{}_{}".format(*stack.block_shape, pattern.fingerprint) for stack in stacks(pattern)]


def check_blocks(blocks: Blocks, pattern: BlockPattern) -> None:
    got, wanted = [np.shape(leaf) for leaf in blocks], [stack.shape for stack in stacks(pattern)]
    if not got or got != [(*got[0][:-3], *shape) for shape in wanted]:
        raise ValueError(
            f"`blocks` has arrays of shapes {got!s:.80}, but {pattern} stores {wanted!s:.80}. "
            "Pass one array per block shape, after any axes of stacked layers."
        )


def corners(pattern: BlockPattern, stack: Stack) -> tuple[np.ndarray, np.ndarray]:
    """The matrix row and column of each block's first element."""
    return starts(pattern.row_sizes)[stack.rows], starts(pattern.col_sizes)[stack.cols]


def cut(dense: Array, pattern: BlockPattern) -> Blocks:
    """The blocks of `dense` that the pattern stores."""

    def of(stack: Stack) -> Array:
        window = functools.partial(lax.dynamic_slice, dense, slice_sizes=stack.block_shape)
        return jax.vmap(window)(corners(pattern, stack))

    return tuple(map(of, stacks(pattern)))


def transposed(blocks: Blocks, pattern: BlockPattern) -> Blocks:
    """The blocks of the transposed matrix, as `pattern.T` stores them."""
    flipped = {
        stack.block_shape[::-1]: leaf[np.lexsort((stack.rows, stack.cols))].mT
        for leaf, stack in zip(blocks, stacks(pattern), strict=True)
    }
    return tuple(flipped[stack.block_shape] for stack in stacks(pattern.T))


@functools.lru_cache(maxsize=256)
def layout(pattern: BlockPattern) -> Layout:
    """The pattern as the product reads it."""
    return Layout(_tiling(pattern, compact=False), _tiling(pattern, compact=True))


def _tiling(pattern: BlockPattern, *, compact: bool) -> Tiling:
    down = Axis.of(pattern.row_sizes, pattern.block_rows, compact)
    across = Axis.of(pattern.col_sizes, pattern.block_cols, compact)
    places = []
    for (height, width), rows, cols in stacks(pattern):
        below, beside = np.indices((-(-height // down.tile), -(-width // across.tile)))
        tile_rows = down.first[rows, None] + below.ravel()
        tile_cols = across.first[cols, None] + beside.ravel()
        places.append([tile_rows.ravel(), tile_cols.ravel()])
    return Tiling(down, across, *np.concatenate(places, axis=1).astype(np.int32))
