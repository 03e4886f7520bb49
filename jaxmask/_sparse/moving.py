"""Moving a matrix, or what an optimizer keeps for one, to another pattern or to none."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jaxmask._core.primitives import is_traced
from jaxmask._core.sharding import on_any_mesh
from jaxmask._ops.block_matmul.tiling import take
from jaxmask._sparse.algebra import Stored, in_pattern
from jaxmask._sparse.base import each_layer, is_sparse
from jaxmask._sparse.dynamic import DynamicBlockSparse
from jaxmask._sparse.matrix import BlockSparse
from jaxmask._sparse.norms import own_grid
from jaxmask._sparse.pattern import BlockPattern, Shape, regular_grid
from jaxmask._sparse.storage import stacks

# A static pattern, the indices of a dynamic matrix with `None` for its blocks, or none: dense.
Target = BlockPattern | DynamicBlockSparse | None


class Move(NamedTuple):
    name: str
    node: Any
    target: Target


def target_of(node: Any) -> Target:
    if isinstance(node, DynamicBlockSparse):
        return node._with_stacks([None])
    return node.pattern if isinstance(node, BlockSparse) else None


def is_matrix_or_placeholder(node: Any) -> bool:
    """The nodes at which to stop in an optimizer's state."""
    return is_sparse(node) or isinstance(node, optax.MaskedNode)


def carry_out(moves: Sequence[Move]) -> list[Any]:
    """Each node in its target, by one compiled call. Kept blocks keep their values; new ones are 0.

    Leading axes, as stacked layers have, stay. So does the sharding, where the devices divide.
    """
    results, pending = [node for _, node, _ in moves], {}
    for at, (name, node, target) in enumerate(moves):
        if not isinstance(target, DynamicBlockSparse) and target == target_of(node):
            continue
        if _has_entries(node, target):
            pending[at] = node, target
        else:
            results[at] = _move_statistic(name, node, target)
    for at, moved in (_move_entries(pending) if pending else {}).items():
        results[at] = moved if is_traced(moved) else sharded_like(results[at], moved)
    return results


def _has_entries(node: Any, target: Any) -> bool:
    """Whether `node` has one number per weight."""
    if isinstance(node, DynamicBlockSparse):
        return np.shape(node.blocks) == (*np.shape(node.block_rows), *node.block_shape)
    if isinstance(node, BlockSparse):
        return np.shape(node.blocks[0])[-3:] == stacks(node.pattern)[0].shape
    return np.shape(node)[-2:] == target.shape


@jax.jit
def _move_entries(pending: dict[int, tuple[Any, Target]]) -> dict[int, Any]:
    return {
        at: on_any_mesh(each_layer(move_matrix, np.ndim(node)))(node, target)
        for at, (node, target) in pending.items()
    }


def move_matrix(w: Any, new: Target) -> Any:
    """One layer, dense or sparse, in `new`."""
    if new is None:
        return w.todense()
    if isinstance(new, DynamicBlockSparse):
        return new._with_stacks([_blocks_at(w, new.block_rows, new.block_cols, new.block_shape)])
    if not is_sparse(w) or own_grid(w) != (new.row_sizes, new.col_sizes):
        return BlockSparse.from_dense(w.todense() if is_sparse(w) else w, new)
    if isinstance(w, BlockSparse):
        return BlockSparse(in_pattern(Stored(w.blocks, w.pattern), new), new)
    return BlockSparse(
        [_blocks_at(w, new.block_rows, new.block_cols, stacks(new)[0].block_shape)], new
    )


def _blocks_at(w: Any, rows: Any, cols: Any, block_shape: Shape) -> Array:
    """The given blocks of a grid of equal ones."""
    if is_sparse(w) and own_grid(w) == regular_grid(w.shape[-2:], block_shape):
        d: Any = w.to_dynamic() if isinstance(w, BlockSparse) else w
        slots = jnp.full(d.grid, -1).at[d.block_rows, d.block_cols].set(jnp.arange(len(d.blocks)))
        return take(d.blocks, slots[rows, cols])
    dense: Any = w.todense() if is_sparse(w) else w.astype(jnp.result_type(w, float))
    height, width = block_shape
    return dense.reshape(len(dense) // height, height, -1, width)[rows, :, cols]


def _move_statistic(name: str, node: Any, new: Target) -> Any:
    """What an optimizer keeps once per array, or its placeholder for nothing, fits any pattern."""
    leaves = node._stacks if is_sparse(node) else (node,)
    if large := [np.shape(leaf) for leaf in leaves if np.size(leaf) > 1]:
        raise ValueError(
            f"`{name}` holds an array of shape {large[0]}, which is not one number per "
            "weight, so it cannot follow the blocks. Use `optax.adafactor(factored=False)`, or "
            "start again with `optimizer.init(params)`."
        )
    if new is None:
        return leaves[0]
    if isinstance(new, DynamicBlockSparse):
        return new._with_stacks(leaves[:1])
    own = stacks(node.pattern) if isinstance(node, BlockSparse) else []
    by_shape = dict(zip((stack.block_shape for stack in own), leaves, strict=False))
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
