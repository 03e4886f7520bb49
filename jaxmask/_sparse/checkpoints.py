"""Patterns as plain data to save beside the weights, and templates to restore the weights into."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.tree_util import keystr

from jaxmask._sparse.matrix import is_sparse
from jaxmask._sparse.moving import is_matrix_or_placeholder, move, sharded_like
from jaxmask._sparse.pattern import BlockPattern

Tree = TypeVar("Tree")


def patterns_of(tree: Any) -> dict[str, dict[str, Any]]:
    """The pattern of each `BlockSparse` in `tree`, as JSON data, by its path.

    Examples:
        >>> list(jm.patterns_of({"b": jnp.ones(2), "w": jm.prune(jnp.eye(2), 1, 0.5)}))
        ["['w']"]
    """
    nodes = jax.tree.leaves_with_path(tree, is_leaf=is_sparse)
    return {keystr(path): w.pattern.to_dict() for path, w in nodes if is_sparse(w)}


def with_patterns(tree: Tree, patterns: Mapping[str, Mapping[str, Any]]) -> Tree:
    """A template to restore a checkpoint into: `tree`, with the patterns that were saved.

    A matrix whose pattern changes holds zeros, or only shapes if that is what it held.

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
        data = patterns.get(keystr(path))
        pattern = None if data is None else BlockPattern.from_dict(data)
        if pattern == (node.pattern if is_sparse(node) else None):
            return node
        new = jax.eval_shape(functools.partial(move, f"tree{keystr(path)}", pattern=pattern), node)
        if not (leaves := jax.tree.leaves(node)):
            return new
        if not isinstance(leaves[0], jax.ShapeDtypeStruct):
            new = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), new)
        return sharded_like(node, new)

    return jax.tree.map_with_path(template, tree, is_leaf=is_matrix_or_placeholder)
