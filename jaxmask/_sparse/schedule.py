"""By which route, and in what order, a product visits its tiles. Nothing here changes a result."""

from typing import NamedTuple

import numpy as np

from jaxmask._sparse.pattern import BlockPattern
from jaxmask._sparse.storage import starts
from jaxmask._sparse.tiling import Tiling, tile

# Each bucket is compiled apart, so it must save this share of the work to be worth having.
BUCKET_PRICE = 0.03
# Past this many entries, a dense matrix is not built for the sake of speed if it is mostly zeros.
LARGE_MATRIX = 2**26


class Machine(NamedTuple):
    """What the schedule knows of a platform. A cost is in multiply-adds of a dense product.

    Attributes:
        step_bytes: How much of the dense operand one step of a loop gathers.
        min_steps: The fewest steps in a loop.
        gather: The cost of gathering an entry of the dense operand.
        weight: The cost of moving a weight.
        launch: The fixed cost of the sparse route.
    """

    step_bytes: int
    min_steps: int
    gather: float
    weight: float
    launch: float


# Steps stay in cache. XLA inlines a loop of one step, and then fuses the operand's transpose into
# every gather, which doubles the time. The costs are fitted to `benchmarks.break_even`.
CPU = Machine(step_bytes=2**22, min_steps=2, gather=24, weight=48, launch=2e6)
# A few large batched products. The costs are estimates, from the ratio of arithmetic to bandwidth.
ACCELERATOR = Machine(step_bytes=2**28, min_steps=1, gather=384, weight=384, launch=2e9)


def prefers_dense(pattern: BlockPattern, batch: int, machine: Machine) -> bool:
    """Whether building the matrix and multiplying once beats visiting the tiles."""
    sparse, dense = tile(pattern), tile(pattern, compact=True)
    height, width = sparse.down.tile, sparse.across.tile
    stored = len(sparse.rows) * height * width
    entries = len(dense.down.source) * len(dense.across.source)
    if entries > max(LARGE_MATRIX, 4 * stored):
        return False
    moved = len(sparse.rows) * (height + width) / 2 + sparse.down.length + sparse.across.length
    sparse_cost = stored * (batch + machine.weight) + moved * batch * machine.gather
    return entries * (batch + machine.weight) <= sparse_cost + machine.launch


class Lines(NamedTuple):
    """Rows of tiles (or columns), all padded to one length. Padding has the index -1.

    Attributes:
        lines: `(..., group)`, the lines that are multiplied at once.
        tiles: `(..., group, length)`, the tiles of each line.
        crossings: The same shape: for each tile, the line that crosses there.
    """

    lines: np.ndarray
    tiles: np.ndarray
    crossings: np.ndarray


def buckets(tiling: Tiling, bytes_per_tile: int, machine: Machine) -> list[Lines]:
    """The rows of tiles, sorted into a few buckets by length, each with a leading axis of steps.

    Padding every row to the longest would waste most of the gain on an uneven pattern, and a loop
    for every length would make the compile time grow with the pattern.
    """
    lengths = np.bincount(tiling.rows)
    by_row, first = np.argsort(tiling.rows, kind="stable"), starts(lengths)
    queue = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
    result, done = [], 0
    for end in _bucket_ends(lengths[queue]):
        if end <= done:
            continue
        longest = lengths[queue[done]]
        most = max(1, machine.step_bytes // (longest * bytes_per_tile))
        steps = max(machine.min_steps, -(-(end - done) // most))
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


def _bucket_ends(lengths: np.ndarray) -> list[int]:
    """The cheapest cuts of a descending sequence, where a bucket is padded to its first entry."""
    edges = np.flatnonzero(np.diff(lengths, prepend=0, append=0))
    cost, cuts = np.zeros(len(edges)), [[]]
    price = BUCKET_PRICE * lengths.sum()
    for last in range(1, len(edges)):
        options = cost[:last] + lengths[edges[:last]] * (edges[last] - edges[:last]) + price
        cost[last] = options.min()
        cuts.append([*cuts[options.argmin()], int(edges[last])])
    return cuts[-1]
