"""Block-sparse matrices in NumPy, written from the documented format alone."""

import jax
import numpy as np

import jaxmask as jm

KEY = jax.random.key(0)
RAGGED = jm.BlockPattern.from_block_mask(
    [[1, 0, 1, 1], [0, 0, 0, 0], [1, 0, 0, 0], [1, 0, 1, 1]], (4, 3), shape=(14, 11)
)
MIXED = jm.BlockPattern.from_sizes([[1, 0, 1], [0, 0, 0], [1, 1, 0]], [3, 40, 100], [70, 2, 9])


def windows(pattern):
    """For each block shape, in the leaves' order, the slices of its blocks."""
    ys, xs = np.cumsum([0, *pattern.row_sizes]), np.cumsum([0, *pattern.col_sizes])
    by_shape = {}
    for row, col in np.argwhere(pattern.block_mask):
        shape = pattern.row_sizes[row], pattern.col_sizes[col]
        by_shape.setdefault(shape, []).append(np.s_[ys[row] : ys[row + 1], xs[col] : xs[col + 1]])
    return [by_shape[shape] for shape in sorted(by_shape, reverse=True)]


def sparse(matrix, pattern, dtype=np.float32):
    blocks = [np.array([matrix[each] for each in stack], dtype) for stack in windows(pattern)]
    return jm.BlockSparse(blocks, pattern)


def dense(w):
    matrix = np.zeros(w.shape)
    if w.ndim > 2:
        return np.stack([dense(layer(w, at)) for at in range(len(matrix))])
    if isinstance(w, jm.DynamicBlockSparse):
        height, width = w.block_shape
        for block, row, col in zip(*jax.device_get(jax.tree.leaves(w)), strict=True):
            matrix[row * height : (row + 1) * height, col * width : (col + 1) * width] = block
        return matrix
    for leaf, stack in zip(w.blocks, windows(w.pattern), strict=False):
        for block, window in zip(np.asarray(leaf, np.float64), stack, strict=True):
            matrix[window] = block
    return matrix


def random_matrix(pattern, seed=0, dtype=np.float32):
    return sparse(np.random.default_rng(seed).normal(size=pattern.shape), pattern, dtype)


def random_dynamic(pattern, seed=0, dtype=np.float32):
    """With its blocks in no order."""
    (blocks,) = jax.device_get(random_matrix(pattern, seed, dtype).blocks)
    order = np.random.default_rng(seed).permutation(len(blocks))
    leaves = (each[order] for each in (blocks, pattern.block_rows, pattern.block_cols))
    return jm.DynamicBlockSparse(*leaves, pattern.shape)


def with_indices(values, matrix):
    """A gradient or a moment, in the pattern of its matrix."""
    if not isinstance(matrix, jm.DynamicBlockSparse):
        return values
    return jm.DynamicBlockSparse(values.blocks, *jax.tree.leaves(matrix)[1:], matrix.shape[-2:])


def stack(layers):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *layers)


def layer(stacked, at):
    return jax.tree.map(lambda leaf: np.asarray(leaf)[at], stacked)


def norms(matrix, side):
    *layers, rows, cols = matrix.shape
    blocks = np.asarray(matrix, float).reshape(*layers, rows // side, side, cols // side, side)
    return np.sqrt((blocks**2).sum((-3, -1)))


def spread(block_mask, side):
    return np.asarray(block_mask).repeat(side, -2).repeat(side, -1)
