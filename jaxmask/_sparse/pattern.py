"""Which blocks of a matrix are stored."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxmask._core.checks import ArrayLike, as_int
from jaxmask._sparse.host import as_shape, as_sizes, blocks_at, concrete, concrete_mask
from jaxmask._sparse.picture import svg

Shape = tuple[int, int]
FORMAT_VERSION = 1


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False, repr=False)
class BlockPattern:
    """A grid of blocks over a matrix, and which of them are stored.

    A pattern is immutable, static under `jit`, and compares and hashes by content. Build one with
    a class method, outside `jit`.

    Attributes:
        row_sizes: The height of each block row.
        col_sizes: The width of each block column.
        block_rows: The block row of each stored block, in row-major order.
        block_cols: The block column of each.

    Examples:
        >>> pattern = jm.BlockPattern.banded((5, 5), (2, 2), lower=1)
        >>> pattern
        BlockPattern(5×5, 5 of 3×3 blocks)
        >>> print(pattern.row_sizes, pattern.block_mask.astype(int).tolist())
        (2, 2, 1) [[1, 0, 0], [1, 1, 0], [0, 1, 1]]
    """

    row_sizes: tuple[int, ...]
    col_sizes: tuple[int, ...]
    block_rows: np.ndarray
    block_cols: np.ndarray

    def __post_init__(self) -> None:
        grid = len(self.row_sizes), len(self.col_sizes)
        places = np.unique(np.ravel_multi_index((self.block_rows, self.block_cols), grid))
        for name, index in zip(("block_rows", "block_cols"), divmod(places, grid[1]), strict=True):
            index.flags.writeable = False
            object.__setattr__(self, name, index)

    @classmethod
    def from_block_mask(
        cls, block_mask: ArrayLike, block_shape: Shape | int, *, shape: Shape | None = None
    ) -> BlockPattern:
        """Equal blocks, stored where `block_mask` is true.

        Args:
            block_mask: One bool per block.
            block_shape: A block's rows and columns, or one integer for both.
            shape: The matrix's shape, if it cuts the last block row or column short.
        """
        mask = _as_block_mask(block_mask)
        height, width = as_shape("block_shape", block_shape)
        if shape is None:
            shape = mask.shape[0] * height, mask.shape[1] * width
        return cls.from_sizes(mask, *regular_grid(shape, block_shape))

    @classmethod
    def from_sizes(
        cls, block_mask: ArrayLike, row_sizes: Sequence[int], col_sizes: Sequence[int]
    ) -> BlockPattern:
        """Block rows of the given heights and block columns of the given widths."""
        mask = _as_block_mask(block_mask)
        heights, widths = as_sizes("row_sizes", row_sizes), as_sizes("col_sizes", col_sizes)
        if mask.shape != (len(heights), len(widths)):
            raise ValueError(
                f"`block_mask` has shape {mask.shape}, but the {sum(heights)}×{sum(widths)} matrix "
                f"has {len(heights)}×{len(widths)} blocks. Give one bool per block."
            )
        return cls(heights, widths, *np.nonzero(mask))

    @classmethod
    def subdiagonal(cls, rows: int, cols: int) -> BlockPattern:
        """A square of side `rows + cols`, zero but for a `rows × cols` block at its lower left."""
        sizes = as_int("cols", cols, minimum=1), as_int("rows", rows, minimum=1)
        return cls.from_sizes([[False, False], [True, False]], sizes, sizes)

    @classmethod
    def banded(
        cls, shape: Shape, block_shape: Shape | int, *, lower: int = 0, upper: int = 0
    ) -> BlockPattern:
        """The diagonal of blocks, with `lower` more diagonals below it and `upper` above."""
        heights, widths = regular_grid(shape, block_shape)
        below = min(as_int("lower", lower, minimum=0), len(heights))
        above = min(as_int("upper", upper, minimum=0), len(widths))
        rows, offsets = np.indices((len(heights), below + 1 + above))
        cols = rows + offsets - below
        inside = (cols >= 0) & (cols < len(widths))
        return cls(heights, widths, rows[inside], cols[inside])

    @classmethod
    def random(
        cls,
        key: jax.Array,
        shape: Shape,
        block_shape: Shape | int,
        density: float,
        *,
        multiple_of: int = 1,
    ) -> BlockPattern:
        """`round(density * blocks)` random blocks, at least one in every block row and column.

        `multiple_of` rounds their number to a multiple of it, so that devices divide it.
        """
        heights, widths = regular_grid(shape, block_shape)
        rows, cols = len(heights), len(widths)
        count, needed = blocks_at(density, rows * cols), max(rows, cols)
        if (step := as_int("multiple_of", multiple_of, minimum=1)) > 1:
            equal_blocks("the matrix", heights, widths)
            count = step * min((count + step // 2) // step, rows * cols // step)
        if count < needed:
            raise ValueError(
                f"`density={density}` keeps {count} of {rows}×{cols} blocks, which cannot reach "
                f"every block row and column. Use at least {needed}/{rows * cols}, "
                "or smaller blocks."
            )
        with jax.ensure_compile_time_eval():
            seed = concrete("key", jax.random.key_data(key))
        # The one NumPy generator whose stream is frozen: a key must name one pattern for good.
        shuffled = np.random.RandomState(seed).permutation
        cover = np.resize(shuffled(rows), needed) * cols + np.resize(shuffled(cols), needed)
        others = shuffled(rows * cols)[:count]
        others = others[~np.isin(others, cover)][: count - needed]
        return cls(heights, widths, *divmod(np.concatenate([cover, others]), cols))

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON data, to save beside the weights."""
        return {
            "version": FORMAT_VERSION,
            "row_sizes": list(self.row_sizes),
            "col_sizes": list(self.col_sizes),
            "block_rows": self.block_rows.tolist(),
            "block_cols": self.block_cols.tolist(),
        }

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> BlockPattern:
        """The pattern that `to_dict` described."""
        fields = "version", "row_sizes", "col_sizes", "block_rows", "block_cols"
        if not isinstance(data, Mapping) or data.get("version") != FORMAT_VERSION:
            raise ValueError(
                f"`data` must come from `BlockPattern.to_dict` and have version {FORMAT_VERSION}, "
                f"got {data!r:.60}. A higher version needs a newer jaxmask."
            )
        if missing := [field for field in fields if field not in data]:
            raise ValueError(f"`data` lacks {missing}. Pass all that `to_dict` returned.")
        heights, widths = (as_sizes(field, data[field]) for field in fields[1:3])
        rows, cols = (
            np.array([as_int(field, each, minimum=0) for each in data[field]], np.int64)
            for field in fields[3:]
        )
        if (
            len(rows) != len(cols)
            or np.any((rows >= len(heights)) | (cols >= len(widths)))
            or np.any(np.diff(rows * len(widths) + cols) <= 0)
        ):
            raise ValueError(
                "`data` is damaged: `block_rows` and `block_cols` must list distinct blocks of the "
                f"{len(heights)}×{len(widths)} grid, in row-major order."
            )
        return cls(heights, widths, rows, cols)

    @cached_property
    def shape(self) -> Shape:
        """The matrix's rows and columns."""
        return sum(self.row_sizes), sum(self.col_sizes)

    @property
    def density(self) -> float:
        """The share of the blocks that are stored."""
        return len(self.block_rows) / (len(self.row_sizes) * len(self.col_sizes))

    @property
    def block_mask(self) -> np.ndarray:
        """One bool per block."""
        mask = np.zeros((len(self.row_sizes), len(self.col_sizes)), bool)
        mask[self.block_rows, self.block_cols] = True
        return mask

    def to_mask(self) -> np.ndarray:
        """One bool per element."""
        return self.block_mask.repeat(self.row_sizes, 0).repeat(self.col_sizes, 1)

    def find(self, rows: np.ndarray, cols: np.ndarray) -> np.ndarray:
        """The place of each given block among the stored ones, or -1 if it is not stored."""
        width = len(self.col_sizes)
        stored, wanted = self.block_rows * width + self.block_cols, rows * width + cols
        return np.where(np.isin(wanted, stored), np.searchsorted(stored, wanted), -1)

    @cached_property
    def T(self) -> BlockPattern:
        """The pattern of the transposed matrix."""
        return BlockPattern(self.col_sizes, self.row_sizes, self.block_cols, self.block_rows)

    @cached_property
    def fingerprint(self) -> str:
        """Sixteen hexadecimal digits that name this pattern in checkpoints."""
        parts = self.row_sizes, self.col_sizes, self.block_rows, self.block_cols
        numbers = np.concatenate([[len(part) for part in parts[:3]], *parts])
        return hashlib.sha256(numbers.astype("<i8").tobytes()).hexdigest()[:16]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BlockPattern) and self.fingerprint == other.fingerprint

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def __reduce__(self) -> tuple[Any, ...]:
        return BlockPattern.from_dict, (self.to_dict(),)

    def __repr__(self) -> str:
        return (
            f"BlockPattern({self.shape[0]}×{self.shape[1]}, {len(self.block_rows)} of "
            f"{len(self.row_sizes)}×{len(self.col_sizes)} blocks)"
        )

    def _repr_svg_(self) -> str:
        return svg(self.row_sizes, self.col_sizes, self.block_rows, self.block_cols)


def regular_grid(shape: Any, block_shape: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The heights and widths of equal blocks, the last of them cut to fit."""
    heights, widths = (
        tuple(min(step, size - start) for start in range(0, size, step))
        for size, step in zip(
            as_shape("shape", shape), as_shape("block_shape", block_shape), strict=True
        )
    )
    return heights, widths


def equal_blocks(
    name: str, heights: Sequence[int], widths: Sequence[int], wanted: Shape | None = None
) -> None:
    """Dynamic patterns, and counts that devices must divide, need one shape for every block."""
    height, width = wanted or (heights[0], widths[0])
    if set(heights) != {height} or set(widths) != {width}:
        raise ValueError(
            f"All blocks must be equal here, but blocks of {height}×{width} do not fill {name}, "
            f"which is {sum(heights)}×{sum(widths)}. Choose a block shape that divides the matrix."
        )


def _as_block_mask(block_mask: ArrayLike) -> np.ndarray:
    mask = concrete_mask("block_mask", block_mask)
    if mask.ndim != 2 or not mask.size:
        raise ValueError(
            f"`block_mask` must be a matrix with one bool per block, got shape {mask.shape}."
        )
    return mask
