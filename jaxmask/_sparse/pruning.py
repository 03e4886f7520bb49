"""Removing the weakest blocks of a matrix, or of a whole model."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import KeyPath, keystr

from jaxmask._core.checks import ArrayLike, as_int
from jaxmask._core.sharding import on_any_mesh
from jaxmask._core.trees import is_float
from jaxmask._sparse.base import as_operand, is_sparse
from jaxmask._sparse.budget import Ranking, allot
from jaxmask._sparse.dynamic import DynamicBlockSparse, host_places
from jaxmask._sparse.host import as_shape, check_concrete, concrete
from jaxmask._sparse.matrix import BlockSparse
from jaxmask._sparse.moving import Move, Target, carry_out
from jaxmask._sparse.norms import Grid, block_norms, frobenius, has_blocks, own_grid
from jaxmask._sparse.pattern import BlockPattern, Shape, equal_blocks, regular_grid
from jaxmask._sparse.storage import stacks

Params = TypeVar("Params")
BlockShape = Shape | int | None


@overload
def prune(
    weights: DynamicBlockSparse, block_shape: BlockShape, density: float, *, multiple_of: int = 1
) -> DynamicBlockSparse: ...
@overload
def prune(
    weights: BlockSparse | ArrayLike,
    block_shape: BlockShape,
    density: float,
    *,
    multiple_of: int = 1,
) -> BlockSparse: ...
def prune(weights: Any, block_shape: BlockShape, density: float, *, multiple_of: int = 1) -> Any:
    """Keep the `round(density * blocks)` blocks with the largest Frobenius norm.

    Ties go to the first in row-major order. A block that holds a NaN is kept, so the fault shows.
    It runs outside `jit`, because it decides shapes.

    Args:
        weights: A dense matrix, which becomes a `BlockSparse`, or a sparse one, which keeps its
            type. Stacked layers of a `BlockSparse` go on sharing a pattern, chosen by the norm over
            all of them. Those of a `DynamicBlockSparse` each keep their own best.
        block_shape: A block's rows and columns. `None` keeps the blocks that a sparse matrix has.
        density: The share to keep of all the matrix's blocks, stored or not.
        multiple_of: Round the number of blocks to a multiple of this, so that devices divide it.

    Examples:
        >>> print(jm.prune(jnp.array([[1.0, -4.0], [3.0, 2.0]]), (1, 1), 0.5).todense())
        [[ 0. -4.]
         [ 3.  0.]]
    """
    w = as_operand("weights", weights)
    if not is_sparse(w) and (np.ndim(w) != 2 or not np.size(w)):
        raise ValueError(
            f"`weights` must be a matrix, dense or sparse, got shape {np.shape(w)}. Reshape it to "
            "(inputs, outputs), or for stacked layers use `prune_model(..., stacked=True)`."
        )
    return _prune({"weights": w}, block_shape, density, multiple_of, least=0)[0]


def prune_model(
    params: Params,
    block_shape: BlockShape,
    density: float,
    *,
    which: Any | Callable[[KeyPath, Any], bool],
    stacked: bool = False,
    scores: Any = None,
    per_matrix: bool = False,
    multiple_of: int = 1,
) -> Params:
    """Prune the chosen matrices of a model under one budget. Each keeps at least one block.

    A dense matrix becomes a `BlockSparse`, and a sparse one keeps its type. `repattern` then moves
    the optimizer's moments. It runs outside `jit`, and compiles twice whatever the model's size.

    Args:
        params: Any pytree.
        block_shape: A block's rows and columns. `None` keeps the blocks that sparse matrices have.
        density: The share to keep of all the chosen matrices' blocks, stored or not.
        which: A pytree prefix of bools, or a function of a path and its array or sparse matrix.
            There is no default, because embedding tables and some biases are matrices too.
        stacked: The first axis counts layers. Each matrix becomes a stacked `DynamicBlockSparse`,
            whose layers keep equally many blocks, each its own best.
        scores: A tree like `params`, with one score per block of the grid for each chosen matrix.
            The highest are kept. By default they are the blocks' Frobenius norms.
        per_matrix: Prune each matrix to `density`, and not all of them together.
        multiple_of: Round each number of blocks to a multiple of this, so that devices divide it.

    Examples:
        >>> params = {"a": jnp.ones((2, 2)), "b": 2 * jnp.ones((2, 2)), "bias": jnp.ones(2)}
        >>> pruned = jm.prune_model(params, 1, 0.5, which=lambda path, w: w.ndim == 2)
        >>> pruned["a"].pattern.density, pruned["b"].pattern.density
        (0.25, 0.75)
    """
    nodes, structure = jax.tree.flatten_with_path(params, is_leaf=is_sparse)
    chosen = [at for at, flag in enumerate(_picked(params, which)) if flag]
    if not chosen:
        raise ValueError("`which` picks nothing in `params`.")
    paths = {f"params{keystr(nodes[at][0])}": nodes[at][0] for at in chosen}
    matrices = {name: nodes[at][1] for name, at in zip(paths, chosen, strict=True)}
    for name, w in matrices.items():
        if np.ndim(w) != 2 + stacked or not is_float(w) or 0 in np.shape(w):
            raise ValueError(
                f"`which` picks `{name}`, of shape {np.shape(w)}, but `stacked={stacked}` needs "
                f"floats of shape ({'layers, ' * stacked}inputs, outputs). Reshape it, or leave it."
            )
    if scores is not None:
        by_path = dict(jax.tree.leaves_with_path(scores, is_leaf=is_sparse))
        scores = {name: by_path.get(path) for name, path in paths.items()}
    options = {"scores": scores, "per_matrix": per_matrix, "stacked": stacked}
    pruned = _prune(matrices, block_shape, density, multiple_of, least=1, **options)
    new = dict(zip(chosen, pruned, strict=True))
    return structure.unflatten(new.get(at, node) for at, (_, node) in enumerate(nodes))


def _picked(params: Any, which: Any) -> list[bool]:
    """A flag for each array or sparse matrix."""
    # An Equinox model of bools can be called too, but it is not a leaf.
    if callable(which) and jax.tree_util.all_leaves([which]):
        nodes = jax.tree.leaves_with_path(params, is_leaf=is_sparse)
        return [hasattr(node, "shape") and bool(which(path, node)) for path, node in nodes]
    flags, prefix = jax.tree.flatten(which)
    try:
        subtrees = prefix.flatten_up_to(params)
    except ValueError as error:
        raise ValueError(
            "`which` must be a function, or follow the structure of `params` with a bool for each "
            f"matrix or subtree. Build it with `is_leaf=jm.is_sparse`. {error!s:.300}"
        ) from None
    if not all(isinstance(flag, bool | np.bool_) for flag in flags):
        raise TypeError(f"The leaves of `which` must be bools, got {flags!r:.80}.")
    pairs = zip(flags, subtrees, strict=True)
    picked = [bool(flag) for flag, tree in pairs for _ in jax.tree.leaves(tree, is_leaf=is_sparse)]
    if len(picked) != len(jax.tree.leaves(params, is_leaf=is_sparse)):
        raise ValueError("`which` reaches inside a matrix. Build it with `is_leaf=jm.is_sparse`.")
    return picked


def _prune(
    matrices: dict[str, Any],
    block_shape: BlockShape,
    density: float,
    multiple_of: int,
    least: int,
    *,
    scores: dict[str, Any] | None = None,
    per_matrix: bool = False,
    stacked: bool = False,
) -> list[Any]:
    step = as_int("multiple_of", multiple_of, minimum=1)
    for name, w in matrices.items():
        check_concrete(name, w)
        if is_sparse(w):
            w._check()
    if block_shape is not None or not all(map(is_sparse, matrices.values())):
        block_shape = as_shape("block_shape", block_shape)
    norms = _norms(matrices, block_shape) if scores is None else {}

    dynamic = [stacked or isinstance(w, DynamicBlockSparse) for w in matrices.values()]
    rankings = []
    for (name, w), is_dynamic in zip(matrices.items(), dynamic, strict=True):
        grid, places = _candidates(name, w, block_shape)
        if is_dynamic or step > 1:
            equal_blocks(f"`{name}`", *grid)
        if scores is None:
            values = concrete(name, norms[name]).astype(np.float64).reshape(places.shape)
        else:
            values = np.take_along_axis(_as_scores(name, scores[name], w, grid), places, -1)
        if not is_dynamic:
            places, values = places[:1], functools.reduce(np.hypot, values)[None]
        rankings.append(Ranking.of(name, grid, places, values))

    groups = [[each] for each in rankings] if per_matrix else [rankings]
    counts = [count for group in groups for count in allot(group, density, step, least)]
    targets = map(_target, matrices.values(), rankings, counts, dynamic)
    return carry_out(list(map(Move, matrices, matrices.values(), targets)))


@functools.partial(jax.jit, static_argnums=1)
def _norms(matrices: dict[str, Any], block_shape: Shape | None) -> dict[str, Array]:
    """The norm of each block that `_candidates` lists."""

    @on_any_mesh
    def of(w: Any) -> Array:
        w = jax.tree.map(lambda leaf: jnp.abs(leaf) if jnp.iscomplexobj(leaf) else leaf, w)
        if has_blocks(w, block_shape):
            return jnp.concatenate([frobenius(stack) for stack in w._stacks], -1)
        return block_norms(w, block_shape)

    return {name: of(w) for name, w in matrices.items()}


def _candidates(name: str, w: Any, block_shape: Shape | None) -> tuple[Grid, np.ndarray]:
    """The grid, and the places in it of the blocks that can be kept, with a row for each layer."""
    layers = math.prod(np.shape(w)[:-2])
    if not has_blocks(w, block_shape):
        grid = regular_grid(np.shape(w)[-2:], block_shape)
        places = np.arange(len(grid[0]) * len(grid[1]))
    elif isinstance(w, DynamicBlockSparse):
        return own_grid(w), host_places(w, name).reshape(layers, -1)
    else:
        grid = own_grid(w)
        places = np.concatenate([s.rows * len(grid[1]) + s.cols for s in stacks(w.pattern)])
    return grid, np.broadcast_to(places, (layers, len(places)))


def _as_scores(name: str, scores: Any, w: Any, grid: Grid) -> np.ndarray:
    wanted = *np.shape(w)[:-2], *map(len, grid)
    if scores is None or is_sparse(scores) or np.shape(scores) != wanted:
        raise ValueError(
            f"`scores` must hold an array of shape {wanted} for `{name}`, one per block, got "
            f"{getattr(scores, 'shape', scores)}. `block_norms` makes them from a score per entry."
        )
    if jnp.iscomplexobj(scores):
        raise TypeError(f"`scores` must be real for `{name}`. Pass their modulus.")
    return concrete("scores", scores).astype(np.float64).reshape(-1, wanted[-2] * wanted[-1])


def _target(w: Any, ranking: Ranking, count: int, is_dynamic: bool) -> Target:
    heights, widths = ranking.grid
    rows, cols = divmod(np.sort(ranking.places[:, :count]), len(widths))
    if not is_dynamic:
        return BlockPattern(heights, widths, rows[0], cols[0])
    indices = (each.reshape(*np.shape(w)[:-2], count).astype(np.int32) for each in (rows, cols))
    shapes = (sum(heights), sum(widths)), (heights[0], widths[0])
    return DynamicBlockSparse.tree_unflatten(shapes, (None, *indices))
