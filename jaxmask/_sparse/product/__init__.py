"""The product of a dense array and a block-sparse matrix, by the fastest of three routes."""

import functools
import math
from dataclasses import dataclass

from jax import Array, lax

from jaxmask._sparse.pattern import BlockPattern
from jaxmask._sparse.product import by_line, by_matrix, by_tile, schedule
from jaxmask._sparse.product.batching import rowwise
from jaxmask._sparse.product.plan import Plan
from jaxmask._sparse.storage import Blocks

ROUTES = {"line": by_line.multiply, "matrix": by_matrix.multiply, "tile": by_tile.multiply}


def product(
    x: Array, blocks: Blocks, pattern: BlockPattern, transposed: bool, precision: lax.PrecisionLike
) -> Array:
    """`x @ W`, or `x @ W.T` if `transposed`."""
    width = pattern.shape[0 if transposed else 1]
    return rowwise(_Product(pattern, transposed, precision), width, x, *blocks)


@dataclass(frozen=True)
class _Product:
    """A function that compares by content, as a primitive's parameter must."""

    pattern: BlockPattern
    transposed: bool
    precision: lax.PrecisionLike

    def __call__(self, x: Array, *blocks: Array) -> Array:
        rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
        cpu, default = (
            functools.partial(
                ROUTES[schedule.fastest_route(self.pattern, len(rows), machine)],
                plan=Plan(self.pattern, self.transposed, self.precision, machine),
            )
            for machine in (schedule.CPU, schedule.ACCELERATOR)
        )
        # No route slices the batch, so the CPU's schedule suits a sharded batch too.
        y = lax.platform_dependent(rows, blocks, cpu=cpu, default=default)
        return y.reshape(*x.shape[:-1], y.shape[-1])
