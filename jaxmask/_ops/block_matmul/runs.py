"""The order in which a product visits the tiles of a traced pattern.

The lengths of its rows are data, but shapes are not. So rows are cut into runs of a few fixed
lengths. However `count` tiles lie in `rows` rows, at most `length - 1` of each row are left over by
runs of `length`, which leaves a number of full runs that is sure to exist. Exactly that many are
taken, and the rest go to shorter runs. No work is padded, and no loop has a traced trip count.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmask._ops.block_matmul.schedule import Lines
from jaxmask._ops.block_matmul.tiling import Tiling
from jaxmask._ops.tuning import ProductCosts

# Each length is compiled apart. Longer runs gain little more.
LENGTHS = 8, 4, 2, 1


def runs(tiling: Tiling, bytes_per_tile: int, machine: ProductCosts) -> list[Lines]:
    """The runs of each length, with a leading axis of steps. A row may come more than once."""
    by_row = jnp.argsort(tiling.rows)
    left = jnp.bincount(tiling.rows, length=tiling.down.count)
    first = jnp.cumsum(left) - left
    result = []
    for length, count, steps in _quotas(tiling, machine.step_bytes // bytes_per_tile):
        run = jnp.arange(steps * -(-count // steps)).reshape(steps, -1)
        ends = jnp.minimum(jnp.cumsum(left // length), count)
        taken = jnp.diff(ends, prepend=0)
        row = _owners(ends, run)
        start = first[row] + (run - (ends - taken)[row]) * length
        tiles = by_row[start[..., None] + np.arange(length)[None, None]]
        crossings = jnp.asarray(tiling.cols)[tiles]
        padded = (jnp.where(run[..., None] < count, index, -1) for index in (tiles, crossings))
        result.append(Lines(jnp.where(run < count, row, -1), *padded))
        first, left = first + taken * length, left - taken * length
    return result


def _quotas(tiling: Tiling, per_step: int) -> list[tuple[int, int, int]]:
    """Each length of run, how many runs have it, and in how many steps they are multiplied."""
    tiles, rows, quotas = len(tiling.rows), tiling.down.count, []
    for length in LENGTHS:
        count = max(0, -(-(tiles - rows * (length - 1)) // length))
        steps = max(1, -(-count // max(1, per_step // length)))
        if length > 1:
            count -= count % steps
        if count and (length == 1 or 4 * count >= rows):
            quotas.append((length, count, steps))
            tiles -= count * length
    return quotas


def _owners(ends: Array, run: Array) -> Array:
    """The row of each run. `searchsorted` would be a loop, with a launch for each step."""
    return jnp.cumsum(jnp.bincount(ends, length=run.size)).reshape(run.shape)
