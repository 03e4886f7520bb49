"""Any pattern as a grid of equal tiles, which is all that the product has to understand.

A block that is larger than the tile is split, and a smaller one is padded with zeros. The padding
exists only inside a product, so nothing can train it. For equal blocks, every step here is free.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmask._core.dispatch import by_platform

Blocks = tuple[Array, ...]
Index = np.ndarray | Array

# What a tile costs apart from its arithmetic, as a number of extra rows or columns.
TILE_OVERHEAD = 16


def starts(sizes: tuple[int, ...] | np.ndarray) -> np.ndarray:
    return np.cumsum(sizes) - sizes


def take(array: Array, index: Index, axis: int = 0) -> Array:
    """The entries at `index` along `axis`, and zeros where the index is -1."""
    if array.shape[axis] == 0:
        array = pad(array, [(0, int(each == axis)) for each in range(array.ndim)])
    at = array.at[(slice(None),) * axis + (index,)]
    return at.get(mode="fill", fill_value=0, wrap_negative_indices=False)


def rearrange(array: Array, index: Index, axis: int = 0) -> Array:
    """`take`, by a slice and a pad wherever those can do it."""
    if not isinstance(index, np.ndarray):
        return take(array, index, axis)
    (kept,) = np.nonzero(index >= 0)
    if np.any(np.diff(kept) != 1) or np.any(np.diff(index[kept]) != 1):
        return take(array, index, axis)
    before, start = (int(kept[0]), int(index[kept[0]])) if len(kept) else (0, 0)
    margins = [(0, 0)] * array.ndim
    margins[axis] = before, len(index) - len(kept) - before
    return pad(lax.slice_in_dim(array, start, start + len(kept), axis=axis), margins)


def pad(array: Array, margins: list[tuple[int, int]]) -> Array:
    return lax.pad(array, np.zeros((), array.dtype), [(*each, 0) for each in margins])


def inverse(index: Index, length: int) -> Index:
    """Where each of `range(length)` stands in `index`, or -1."""
    if not isinstance(index, np.ndarray):
        return jnp.full(length, -1, np.int32).at[index].set(lax.iota(np.int32, len(index)))
    places = np.full(length, -1, np.int32)
    places[index[index >= 0]] = np.flatnonzero(index >= 0)
    return places


@dataclass(frozen=True, eq=False)
class Axis:
    """The rows of a matrix, or its columns, dealt into tiles.

    Attributes:
        tile: The length of a tile.
        first: The first tile of each block row.
        source: For each row of each tile, the row of the matrix, or -1 for padding.
        length: The rows of the matrix.
    """

    tile: int
    first: np.ndarray
    source: np.ndarray
    length: int

    @classmethod
    def of(cls, block_sizes: tuple[int, ...], stored: np.ndarray, compact: bool) -> "Axis":
        sizes = np.array(block_sizes)
        tile = _best_tile(sizes[stored] if len(stored) else sizes)
        kept = sizes * np.isin(np.arange(len(sizes)), stored) if compact else sizes
        spans = -(-kept // tile)
        owner = np.arange(len(sizes)).repeat(spans * tile)
        offset = np.arange(len(owner)) - tile * starts(spans)[owner]
        source = np.where(offset < sizes[owner], starts(sizes)[owner] + offset, -1)
        return cls(tile, starts(spans), source.astype(np.int32), sum(block_sizes))

    @classmethod
    @functools.lru_cache(maxsize=256)
    def even(cls, length: int, tile: int) -> "Axis":
        """Equal tiles with no padding. Axes compare by identity, so equal ones are one object."""
        return cls(tile, np.arange(length // tile), np.arange(length, dtype=np.int32), length)

    @property
    def count(self) -> int:
        return len(self.source) // self.tile

    def spread(self, array: Array, axis: int = 0) -> Array:
        """The rows of `array` in their tiles' order, with the padding."""
        return rearrange(array, self.source, axis)

    def collect(self, array: Array, axis: int = 0) -> Array:
        """The reverse of `spread`."""
        return rearrange(array, inverse(self.source, self.length), axis)


def _best_tile(sizes: np.ndarray) -> int:
    sizes, counts = np.unique(sizes, return_counts=True)
    candidates = np.union1d(sizes, 2 ** np.arange(3, 10))[::-1]
    cost = (-(-sizes // candidates[:, None]) @ counts) * (candidates + TILE_OVERHEAD)
    return int(candidates[cost.argmin()])


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class Tiling:
    """Tile `t` lies at `(rows[t], cols[t])` of the grid that `down` and `across` span."""

    down: Axis
    across: Axis
    rows: Index
    cols: Index

    @functools.cached_property
    def T(self) -> "Tiling":
        return type(self)(self.across, self.down, self.cols, self.rows)

    def tiles(self, blocks: Blocks) -> Array:
        """The stored blocks as one `(tiles, height, width)` array."""
        height, width = self.down.tile, self.across.tile

        def split(stack: Array) -> Array:
            _, tall, wide = stack.shape
            padded = pad(stack, [(0, 0), (0, -tall % height), (0, -wide % width)])
            count, tall, wide = padded.shape
            pieces = padded.reshape(count, tall // height, height, wide // width, width)
            return pieces.swapaxes(2, 3).reshape(-1, height, width)

        return jnp.concatenate([split(stack) for stack in blocks])

    def assemble(self, tiles: Array) -> Array:
        """The dense matrix of the whole grid."""
        grid, (height, width) = (self.down.count, self.across.count), tiles.shape[1:]
        shape = len(self.down.source), len(self.across.source)

        def gathered() -> Array:
            index = inverse(self.rows * grid[1] + self.cols, grid[0] * grid[1])
            pieces = rearrange(tiles, index).reshape(*grid, height, width)
            return pieces.swapaxes(1, 2).reshape(shape)

        def scattered() -> Array:
            zeros = jnp.zeros_like(tiles, shape=(grid[0], height, grid[1], width))
            at = zeros.at[self.rows, :, self.cols]
            # Traced places repeat in a faulty matrix.
            is_static = isinstance(self.rows, np.ndarray)
            pieces = at.set(tiles, unique_indices=True) if is_static else at.add(tiles)
            return pieces.reshape(shape)

        # A CPU does not vectorise the gather once the swap is fused into it.
        return by_platform({"cpu": scattered} if len(self.rows) > 1 else {}, gathered)

    def extract(self, dense: Array) -> Array:
        """The reverse of `assemble`."""
        pieces = dense.reshape(self.down.count, self.down.tile, self.across.count, self.across.tile)
        if len(self.rows) == self.down.count == self.across.count == 1:
            return dense[None]
        return pieces[self.rows, :, self.cols]


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["rows", "cols"], meta_fields=["down", "across"]
)
@dataclass(frozen=True, eq=False)
class TracedTiling(Tiling):
    """A tiling whose places are data. They must be distinct and on the grid."""


class Layout(NamedTuple):
    """A pattern's tiling, and one that leaves out the block rows and columns that are empty."""

    whole: Tiling
    compact: Tiling

    def dense(self, blocks: Blocks) -> Array:
        """The matrix, zeros and all."""
        tiling = self.compact
        return tiling.across.collect(tiling.down.collect(tiling.assemble(tiling.tiles(blocks))), 1)
