"""The block-sparse matrix: a pytree of its stored blocks."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import DictKey
from jax.typing import DTypeLike

from jaxmask._core.checks import ArrayLike
from jaxmask._core.entry import from_host, jitted
from jaxmask._ops.block_matmul.tiling import Blocks, Layout
from jaxmask._sparse import algebra, scipy_io, storage
from jaxmask._sparse.base import SparseMatrix
from jaxmask._sparse.pattern import BlockPattern, Shape

if TYPE_CHECKING:
    from jaxmask._sparse.dynamic import DynamicBlockSparse


@jax.tree_util.register_pytree_with_keys_class
class BlockSparse(SparseMatrix):
    """A matrix that stores only the blocks of its pattern.

    Its only leaves are the stored floats. So `jax.grad` returns a `BlockSparse`, an optimizer's
    state is as small as the weights, and nothing can train a structural zero.

    `x @ w`, `w @ x` and `w ± array` give arrays. `2 * w`, `w / 2`, `-w`, `w ± v` and `w @ v` give a
    `BlockSparse`, which stores the blocks that can be nonzero.

    Attributes:
        blocks: One `(count, height, width)` array per block shape, by decreasing height and then
            width, each with its blocks in row-major order. Equal blocks make a single array.
        pattern: Where the blocks lie.

    Examples:
        >>> pattern = jm.BlockPattern.from_block_mask([[0, 1], [1, 0]], (1, 1))
        >>> w = jm.BlockSparse.from_dense([[9.0, 2.0], [3.0, 9.0]], pattern)
        >>> print(jnp.ones(2) @ w)
        [3. 2.]
        >>> print(jax.grad(lambda w: (w @ jnp.ones(2)).sum())(w).todense())
        [[0. 1.]
         [1. 0.]]
    """

    blocks: Blocks
    pattern: BlockPattern

    def __init__(self, blocks: Sequence[ArrayLike], pattern: BlockPattern):
        self.blocks = tuple(jnp.asarray(from_host("blocks", leaf)) for leaf in blocks)
        self.pattern = _as_pattern("pattern", pattern)
        self._check()

    @classmethod
    def init(cls, key: Array, pattern: BlockPattern, dtype: DTypeLike = jnp.float32) -> BlockSparse:
        """Normal weights for `x @ w`, with variance 1 / (the inputs that reach that output)."""
        if not jnp.issubdtype(dtype, jnp.inexact):
            raise TypeError(f"`dtype` must be a float type, got {jnp.dtype(dtype)}.")
        size = sum(
            math.prod(stack.shape) for stack in storage.stacks(_as_pattern("pattern", pattern))
        )
        # One draw for all the block shapes, because each draw is slow to compile.
        noise = jax.random.normal(key, (size,), np.promote_types(jnp.dtype(dtype), np.float32))
        return _scaled_by_fan_in(noise, pattern, jnp.dtype(dtype))

    @classmethod
    def from_dense(cls, dense: ArrayLike, pattern: BlockPattern) -> BlockSparse:
        """The entries of `dense` that lie in the pattern. The others are dropped, even NaN."""
        return _from_dense(dense, pattern)

    @classmethod
    def from_scipy(cls, matrix: Any, block_shape: Shape | int) -> BlockSparse:
        """Every block in which a SciPy sparse matrix stores an entry, an explicit zero included."""
        return cls(*scipy_io.read(matrix, block_shape))

    def to_scipy(self) -> Any:
        """A `scipy.sparse.bsr_array` of exactly the stored entries. Half floats become float32."""
        self._check()
        if self.ndim > 2:
            raise ValueError(f"{self} holds stacked matrices. Take one out with `jax.tree.map`.")
        return scipy_io.write(self.blocks, self.pattern)

    def to_dynamic(self) -> DynamicBlockSparse:
        """The same matrix with its pattern as data. The blocks must be equal."""
        from jaxmask._sparse.dynamic import from_static

        return from_static(self)

    @property
    def _stacks(self) -> Blocks:
        return self.blocks

    @property
    def _matrix_shape(self) -> Shape:
        return self.pattern.shape

    def _with_stacks(self, stacks: Any) -> BlockSparse:
        return self.tree_unflatten(self.pattern, stacks)

    def _check(self) -> None:
        storage.check_blocks(self.blocks, self.pattern)

    def _layout(self) -> tuple[Layout, None]:
        return storage.layout(self.pattern), None

    def _transposed(self) -> BlockSparse:
        return BlockSparse(storage.transposed(self.blocks, self.pattern), self.pattern.T)

    def _combined(self, operation: str, other: SparseMatrix, precision: Any = None) -> BlockSparse:
        if not isinstance(other, BlockSparse):
            return super()._combined(operation, other)
        dtype = jnp.result_type(self.dtype, other.dtype)
        a, b = (algebra.Stored(w.astype(dtype).blocks, w.pattern) for w in (self, other))
        result = algebra.add(a, b) if operation == "+" else algebra.multiply(a, b, precision)
        return BlockSparse(*result)

    def __repr__(self) -> str:
        return f"BlockSparse({self._held()}, {self.pattern})"

    def _repr_svg_(self) -> str:
        return self.pattern._repr_svg_()

    def tree_flatten(self) -> tuple[Blocks, BlockPattern]:
        return self.blocks, self.pattern

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Array]], BlockPattern]:
        keys = map(DictKey, storage.leaf_names(self.pattern))
        return list(zip(keys, self.blocks, strict=True)), self.pattern

    @classmethod
    def tree_unflatten(cls, pattern: BlockPattern, blocks: Sequence[Any]) -> BlockSparse:
        """No checks here: a pytree must be able to hold anything."""
        matrix = object.__new__(cls)
        matrix.blocks, matrix.pattern = tuple(blocks), pattern
        return matrix


def _as_pattern(name: str, value: Any) -> BlockPattern:
    if not isinstance(value, BlockPattern):
        raise TypeError(
            f"`{name}` must be a BlockPattern, got {type(value).__name__}. "
            "Build one from a mask with `BlockPattern.from_block_mask`."
        )
    return value


@functools.partial(jax.jit, static_argnums=(1, 2))
def _scaled_by_fan_in(noise: Array, pattern: BlockPattern, dtype: np.dtype) -> BlockSparse:
    fan_in = np.bincount(pattern.block_cols, np.take(pattern.row_sizes, pattern.block_rows))
    stacks = storage.stacks(pattern)
    pieces = lax.split(noise, [math.prod(stack.shape) for stack in stacks])
    blocks = [
        piece.reshape(stack.shape)
        * jnp.asarray(fan_in[stack.cols, None, None] ** -0.5, noise.dtype)
        for piece, stack in zip(pieces, stacks, strict=True)
    ]
    return BlockSparse([leaf.astype(dtype) for leaf in blocks], pattern)


@jitted("pattern", pattern=_as_pattern)
def _from_dense(dense: ArrayLike, pattern: BlockPattern) -> BlockSparse:
    dense = jnp.asarray(dense)
    if dense.shape != pattern.shape:
        raise ValueError(
            f"`dense` has shape {dense.shape}, but the pattern has shape {pattern.shape}. "
            "Build the pattern for this matrix, with `shape=` if blocks do not divide it."
        )
    # Integers could have no gradient.
    if not jnp.issubdtype(dense.dtype, jnp.inexact):
        dense = dense.astype(jnp.float32)
    return BlockSparse(storage.cut(dense, pattern), pattern)
