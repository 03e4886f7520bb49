"""In what order the product visits its tiles. Nothing here changes the result."""

from typing import NamedTuple

import numpy as np

from jaxmask._sparse.storage import starts
from jaxmask._sparse.tiling import take  # noqa: F401

# A bucket is compiled apart, so it must save this share of the work to be worth having.
BUCKET_PRICE = 0.01


class Bucket(NamedTuple):
    """Lines (rows or columns of tiles) of about one length, padded to it with -1.

    Attributes:
        lines: `(steps, group)`, the lines that each step of a loop takes together.
        tiles: `(steps, group, length)`, the tiles of each line.
        crossings: The same shape: for each tile, the line that crosses there.
    """

    lines: np.ndarray
    tiles: np.ndarray
    crossings: np.ndarray


def buckets(lines: np.ndarray, crossings: np.ndarray, tiles_per_step: int) -> list[Bucket]:
    lengths = np.bincount(lines)
    by_line, first = np.argsort(lines, kind="stable"), starts(lengths)
    queue = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
    result, done = [], 0
    for end in _bucket_ends(lengths[queue]):
        if end <= done:
            continue
        longest = lengths[queue[done]]
        steps = -(-(end - done) // max(1, tiles_per_step // longest))
        group = -(-(end - done) // steps)
        # Spare places in the last step go to the next bucket's lines.
        members = queue[done : done + steps * group]
        done += len(members)
        members = np.pad(members, (0, steps * group - len(members)), constant_values=-1)
        members = members.reshape(steps, group)
        rank = np.arange(longest)
        real = (rank < lengths[members, None]) & (members[..., None] >= 0)
        tiles = by_line.take(first[members, None] + rank, mode="clip")
        result.append(
            Bucket(members, np.where(real, tiles, -1), np.where(real, crossings[tiles], -1))
        )
    return result


def _bucket_ends(lengths: np.ndarray) -> list[int]:
    edges = np.flatnonzero(np.diff(lengths, prepend=0, append=0))
    cost, previous = np.zeros(len(edges)), np.zeros(len(edges), int)
    price = BUCKET_PRICE * lengths.sum()
    for last in range(1, len(edges)):
        options = cost[:last] + lengths[edges[:last]] * (edges[last] - edges[:last]) + price
        previous[last], cost[last] = options.argmin(), options.min()
    ends, last = [], len(edges) - 1
    while last:
        ends.append(int(edges[last]))
        last = previous[last]
    return ends[::-1]
