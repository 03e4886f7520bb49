"""An optimizer's moments, made to follow the patterns of their parameters."""

from __future__ import annotations

from collections.abc import Container
from typing import Any, TypeVar

import jax
import numpy as np
import optax
from jax.tree_util import keystr

from jaxmask._core.optimizers import differentiated
from jaxmask._sparse.base import is_sparse, unwrapped
from jaxmask._sparse.dynamic import DynamicBlockSparse
from jaxmask._sparse.moving import Move, carry_out, is_matrix_or_placeholder, target_of

State = TypeVar("State")


def repattern(
    opt_state: State,
    params: Any,
    *,
    previous: Any = None,
    optimizer: optax.GradientTransformation | None = None,
) -> State:
    """Move each of an optimizer's moments to the pattern that its parameter now has.

    Kept blocks keep their moments, and new ones start at zero. A parameter may also have gone from
    dense to sparse, or back. All else in the state, such as the step count, stays as it is. It
    works under `jit`, where it clears the moments of the blocks that `regrow` has added.

    Args:
        opt_state: The state from before the patterns changed.
        params: The parameters now, indices included. A moment finds its own by its position here.
        previous: The parameters from before. The moments of a `DynamicBlockSparse` need them,
            having no indices of their own.
        optimizer: Needed only where a matrix has become sparse, and `optax.masked` or
            `optax.multi_transform` hides it by a function of the parameters.

    Examples:
        >>> import optax
        >>> params = {"w": jnp.array([[1.0, -4.0], [3.0, 2.0]])}
        >>> state = optax.adam(0.1).init(params)
        >>> params = {"w": jm.prune(params["w"], (1, 1), 0.5)}
        >>> jm.repattern(state, params)[0].mu
        {'w': BlockSparse(float32, BlockPattern(2×2, 2 of 2×2 blocks))}
    """
    now, before = _by_path(params), _by_path(previous)
    hidden_whole, variables = _hidden_whole(opt_state), _as_variables(now)

    def follow(path: tuple[Any, ...], moment: Any) -> Move:
        owner = _ending(path, now)
        if variable := _ending(_names(path), variables):
            owner = variables[variable]
            moment = now[owner]._with_leaves(moment, None, None)
        name = f"opt_state{keystr(path)}"
        param: Any = now.get(owner)
        if is_sparse(moment):
            if owner is None or np.shape(param)[-2:] != moment.shape[-2:]:
                raise ValueError(
                    f"`{name}` is {moment}, but `params` has no matrix of that shape in that "
                    "position. Pass the same tree as the optimizer's `init` got, with only the "
                    "patterns changed."
                )
        elif isinstance(moment, optax.MaskedNode):
            if any(path[: len(each)] == each for each in hidden_whole):
                param = None
        elif not owner and np.shape(moment)[-2:] != np.shape(param)[-2:]:
            param = None  # with one bare parameter every path matches, a step count's too
        if isinstance(param, DynamicBlockSparse):
            param._check()
        if isinstance(moment, DynamicBlockSparse):
            moment = _with_indices(name, moment, before.get(owner))
        return Move(name, moment, target_of(param))

    def put_back(path: tuple[Any, ...], old: Any, new: Any) -> Any:
        return new.blocks if _ending(_names(path), variables) else _indexed_like(old, new)

    moments, structure = jax.tree.flatten_with_path(opt_state, is_matrix_or_placeholder)
    moved = carry_out([follow(*each) for each in moments])
    state = structure.unflatten(
        put_back(*old, new) for old, new in zip(moments, moved, strict=True)
    )
    if optimizer is None:
        return state
    values = jax.tree.map(lambda node: _indexed_like(None, node), params, is_leaf=is_sparse)
    structure = jax.tree.structure(jax.eval_shape(optimizer.init, values))
    return structure.unflatten(jax.tree.leaves(state))


def _by_path(params: Any) -> dict[Any, Any]:
    nodes = jax.tree.leaves_with_path(differentiated(params), is_leaf=is_sparse)
    return {path: unwrapped(node) if is_sparse(node) else node for path, node in nodes}


def _as_variables(params: dict[Any, Any]) -> dict[tuple[str, ...], Any]:
    """`nnx.Optimizer` keeps a mapping of variables in place of a matrix, under keys of its own."""
    paths = (path for path, node in params.items() if isinstance(node, DynamicBlockSparse))
    return {(*_names(path), "blocks", "value"): path for path in paths}


def _names(path: tuple[Any, ...]) -> tuple[str, ...]:
    return tuple(keystr((key,), simple=True) for key in path)


def _ending(path: tuple[Any, ...], among: Container[Any]) -> Any:
    """A state holds copies of the parameters' tree, so a moment's path ends with its owner's."""
    return next((path[at:] for at in range(len(path) + 1) if path[at:] in among), None)


def _with_indices(name: str, moment: DynamicBlockSparse, owner: Any) -> DynamicBlockSparse:
    if not isinstance(owner, DynamicBlockSparse):
        raise ValueError(
            f"`{name}` is {moment}, which does not show where its blocks lay. Pass the parameters "
            "from before the patterns changed, indices included, as `previous`."
        )
    owner._check()
    if np.size(moment.blocks) > 1 and np.shape(moment.blocks)[-3:] != owner.blocks.shape[-3:]:
        raise ValueError(
            f"`{name}` holds an array of shape {np.shape(moment.blocks)}, but `previous` has "
            f"{owner} there. Only one number per weight of `previous` can follow the blocks."
        )
    return owner._with_stacks(moment._stacks)


def _indexed_like(old: Any, new: Any) -> Any:
    """`new`, with indices only if `old` had some. An optimizer should never have seen them."""
    if not isinstance(new, DynamicBlockSparse):
        return new
    absent = old.block_rows if isinstance(old, DynamicBlockSparse) else None
    return new if jax.tree.leaves(absent) else new._with_leaves(new.blocks, absent, absent)


def _hidden_whole(opt_state: Any) -> list[tuple[Any, ...]]:
    """The paths under which one placeholder stands for a whole hidden matrix, and not one per leaf.

    That is so for a mask that was written out for dense parameters, and not for one that is made
    leaf by leaf. The state does not say which it is, but `train_only` and Muon do the latter.
    """

    def holds(node: Any, kind: type) -> list[tuple[Any, Any]]:
        found = jax.tree.leaves_with_path(node, is_leaf=lambda each: isinstance(each, kind))
        return [(path, each) for path, each in found if isinstance(each, kind)]

    partitions = holds(opt_state, optax.PartitionState)
    muon = [path for path, each in partitions if holds(each, optax.contrib.MuonState)]
    masked = (path for path, _ in holds(opt_state, optax.MaskedState))
    return [path for path in masked if not any(path[: len(each)] == each for each in muon)]
