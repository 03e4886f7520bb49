"""Changing a pattern during training: the weights first, then the optimizer's moments."""

from __future__ import annotations

from typing import Any, TypeVar

import jax
import numpy as np
import optax
from jax.tree_util import keystr

from jaxmask._core.checks import ArrayLike
from jaxmask._core.optimizers import differentiated
from jaxmask._sparse.host import blocks_at, concrete
from jaxmask._sparse.matrix import BlockSparse, is_sparse
from jaxmask._sparse.moving import is_matrix_or_placeholder, move, sharded_like
from jaxmask._sparse.pattern import BlockPattern, Shape, regular_grid
from jaxmask._sparse.storage import stacks

State = TypeVar("State")


def prune(
    weights: BlockSparse | ArrayLike, block_shape: Shape | int | None, density: float
) -> BlockSparse:
    """Keep the `round(density * blocks)` blocks with the largest Frobenius norm.

    Ties go to the first in row-major order. A block that holds a NaN is kept, so the fault shows.

    Args:
        weights: A dense matrix or a `BlockSparse`. It is read on the host, outside `jit`.
        block_shape: A block's rows and columns. `None` keeps the blocks that a `BlockSparse` has.
        density: The share to keep of all the matrix's blocks, stored or not.

    Examples:
        >>> print(jm.prune(jnp.array([[1.0, -4.0], [3.0, 2.0]]), (1, 1), 0.5).todense())
        [[ 0. -4.]
         [ 3.  0.]]
    """
    w = _in_blocks(weights, block_shape)
    old = w.pattern
    count = blocks_at(density, len(old.row_sizes) * len(old.col_sizes))
    if count > len(old.block_rows):
        raise ValueError(
            f"`density={density}` asks for {count} blocks, but `weights` is {w}. Ask for at most "
            f"{old.density:.6g}, or add blocks with `BlockSparse.from_dense(w.todense(), pattern)`."
        )
    squares = np.zeros(len(old.block_rows))
    for leaf, stack in zip(w.blocks, stacks(old), strict=True):
        sizes = np.abs(concrete("weights", leaf)).astype(np.float64)
        squares[old.find(stack.rows, stack.cols)] = np.einsum("nij,nij->n", sizes, sizes)
    kept = np.argsort(-np.where(np.isnan(squares), np.inf, squares), kind="stable")[:count]
    new = BlockPattern(old.row_sizes, old.col_sizes, old.block_rows[kept], old.block_cols[kept])
    moved = move("weights", w, new)
    return sharded_like(weights, moved) if isinstance(weights, jax.Array | BlockSparse) else moved


def _in_blocks(weights: Any, block_shape: Shape | int | None) -> BlockSparse:
    """`weights` on the grid of `block_shape`."""
    if isinstance(weights, BlockSparse):
        own = weights.pattern.row_sizes, weights.pattern.col_sizes
        if block_shape is None or own == regular_grid(weights.shape, block_shape):
            return weights
        weights = weights.todense()
    dense = concrete("weights", weights)
    if dense.ndim != 2 or not dense.size:
        raise ValueError(
            f"`weights` must be a matrix or a BlockSparse, got shape {dense.shape}. "
            "Reshape it to (inputs, outputs)."
        )
    heights, widths = regular_grid(dense.shape, block_shape)
    every_block = np.ones((len(heights), len(widths)), bool)
    return BlockSparse.from_dense(dense, BlockPattern.from_sizes(every_block, heights, widths))


def repattern(
    opt_state: State, params: Any, *, optimizer: optax.GradientTransformation | None = None
) -> State:
    """Move each of an optimizer's moments to the pattern that its parameter now has.

    Kept blocks keep their moments, and new ones start at zero. A parameter may also have gone from
    dense to sparse, or back. All else in the state, such as the step count, stays as it is.

    Args:
        opt_state: The state from before the patterns changed.
        params: The parameters now. A moment finds its own by its position in this tree.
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
    leaves = jax.tree.leaves_with_path(differentiated(params), is_leaf=is_sparse)
    by_path: dict[Any, Any] = dict(leaves)
    hidden_whole = _hidden_whole(opt_state)

    def follow(path: tuple[Any, ...], moment: Any) -> Any:
        # A state holds copies of the parameters' tree, so a moment's path ends with its owner's.
        owner = next((path[at:] for at in range(len(path) + 1) if path[at:] in by_path), None)
        param: Any = by_path.get(owner)
        name, pattern = f"opt_state{keystr(path)}", param.pattern if is_sparse(param) else None
        if is_sparse(moment):
            if owner is None or np.shape(param)[-2:] != moment.shape:
                raise ValueError(
                    f"`{name}` is {moment}, but `params` has no matrix of that shape in that "
                    "position. Pass the same tree as the optimizer's `init` got, with only the "
                    "patterns changed."
                )
        elif isinstance(moment, optax.MaskedNode):
            if any(path[: len(each)] == each for each in hidden_whole):
                return moment
        elif not owner and np.shape(moment)[-2:] != np.shape(param):
            return moment  # with one bare parameter every path matches, a step count's too
        return move(name, moment, pattern)

    moved = jax.tree.map_with_path(follow, opt_state, is_leaf=is_matrix_or_placeholder)
    if optimizer is None:
        return moved
    structure = jax.tree.structure(jax.eval_shape(optimizer.init, params))
    return structure.unflatten(jax.tree.leaves(moved))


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
