"""Moving a matrix, or what an optimizer keeps for one, to another pattern or to none."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding, PartitionSpec

from jaxmask._core.primitives import is_traced
from jaxmask._core.sharding import on_any_mesh
from jaxmask._ops.block_matmul.tiling import take
from jaxmask._sparse.matrix import BlockSparse, is_sparse
from jaxmask._sparse.pattern import BlockPattern
from jaxmask._sparse.storage import Stack, stacks


def is_matrix_or_placeholder(node: Any) -> bool:
    """The nodes at which to stop in an optimizer's state."""
    return is_sparse(node) or isinstance(node, optax.MaskedNode)


def move(name: str, node: Any, pattern: BlockPattern | None) -> Any:
    """`node` in `pattern`, or dense for `None`. Kept blocks keep their values; new ones are zero.

    Leading axes, as stacked layers have, stay. So does the sharding, where the devices divide.
    """
    if pattern == (node.pattern if is_sparse(node) else None):
        return node
    layers = _leading_axes(node, pattern)
    if layers is None:
        return _move_statistic(name, node, pattern)
    moved = _move_entries(node, pattern, layers)
    return moved if is_traced(moved) else sharded_like(node, moved)


def _leading_axes(node: Any, pattern: BlockPattern | None) -> int | None:
    """How many axes count layers, or `None` if `node` does not have one number per weight."""
    if is_sparse(node):
        shape, own = np.shape(node.blocks[0]), stacks(node.pattern)[0].shape
    else:
        shape, own = np.shape(node), getattr(pattern, "shape", ())
    return len(shape) - len(own) if shape[-len(own) :] == own else None


@functools.partial(jax.jit, static_argnums=(1, 2))
@on_any_mesh
def _move_entries(node: Any, new: BlockPattern | None, layers: int) -> Any:
    one_layer: Callable[[Any], Any] = functools.partial(_move_matrix, new=new)
    for _ in range(layers):
        one_layer = jax.vmap(one_layer)
    return one_layer(node)


def _move_matrix(w: Any, new: BlockPattern | None) -> Any:
    if new is None:
        return w.todense()
    if not is_sparse(w):
        return BlockSparse.from_dense(w, new)
    old = w.pattern
    if (old.row_sizes, old.col_sizes) != (new.row_sizes, new.col_sizes):
        return BlockSparse.from_dense(w.todense(), new)

    def fill(target: Stack) -> Any:
        for leaf, source in zip(w.blocks, stacks(old), strict=True):
            if source.block_shape == target.block_shape and len(source.rows):
                among = BlockPattern(old.row_sizes, old.col_sizes, source.rows, source.cols)
                return take(leaf, among.find(target.rows, target.cols))
        return jnp.zeros(target.shape, w.dtype)

    return BlockSparse.tree_unflatten(new, [fill(target) for target in stacks(new)])


def _move_statistic(name: str, node: Any, new: BlockPattern | None) -> Any:
    """What an optimizer keeps once per array, or its placeholder for nothing, fits any pattern."""
    leaves = node.blocks if is_sparse(node) else (node,)
    if large := [np.shape(leaf) for leaf in leaves if np.size(leaf) > 1]:
        raise ValueError(
            f"`{name}` holds an array of shape {large[0]}, which is not one number per "
            "weight, so it cannot follow the blocks. Use `optax.adafactor(factored=False)`, or "
            "start again with `optimizer.init(params)`."
        )
    if new is None:
        return leaves[0]
    shapes = [stack.block_shape for stack in stacks(node.pattern)] if is_sparse(node) else []
    by_shape = dict(zip(shapes, leaves, strict=False))
    moved = [by_shape.get(stack.block_shape, leaves[0]) for stack in stacks(new)]
    return jax.tree.map(jnp.copy, BlockSparse.tree_unflatten(new, moved))


def sharded_like(source: Any, result: Any) -> Any:
    """`result` over the devices that `source` is spread over, along each axis that they divide."""
    first = jax.tree.leaves(source)[0]
    sharding = getattr(first, "sharding", None)
    if not isinstance(sharding, NamedSharding):
        return result
    spec = [(each,) if isinstance(each, str) else each or () for each in sharding.spec]
    if is_sparse(source) != is_sparse(result):  # the matrix's devices go to the blocks, or back
        layers = max(first.ndim - (3 if is_sparse(source) else 2), 0)
        spec = [*spec[:layers], sum(spec[layers:], ())]

    def place(leaf: Any) -> Any:
        sizes = (math.prod(sharding.mesh.shape[name] for name in names) for names in spec)
        triples = zip(spec, sizes, leaf.shape, strict=False)
        fitting = (
            names if names and length % size == 0 else None for names, size, length in triples
        )
        target = NamedSharding(sharding.mesh, PartitionSpec(*fitting))
        if isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf.update(sharding=target)
        return jax.device_put(leaf, target)

    return jax.tree.map(place, result)
