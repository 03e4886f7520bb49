"""Reading `trainable`, a pytree prefix of bools and element masks, into one mask per leaf."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath, keystr

from jaxmask._core.checks import check_broadcasts
from jaxmask._core.trees import is_float
from jaxmask._sparse.base import is_sparse
from jaxmask._sparse.host import concrete_mask
from jaxmask._sparse.matrix import BlockSparse
from jaxmask._sparse.moving import Move, carry_out

Mask = bool | np.ndarray


def masks_for(params: Any, trainable: Any) -> Any:
    """For each leaf: True, False, or a mask that keeps some of its entries and not others."""
    matrices = {path for path, _ in jax.tree.leaves_with_path(params, is_leaf=is_sparse)}

    def is_mask(path: KeyPath, node: Any) -> bool:
        # A list is a subtree, unless it stands where `params` has an array.
        return path in matrices and isinstance(node, list | tuple)

    given, prefix = jax.tree.flatten_with_path(trainable, is_mask, is_leaf_takes_path=True)
    try:
        subtrees = prefix.flatten_up_to(params)
    except ValueError as error:
        raise ValueError(
            "`trainable` must follow the structure of `params`, with a bool or a mask for each "
            f"array or subtree. {error!s:.300}"
        ) from None
    return prefix.unflatten(
        _spread(f"trainable{keystr(path)}", mask, subtree)
        for (path, mask), subtree in zip(given, subtrees, strict=True)
    )


def _spread(name: str, given: Any, subtree: Any) -> Any:
    mask = concrete_mask(name, given)

    def for_node(node: Any) -> Any:
        if not is_sparse(node):
            return _for_leaf(name, mask, node)
        if not isinstance(node, BlockSparse):
            raise TypeError(f"`{name}` must be one bool, because the blocks of {node} can move.")
        check_broadcasts(name, mask, node.shape)
        with jax.ensure_compile_time_eval():
            (stored,) = carry_out([Move(name, np.broadcast_to(mask, node.shape), node.pattern)])
        return jax.tree.map(lambda m, leaf: _for_leaf(name, np.asarray(m) > 0, leaf), stored, node)

    if not mask.ndim:
        return jax.tree.map(lambda leaf: bool(mask) and is_float(leaf), subtree)
    return jax.tree.map(for_node, subtree, is_leaf=is_sparse)


def _for_leaf(name: str, mask: np.ndarray, leaf: Any) -> Mask:
    check_broadcasts(name, mask, np.shape(leaf))
    if mask.any() and not is_float(leaf):
        raise TypeError(
            f"`{name}` marks entries of a parameter of type {jnp.result_type(leaf)}, which can "
            "have no gradient. Make that parameter a float array."
        )
    return mask if mask.any() and not mask.all() else bool(mask.any())
