"""By which route, and in what order, a product visits its tiles. Nothing here changes a result."""

from typing import NamedTuple

import numpy as np

from jaxmask._core.dispatch import is_symbolic
from jaxmask._ops.block_matmul.tiling import Index, Layout, Tiling, TracedTiling, starts
from jaxmask._ops.tuning import ProductCosts, RouteCost

# Entries of a temporary array that is small enough to stay in cache.
SMALL_ARRAY = 2**21
# Entries of a dense matrix that is too large to build for speed's sake, if it is mostly zeros.
LARGE_ARRAY = 2**26
# Finding a tile takes as long as moving this many inputs.
INDEX_COST = 3
# A batch whose size is symbolic is planned for as if it were this large.
USUAL_BATCH = 256


def planned_batch(batch: int) -> int:
    return USUAL_BATCH if is_symbolic(batch) else batch


def fastest_route(layout: Layout, batch: int, machine: ProductCosts) -> str:
    """`"matrix"`, `"tile"` or `"line"`: the cheapest of those that stay within their memory."""
    sparse, dense = layout
    batch = planned_batch(batch)
    count, height, width = len(sparse.rows), sparse.down.tile, sparse.across.tile
    stored, entries = count * height * width, len(dense.down.source) * len(dense.across.source)
    gathered = count * (height + width) * batch

    def cost(route: RouteCost, weights: int) -> float:
        moved = (
            gathered / 2 + (sparse.down.length + sparse.across.length) * batch + INDEX_COST * count
        )
        return weights * (batch + route.per_weight) + moved * route.per_input + route.per_call

    costs = {}
    if entries <= max(LARGE_ARRAY, 4 * stored):
        costs["matrix"] = cost(machine.matrix, entries)
    if gathered <= max(SMALL_ARRAY, stored):
        costs["tile"] = cost(machine.tile, stored)
    if batch and stored:
        costs["line"] = cost(
            machine.runs if isinstance(sparse, TracedTiling) else machine.line, stored
        )
    return min(costs, key=costs.__getitem__)


class Lines(NamedTuple):
    """Rows of tiles (or columns), all padded to one length. Padding has the index -1.

    Attributes:
        lines: `(..., group)`, the lines that are multiplied at once.
        tiles: `(..., group, length)`, the tiles of each line.
        crossings: The same shape: for each tile, the line that crosses there.
    """

    lines: Index
    tiles: Index
    crossings: Index


def buckets(tiling: Tiling, bytes_per_tile: int, machine: ProductCosts) -> list[Lines]:
    """The rows of tiles, sorted into a few buckets by length, each with a leading axis of steps.

    Padding every row to the longest would waste most of the gain on an uneven pattern, and a loop
    for every length would make the compile time grow with the pattern.
    """
    lengths = np.bincount(tiling.rows)
    by_row, first = np.argsort(tiling.rows, kind="stable"), starts(lengths)
    queue = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
    result, done = [], 0
    for end in _bucket_ends(lengths[queue], machine.bucket_price):
        if end <= done:
            continue
        longest = int(lengths[queue[done]])
        most = max(1, machine.step_bytes // (longest * bytes_per_tile))
        steps = -(-(end - done) // most)
        group = -(-(end - done) // steps)
        # Spare places in the last step go to the next bucket's rows.
        members = queue[done : done + steps * group]
        done += len(members)
        rows = np.pad(members, (0, steps * group - len(members)), constant_values=-1)
        rows = rows.reshape(steps, group, 1)
        rank = np.arange(longest)
        real = (rows >= 0) & (rank < lengths[rows])
        tiles = by_row.take(first[rows] + rank, mode="clip")
        padded = (np.where(real, index, -1) for index in (tiles, tiling.cols[tiles]))
        result.append(Lines(rows[..., 0], *padded))
    return result


def _bucket_ends(lengths: np.ndarray, share: float) -> list[int]:
    """The cheapest cuts of a descending sequence, where a bucket is padded to its first entry."""
    edges = np.flatnonzero(np.diff(lengths, prepend=0, append=0))
    cost, cuts = np.zeros(len(edges)), [[]]
    price = share * lengths.sum()
    for last in range(1, len(edges)):
        options = cost[:last] + lengths[edges[:last]] * (edges[last] - edges[:last]) + price
        cost[last] = options.min()
        cuts.append([*cuts[options.argmin()], int(edges[last])])
    return cuts[-1]
