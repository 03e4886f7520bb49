"""The block-sparse matrix: a pytree of its stored blocks."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import DictKey
from jax.typing import DTypeLike

from jaxmask._core.checks import ArrayLike
from jaxmask._core.entry import from_host, jitted
from jaxmask._ops.block_matmul import product
from jaxmask._ops.block_matmul.tiling import Blocks
from jaxmask._sparse import scipy_io, storage
from jaxmask._sparse.pattern import BlockPattern, Shape


@jax.tree_util.register_pytree_with_keys_class
class BlockSparse:
    """A matrix that stores only the blocks of its pattern.

    Its only leaves are the stored floats. So `jax.grad` returns a `BlockSparse`, an optimizer's
    state is as small as the weights, and nothing can train a structural zero.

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
    # NumPy then leaves `array @ w` to `__rmatmul__`.
    __array_ufunc__ = None

    def __init__(self, blocks: Sequence[ArrayLike], pattern: BlockPattern):
        self.blocks = tuple(jnp.asarray(from_host("blocks", leaf)) for leaf in blocks)
        self.pattern = _as_pattern("pattern", pattern)
        storage.check_blocks(self.blocks, pattern)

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
        storage.check_blocks(self.blocks, self.pattern)
        return scipy_io.write(self.blocks, self.pattern)

    def todense(self) -> Array:
        """The whole matrix, zeros and all."""
        return _to_dense(self)

    @property
    def T(self) -> BlockSparse:
        """The transposed matrix."""
        return _transpose(self)

    @property
    def shape(self) -> Shape:
        """The matrix's rows and columns."""
        return self.pattern.shape

    @property
    def dtype(self) -> np.dtype:
        """The type of the stored entries."""
        return self.blocks[0].dtype

    def __matmul__(self, other: ArrayLike) -> Array:
        return sparse_matmul(self, other)

    def __rmatmul__(self, other: ArrayLike) -> Array:
        return sparse_matmul(other, self)

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"{self} is not an array. Call `todense()`, or multiply with `@`.")

    def __repr__(self) -> str:
        # optax and Flax put labels, shardings and `None` in place of the arrays.
        held = getattr(self.blocks[0], "dtype", type(self.blocks[0]).__name__)
        return f"BlockSparse({held}, {self.pattern})"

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


def is_sparse(node: Any) -> bool:
    """Whether `node` is a sparse matrix. As `is_leaf`, it keeps `jax.tree.map` from entering one.

    Examples:
        >>> params = {"b": jnp.ones(2), "w": jm.prune(jnp.eye(2), 1, 0.5)}
        >>> jax.tree.map(jm.is_sparse, params, is_leaf=jm.is_sparse)
        {'b': False, 'w': True}
    """
    return isinstance(node, BlockSparse)


def _as_pattern(name: str, value: Any) -> BlockPattern:
    if not isinstance(value, BlockPattern):
        raise TypeError(
            f"`{name}` must be a BlockPattern, got {type(value).__name__}. "
            "Build one from a mask with `BlockPattern.from_block_mask`."
        )
    return value


def _as_operand(name: str, value: Any) -> Any:
    return value if is_sparse(value) else from_host(name, value)


@jitted("precision", a=_as_operand, b=_as_operand)
def sparse_matmul(
    a: BlockSparse | ArrayLike, b: BlockSparse | ArrayLike, *, precision: lax.PrecisionLike = None
) -> Array:
    """`a @ b`, where one operand is a `BlockSparse` and the other is dense.

    Shapes, dtypes and precision follow `jnp.matmul`. The gradient of the sparse operand is computed
    for its stored blocks alone. Where a dense product would be faster, that is what runs.

    Args:
        a: A `BlockSparse`, or an array of shape `(..., rows of b)`.
        b: A `BlockSparse`, or an array of shape `(columns of a,)` or `(..., columns of a, n)`.
        precision: As in `jnp.matmul`.

    Examples:
        >>> w = jm.BlockSparse.from_dense(jnp.eye(5), jm.BlockPattern.banded((5, 5), (2, 2)))
        >>> print(jm.sparse_matmul(jnp.arange(5.0), w, precision="highest"))
        [0. 1. 2. 3. 4.]
    """
    on_left = is_sparse(a)
    if on_left == is_sparse(b):
        raise TypeError(
            "Exactly one of `a` and `b` must be a BlockSparse, got "
            + ("two. Call `todense()` on one of them." if on_left else "none. Use `jnp.matmul`.")
        )
    w, x = (a, jnp.asarray(b)) if on_left else (b, jnp.asarray(a))
    assert isinstance(w, BlockSparse)
    storage.check_blocks(w.blocks, w.pattern)
    left, right = (w.shape, x.shape) if on_left else (x.shape, w.shape)
    if not x.ndim or left[-1] != right[-2:][0]:
        raise ValueError(
            f"`a` has shape {left} and `b` has shape {right}, but the last axis of `a` must match "
            "the rows of `b`. Transpose one of them, or swap the two."
        )
    dtype = jnp.result_type(x, *w.blocks)
    x, blocks = x.astype(dtype), tuple(leaf.astype(dtype) for leaf in w.blocks)
    if on_left and x.ndim > 1:
        return product(x.mT, blocks, storage.layout(w.pattern), on_left, precision).mT
    return product(x, blocks, storage.layout(w.pattern), on_left, precision)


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


@jitted(w=_as_operand)
def _to_dense(w: BlockSparse) -> Array:
    storage.check_blocks(w.blocks, w.pattern)
    return storage.layout(w.pattern).dense(w.blocks)


@jitted(w=_as_operand)
def _transpose(w: BlockSparse) -> BlockSparse:
    storage.check_blocks(w.blocks, w.pattern)
    return BlockSparse(storage.transposed(w.blocks, w.pattern), w.pattern.T)
