"""The block-sparse matrix whose pattern is data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import GetAttrKey
from jax.typing import DTypeLike

from jaxmask._core.checks import ArrayLike
from jaxmask._core.entry import from_host, labels_from_host
from jaxmask._core.sharding import on_any_mesh
from jaxmask._ops.block_matmul.tiling import Axis, Blocks, Layout, TracedTiling
from jaxmask._sparse.base import SparseMatrix
from jaxmask._sparse.host import as_shape, concrete
from jaxmask._sparse.matrix import BlockSparse
from jaxmask._sparse.pattern import BlockPattern, Shape, equal_blocks, regular_grid

LEAVES = "blocks", "block_rows", "block_cols"


@jax.tree_util.register_pytree_with_keys_class
class DynamicBlockSparse(SparseMatrix):
    """A fixed number of equal blocks, whose places are integer leaves.

    So its pattern can change under `jit`, stacked layers each have their own, and any checkpoint
    holds it. `jax.grad` refuses integers: train it through `partition` and `combine`, or a
    framework's own filter. An index that is off the grid, or a block that is stored twice, makes
    every product NaN.

    Attributes:
        blocks: `(count, height, width)`, in any order.
        block_rows: `(count,)`, the block row of each.
        block_cols: `(count,)`, the block column of each.
        matrix_shape: The rows and columns of one matrix.
        block_shape: The rows and columns of one block.

    Examples:
        >>> d = jm.DynamicBlockSparse([[[3.0]], [[2.0]]], [1, 0], [0, 1], shape=(2, 2))
        >>> print(jnp.ones(2) @ d)
        [3. 2.]
        >>> values, indices = jm.partition(d, True)
        >>> jax.grad(lambda values: jm.combine(values, indices).todense().sum())(values)
        DynamicBlockSparse(float32, 2×2, 2 of 2×2 blocks)
    """

    blocks: Array
    block_rows: Array
    block_cols: Array
    matrix_shape: Shape
    block_shape: Shape

    def __init__(
        self, blocks: ArrayLike, block_rows: ArrayLike, block_cols: ArrayLike, shape: Shape | int
    ):
        self.blocks = jnp.asarray(from_host("blocks", blocks))
        if self.blocks.ndim < 3 or not jnp.issubdtype(self.dtype, jnp.inexact):
            raise TypeError(
                "`blocks` must be floats of shape (count, height, width), "
                f"got {self.dtype} of shape {self.blocks.shape}."
            )
        self.block_rows = _as_index("block_rows", block_rows)
        self.block_cols = _as_index("block_cols", block_cols)
        self.matrix_shape = as_shape("shape", shape)
        self.block_shape = as_shape("blocks", self.blocks.shape[-2:])
        equal_blocks("the matrix", *regular_grid(shape, self.block_shape), self.block_shape)
        self._check()

    @classmethod
    def init(
        cls, key: Array, pattern: BlockPattern, dtype: DTypeLike = jnp.float32
    ) -> DynamicBlockSparse:
        """Normal weights for `x @ w`, as `BlockSparse.init` draws them."""
        return BlockSparse.init(key, pattern, dtype).to_dynamic()

    @classmethod
    def from_dense(cls, dense: ArrayLike, pattern: BlockPattern) -> DynamicBlockSparse:
        """The entries of `dense` that lie in the pattern."""
        return BlockSparse.from_dense(dense, pattern).to_dynamic()

    def to_static(self) -> BlockSparse:
        """The same matrix with a static pattern, whose product is faster. Call it outside `jit`."""
        pattern, order = self._read_pattern()
        return BlockSparse([_reordered(self.blocks, order)], pattern)

    def to_scipy(self) -> Any:
        """A `scipy.sparse.bsr_array` of exactly the stored entries."""
        return self.to_static().to_scipy()

    @property
    def pattern(self) -> BlockPattern:
        """Where the blocks lie now. It is read on the host, outside `jit`."""
        return self._read_pattern()[0]

    @property
    def grid(self) -> Shape:
        """The number of block rows and of block columns."""
        (rows, cols), (height, width) = self.matrix_shape, self.block_shape
        return rows // height, cols // width

    def _read_pattern(self) -> tuple[BlockPattern, np.ndarray]:
        """The pattern, and for each layer the slots of its blocks in row-major order."""
        self._check()
        places = host_places(self, "the matrix")
        ordered = np.sort(places).reshape(int(np.prod(self.shape[:-2])), -1)
        if np.any(ordered != ordered[0]):
            raise ValueError(
                f"The layers of {self} differ in pattern. Take one out with `jax.tree.map`."
            )
        grid = regular_grid(self.matrix_shape, self.block_shape)
        return BlockPattern(*grid, *divmod(ordered[0], self.grid[1])), np.argsort(places)

    @property
    def _stacks(self) -> Blocks:
        return (self.blocks,)

    @property
    def _matrix_shape(self) -> Shape:
        return self.matrix_shape

    def _with_stacks(self, stacks: Any) -> DynamicBlockSparse:
        return self._with_leaves(next(iter(stacks)), self.block_rows, self.block_cols)

    def _with_leaves(self, blocks: Any, rows: Any, cols: Any) -> DynamicBlockSparse:
        return self.tree_unflatten((self.matrix_shape, self.block_shape), (blocks, rows, cols))

    def _check(self) -> None:
        leaves = self.tree_flatten()[0]
        if not all(hasattr(leaf, "shape") for leaf in leaves):
            raise ValueError(
                f"{self} is half of a partition, as a gradient or a moment is. "
                "Join its blocks and its indices with `combine`."
            )
        blocks, rows, cols = (leaf.shape for leaf in leaves)
        if not rows or rows != cols or blocks != (*rows, *self.block_shape):
            raise ValueError(
                f"`blocks` has shape {blocks}, `block_rows` {rows} and `block_cols` {cols}. "
                f"Give one row and one column for each block of shape {self.block_shape}."
            )
        if not all(jnp.issubdtype(leaf.dtype, jnp.integer) for leaf in leaves[1:]):
            raise TypeError(
                f"The indices of {self} have become {self.block_rows.dtype}. Keep them from "
                "optimizers and casts with `partition(params, True)`."
            )

    def _layout(self) -> tuple[Layout, Array]:
        given = self.block_rows, self.block_cols
        rows, cols = (jnp.clip(at, 0, size - 1) for at, size in zip(given, self.grid, strict=True))
        by_row, by_col = lax.sort((rows, cols), num_keys=2)
        is_valid = jnp.all((rows == given[0]) & (cols == given[1]))
        is_valid &= jnp.all((by_row[1:] != by_row[:-1]) | (by_col[1:] != by_col[:-1]))
        down, across = map(Axis.even, self.matrix_shape, self.block_shape)
        tiling = TracedTiling(down, across, rows, cols)
        return Layout(tiling, tiling), is_valid

    def _transposed(self) -> DynamicBlockSparse:
        rows, cols = self.matrix_shape
        return DynamicBlockSparse(self.blocks.mT, self.block_cols, self.block_rows, (cols, rows))

    def __repr__(self) -> str:
        count = getattr(self.blocks, "shape", ())[-3:-2] or np.shape(self.block_rows)[-1:] or "?"
        return "DynamicBlockSparse({}, {}×{}, {} of {}×{} blocks)".format(
            self._held(), *self.matrix_shape, count[0], *self.grid
        )

    def tree_flatten(self) -> tuple[Blocks, tuple[Shape, Shape]]:
        leaves = self.blocks, self.block_rows, self.block_cols
        return leaves, (self.matrix_shape, self.block_shape)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Array]], tuple[Shape, Shape]]:
        leaves, shapes = self.tree_flatten()
        return list(zip(map(GetAttrKey, LEAVES), leaves, strict=True)), shapes

    @classmethod
    def tree_unflatten(
        cls, shapes: tuple[Shape, Shape], leaves: Sequence[Any]
    ) -> DynamicBlockSparse:
        """No checks here: a pytree must be able to hold anything."""
        matrix = object.__new__(cls)
        matrix.blocks, matrix.block_rows, matrix.block_cols = leaves
        matrix.matrix_shape, matrix.block_shape = shapes
        return matrix


def from_static(w: BlockSparse) -> DynamicBlockSparse:
    w._check()
    pattern = w.pattern
    equal_blocks("the pattern", pattern.row_sizes, pattern.col_sizes)
    rows, cols = (
        np.broadcast_to(index, w.blocks[0].shape[:-2])
        for index in (pattern.block_rows, pattern.block_cols)
    )
    return DynamicBlockSparse(w.blocks[0], rows, cols, pattern.shape)


def host_places(d: DynamicBlockSparse, name: str) -> np.ndarray:
    """Each stored block's place in the flattened grid, checked."""
    rows, cols = (concrete(name, each).astype(np.int64) for each in (d.block_rows, d.block_cols))
    places = rows * d.grid[1] + cols
    inside = (rows >= 0) & (rows < d.grid[0]) & (cols >= 0) & (cols < d.grid[1])
    if not (inside.all() and np.diff(np.sort(places)).all()):
        raise ValueError(f"The indices of {d} must name distinct blocks of its grid.")
    return places


def _as_index(name: str, value: ArrayLike) -> Array:
    index = labels_from_host(name, value)
    if not jnp.issubdtype(index.dtype, jnp.integer) and index.size:
        raise TypeError(f"`{name}` must be integers, got {index.dtype}.")
    return jax.device_put(index.astype(np.int32))


@jax.jit
@on_any_mesh
def _reordered(blocks: Array, order: np.ndarray) -> Array:
    return jnp.take_along_axis(blocks, order[..., None, None], axis=-3)
