"""The block-sparse matrix."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxmask._core.checks import ArrayLike
from jaxmask._core.entry import from_host, jitted
from jaxmask._sparse import storage
from jaxmask._sparse.pattern import BlockPattern, Shape
from jaxmask._sparse.product import product
from jaxmask._sparse.tiling import tile


@jax.tree_util.register_pytree_with_keys_class
class BlockSparse:
    __array_ufunc__ = None

    def __init__(self, blocks: Sequence[Any], pattern: BlockPattern):
        self.blocks, self.pattern = tuple(blocks), pattern

    def tree_flatten_with_keys(self):
        keys = [
            jax.tree_util.DictKey("{}x{}_{}".format(*stack.block_shape, self.pattern.fingerprint))
            for stack in storage.stacks(self.pattern)
        ]
        return list(zip(keys, self.blocks, strict=True)), self.pattern

    def tree_flatten(self):
        return self.blocks, self.pattern

    @classmethod
    def tree_unflatten(cls, pattern, blocks):
        return cls(blocks, pattern)

    @classmethod
    def init(cls, key: Array, pattern: BlockPattern, dtype: DTypeLike = jnp.float32):
        heights = np.take(pattern.row_sizes, pattern.block_rows)
        fan_in = np.bincount(pattern.block_cols, heights)
        stacks = storage.stacks(pattern)
        blocks = [
            jax.random.normal(each, stack.shape, dtype)
            * jnp.asarray(fan_in[stack.cols, None, None] ** -0.5, dtype)
            for each, stack in zip(jax.random.split(key, len(stacks)), stacks, strict=True)
        ]
        return cls(blocks, pattern)

    @classmethod
    def from_dense(cls, dense: ArrayLike, pattern: BlockPattern):
        return cls(storage.cut(jnp.asarray(dense), pattern), pattern)

    @property
    def shape(self) -> Shape:
        return self.pattern.shape

    @property
    def dtype(self):
        return self.blocks[0].dtype

    def todense(self) -> Array:
        tiling = tile(self.pattern)
        dense = tiling.assemble(tiling.tiles(self.blocks))
        return tiling.across.collect(tiling.down.collect(dense).T).T

    def __matmul__(self, other):
        return sparse_matmul(self, other)

    def __rmatmul__(self, other):
        return sparse_matmul(other, self)


def _operand(name, value):
    return value if isinstance(value, BlockSparse) else from_host(name, value)


@jitted("precision", a=_operand, b=_operand)
def sparse_matmul(a, b, *, precision: lax.PrecisionLike = None) -> Array:
    w, x = (a, b) if isinstance(a, BlockSparse) else (b, a)
    tiling = tile(w.pattern)
    dtype = jnp.result_type(x, w.dtype)
    tiles = tiling.tiles(w.blocks).astype(dtype)
    axis = -1
    if w is a:
        tiles, tiling, axis = tiles.mT, tiling.T, max(x.ndim - 2, 0)
    x = jnp.moveaxis(x, axis, 0).astype(dtype)
    y = product(x.reshape(len(x), math.prod(x.shape[1:])), tiles, tiling, precision)
    return jnp.moveaxis(y.reshape(len(y), *x.shape[1:]), 0, axis)
