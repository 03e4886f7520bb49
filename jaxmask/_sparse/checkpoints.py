"""Patterns as plain data to save beside the weights, and templates to restore the weights into."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr

from jaxmask._sparse.base import is_sparse
from jaxmask._sparse.dynamic import DynamicBlockSparse
from jaxmask._sparse.host import as_shape
from jaxmask._sparse.matrix import BlockSparse
from jaxmask._sparse.moving import (
    Move,
    carry_out,
    is_matrix_or_placeholder,
    sharded_like,
    target_of,
)
from jaxmask._sparse.pattern import BlockPattern

DYNAMIC_VERSION = 1
Tree = TypeVar("Tree")


def patterns_of(tree: Any) -> dict[str, dict[str, Any]]:
    """The pattern of each sparse matrix in `tree`, as JSON data, by its path.

    A `DynamicBlockSparse` holds its pattern in its leaves, so only its sizes are given.

    Examples:
        >>> list(jm.patterns_of({"b": jnp.ones(2), "w": jm.prune(jnp.eye(2), 1, 0.5)}))
        ["['w']"]
    """
    nodes = jax.tree.leaves_with_path(tree, is_leaf=is_sparse)
    return {keystr(path): _describe(w) for path, w in nodes if is_sparse(w)}


def with_patterns(tree: Tree, patterns: Mapping[str, Mapping[str, Any]]) -> Tree:
    """A template to restore a checkpoint into: `tree`, with the patterns that were saved.

    A matrix whose pattern changes holds zeros, or only shapes if that is what it held. Paths that
    `tree` does not have are passed over.

    Args:
        tree: The parameters and any optimizer state as your code builds them, dense or sparse,
            stacked or not, or `jax.eval_shape` of that.
        patterns: What `patterns_of` gave for the tree that was saved.

    Examples:
        >>> saved = jm.patterns_of({"w": jm.prune(jnp.eye(2), 1, 0.5)})
        >>> jm.with_patterns({"w": jnp.ones((2, 2))}, saved)
        {'w': BlockSparse(float32, BlockPattern(2×2, 2 of 2×2 blocks))}
    """

    def template(path: Any, node: Any) -> Any:
        name, data = f"tree{keystr(path)}", patterns.get(keystr(path))
        if data is not None and "count" in data:
            if isinstance(node, DynamicBlockSparse) and _describe(node) == data:
                return node
            new = jax.eval_shape(lambda node: _dynamic_template(name, node, data), node)
        else:
            target = None if data is None else BlockPattern.from_dict(data)
            if target == target_of(node):
                return node
            new = jax.eval_shape(lambda node: _moved(name, node, target), node)
        if not (leaves := jax.tree.leaves(node)):
            return new
        if not isinstance(leaves[0], jax.ShapeDtypeStruct):
            new = jax.tree.map(lambda leaf: jax.device_put(np.zeros(leaf.shape, leaf.dtype)), new)
        return sharded_like(node, new)

    return jax.tree.map_with_path(template, tree, is_leaf=is_matrix_or_placeholder)


def _describe(w: Any) -> dict[str, Any]:
    if isinstance(w, BlockSparse):
        return w.pattern.to_dict()
    blocks = getattr(w.blocks, "shape", ())
    counts = getattr(w.block_rows, "shape", ()) or blocks[:-2]
    return {
        "version": DYNAMIC_VERSION,
        "shape": list(w.matrix_shape),
        "block_shape": list(w.block_shape),
        "count": counts[-1] if counts else 0,
        "indices": hasattr(w.block_rows, "shape"),
    }


def _dynamic_template(name: str, node: Any, data: Mapping[str, Any]) -> DynamicBlockSparse:
    if data.get("version") != DYNAMIC_VERSION:
        raise ValueError(
            f"The pattern of `{name}` must come from `patterns_of` and have version "
            f"{DYNAMIC_VERSION}, got {data!r:.60}. A higher version needs a newer jaxmask."
        )
    shapes = as_shape("shape", data["shape"]), as_shape("block_shape", data["block_shape"])
    layers = getattr(node, "shape", ())[:-2]
    index = jnp.zeros((*layers, data["count"]), np.int32)
    new = _moved(name, node, DynamicBlockSparse.tree_unflatten(shapes, (None, index, index)))
    return new if data["indices"] else new._with_leaves(new.blocks, None, None)


def _moved(name: str, node: Any, target: Any) -> Any:
    """Only shapes matter here, so a dynamic matrix without indices can be given any."""
    if isinstance(node, DynamicBlockSparse) and np.ndim(node.blocks) >= 3:
        index = jnp.zeros(node.blocks.shape[:-2], np.int32)
        node = node._with_leaves(node.blocks, index, index)
    return carry_out([Move(name, node, target)])[0]
