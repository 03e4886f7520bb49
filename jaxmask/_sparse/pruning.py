"""Changing a pattern during training: the weights first, then the optimizer's moments."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr

from jaxmask._core.checks import ArrayLike
from jaxmask._sparse.host import blocks_at, concrete
from jaxmask._sparse.matrix import BlockSparse, is_sparse
from jaxmask._sparse.pattern import BlockPattern, Shape, regular_grid
from jaxmask._sparse.storage import Stack, stacks
from jaxmask._sparse.tiling import take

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
    return _move("weights", w, new)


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


def repattern(opt_state: State, params: Any) -> State:
    """Move each of an optimizer's moments to the pattern that its parameter now has.

    Kept blocks keep their moments, and new ones start at zero. A parameter may also have gone from
    dense to sparse, or back. All else in the state, such as the step count, stays as it is.

    Args:
        opt_state: The state from before the patterns changed.
        params: The parameters now. A moment finds its own by its position in this tree.

    Examples:
        >>> import optax
        >>> params = {"w": jnp.array([[1.0, -4.0], [3.0, 2.0]])}
        >>> state = optax.adam(0.1).init(params)
        >>> params = {"w": jm.prune(params["w"], (1, 1), 0.5)}
        >>> jm.repattern(state, params)[0].mu
        {'w': BlockSparse(float32, BlockPattern(2×2, 2 of 2×2 blocks))}
    """
    by_path: dict[Any, Any] = dict(jax.tree.leaves_with_path(params, is_leaf=is_sparse))

    def follow(path: tuple[Any, ...], moment: Any) -> Any:
        # A state holds copies of the parameters' tree, so a moment's path ends with its owner's.
        owner = next((path[at:] for at in range(len(path) + 1) if path[at:] in by_path), None)
        param: Any = by_path.get(owner)
        name = f"opt_state{keystr(path)}"
        if not is_sparse(moment):
            # With one bare parameter every path matches, a step count's too.
            if is_sparse(param) and (owner or np.shape(moment) == np.shape(param)):
                return _sparsify(name, moment, param)
            return moment
        if owner is None or np.shape(param) != moment.shape:
            raise ValueError(
                f"`{name}` is {moment}, but `params` has no matrix of that shape in that position. "
                "Pass the same tree as the optimizer's `init` got, with only the patterns changed."
            )
        return _move(name, moment, param.pattern) if is_sparse(param) else moment.todense()

    return jax.tree.map_with_path(follow, opt_state, is_leaf=is_sparse)


def _sparsify(name: str, moment: Any, param: BlockSparse) -> BlockSparse:
    if np.shape(moment) == param.shape:
        return BlockSparse.from_dense(moment, param.pattern)
    leaves = [_shared_statistic(name, moment) for _ in param.blocks]
    return BlockSparse.tree_unflatten(param.pattern, leaves)


def _move(name: str, w: BlockSparse, new: BlockPattern) -> BlockSparse:
    old = w.pattern
    if old == new:
        return w
    sources = list(zip(w.blocks, stacks(old), strict=True))
    if np.shape(w.blocks[0])[-3:] != sources[0][1].shape:
        by_shape = {stack.block_shape: leaf for leaf, stack in sources}
        leaves = [by_shape.get(stack.block_shape, w.blocks[0]) for stack in stacks(new)]
        return BlockSparse.tree_unflatten(new, [_shared_statistic(name, each) for each in leaves])
    if (old.row_sizes, old.col_sizes) != (new.row_sizes, new.col_sizes):
        return BlockSparse.from_dense(w.todense(), new)

    def fill(target: Stack) -> Any:
        for leaf, source in sources:
            if source.block_shape == target.block_shape and len(source.rows):
                among = BlockPattern(old.row_sizes, old.col_sizes, source.rows, source.cols)
                return take(jnp.asarray(leaf), among.find(target.rows, target.cols), leaf.ndim - 3)
        return jnp.zeros((*w.blocks[0].shape[:-3], *target.shape), w.dtype)

    return BlockSparse.tree_unflatten(new, [fill(target) for target in stacks(new)])


def _shared_statistic(name: str, leaf: Any) -> Any:
    """What an optimizer keeps once per array, or its placeholder for nothing, fits any pattern."""
    if np.size(leaf) > 1:
        raise ValueError(
            f"`{name}` holds an array of shape {np.shape(leaf)}, which is not one number per "
            "weight, so it cannot follow the blocks. Use `optax.adafactor(factored=False)`, or "
            "start again with `optimizer.init(params)`."
        )
    return jax.tree.map(jnp.copy, leaf)
