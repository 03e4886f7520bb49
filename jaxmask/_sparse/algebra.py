"""Sums and products of two matrices with static patterns, without the dense matrix."""

import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmask._ops.block_matmul.plan import Plan
from jaxmask._ops.block_matmul.tiling import Blocks, starts, take
from jaxmask._sparse.pattern import BlockPattern
from jaxmask._sparse.storage import Stack, corners, stacks

Sizes = tuple[int, ...]


class Stored(NamedTuple):
    blocks: Blocks
    pattern: BlockPattern


def add(a: Stored, b: Stored) -> Stored:
    """The sum, on the coarsest grid that has the lines of both."""
    heights = _common(a.pattern.row_sizes, b.pattern.row_sizes)
    widths = _common(a.pattern.col_sizes, b.pattern.col_sizes)
    parts = [_refined(each.pattern, heights, widths) for each in (a, b)]
    places = np.concatenate([[each.block_rows, each.block_cols] for each in parts], axis=1)
    union = BlockPattern(heights, widths, *places)
    return Stored(tuple(map(jnp.add, in_pattern(a, union), in_pattern(b, union))), union)


def multiply(a: Stored, b: Stored, precision: lax.PrecisionLike) -> Stored:
    """`c[i, j] = sum_k a[i, k] @ b[k, j]`, over the pairs of blocks that are both stored."""
    inner = _common(a.pattern.col_sizes, b.pattern.row_sizes)
    left = _refined(a.pattern, a.pattern.row_sizes, inner)
    right = _refined(b.pattern, inner, b.pattern.col_sizes)
    first, second = _meeting(left.block_cols, right.block_rows)
    rows, cols = left.block_rows[first], right.block_cols[second]
    pattern = BlockPattern(left.row_sizes, right.col_sizes, rows, cols)

    dtype = a.blocks[0].dtype
    wide = Plan.accumulator(a.blocks[0])
    targets = {stack.block_shape: stack for stack in stacks(pattern)}
    sums = {shape: jnp.zeros(stack.shape, wide) for shape, stack in targets.items()}
    for (x, of_x), (y, of_y) in itertools.product(
        zip(in_pattern(a, left), stacks(left), strict=True),
        zip(in_pattern(b, right), stacks(right), strict=True),
    ):
        first, second = _meeting(of_x.cols, of_y.rows)
        if len(first):
            shape = of_x.block_shape[0], of_y.block_shape[1]
            slots = _slots(pattern, targets[shape], of_x.rows[first], of_y.cols[second])
            sums[shape] = _add_products(sums[shape], x, y, (slots, first, second), precision)
    return Stored(tuple(each.astype(dtype) for each in sums.values()), pattern)


def in_pattern(w: Stored, new: BlockPattern) -> Blocks:
    """The leaves of `w` in `new`, whose grid has every line of its own. New blocks are zero."""
    old = w.pattern
    tops, lefts = starts(old.row_sizes), starts(old.col_sizes)

    def fill(target: Stack) -> Array:
        top, left = corners(new, target)
        rows, cols = (
            np.searchsorted(tops, top, "right") - 1,
            np.searchsorted(lefts, left, "right") - 1,
        )
        pieces = []
        for leaf, source in zip(w.blocks, stacks(old), strict=True):
            slots = _slots(old, source, rows, cols)
            if np.all(slots < 0):
                continue
            if source.block_shape == target.block_shape:
                pieces.append(take(leaf, slots))
                continue
            window = functools.partial(
                lax.dynamic_slice, leaf, slice_sizes=(1, *target.block_shape)
            )
            cut = jax.vmap(window)((slots, top - tops[rows], left - lefts[cols]))
            pieces.append(jnp.where(slots[:, None, None] < 0, 0, cut[:, 0]))
        return functools.reduce(jnp.add, pieces or [jnp.zeros(target.shape, w.blocks[0].dtype)])

    return w.blocks if new == old else tuple(map(fill, stacks(new)))


def _add_products(
    sums: Array, x: Array, y: Array, indices: tuple[np.ndarray, ...], precision: lax.PrecisionLike
) -> Array:
    """`sums[k] += x[i] @ y[j]` for each `(k, i, j)`, in steps no larger than the three arrays."""

    @jax.checkpoint
    def step(sums: Array, index: Array) -> tuple[Array, None]:
        factors = take(x, index[1]), take(y, index[2])
        terms = jnp.matmul(*factors, precision=precision, preferred_element_type=sums.dtype)
        return sums.at[index[0]].add(terms, mode="drop", wrap_negative_indices=False), None

    count = len(indices[0])
    steps = -(-count // max(len(sums), len(x), len(y)))
    padded = np.pad(indices, ((0, 0), (0, -count % steps)), constant_values=-1)
    return lax.scan(step, sums, padded.reshape(3, steps, -1).swapaxes(0, 1))[0]


def _slots(pattern: BlockPattern, stack: Stack, rows: np.ndarray, cols: np.ndarray) -> np.ndarray:
    """The place of each given block in the stack, or -1."""
    among = BlockPattern(pattern.row_sizes, pattern.col_sizes, stack.rows, stack.cols)
    return among.find(rows, cols)


def _common(one: Sizes, other: Sizes) -> Sizes:
    return tuple(np.diff(np.union1d(np.cumsum(one), np.cumsum(other)), prepend=0).tolist())


def _refined(pattern: BlockPattern, heights: Sizes, widths: Sizes) -> BlockPattern:
    """The same entries, on a grid that has more lines."""
    old_row = np.searchsorted(starts(pattern.row_sizes), starts(heights), "right") - 1
    old_col = np.searchsorted(starts(pattern.col_sizes), starts(widths), "right") - 1
    blocks, rows = _meeting(pattern.block_rows, old_row)
    strips, cols = _meeting(pattern.block_cols[blocks], old_col)
    return BlockPattern(heights, widths, rows[strips], cols)


def _meeting(one: np.ndarray, other: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every `i` and `j` with `one[i] == other[j]`, where `other` is sorted."""
    begin = np.searchsorted(other, one)
    counts = np.searchsorted(other, one, "right") - begin
    first = np.arange(len(one)).repeat(counts)
    return first, np.arange(len(first)) + (begin - starts(counts))[first]
