"""The product of a dense array and a block-sparse matrix, by the fastest of three routes.

Each route has a backward pass of its own, and stands in one file with it.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

from jax import Array, lax

from jaxmask._core.dispatch import Implementation, Operation
from jaxmask._core.primitives import rowwise_product
from jaxmask._core.sharding import vary_alike
from jaxmask._ops.block_matmul import by_line, by_matrix, by_tile, reference, schedule
from jaxmask._ops.block_matmul.plan import Plan
from jaxmask._ops.block_matmul.tiling import Blocks, Layout
from jaxmask._ops.tuning import CPU, Accelerator, ProductCosts

ROUTES = {"line": by_line.multiply, "matrix": by_matrix.multiply, "tile": by_tile.multiply}


def _by_fastest_route(costs: ProductCosts, x: Array, blocks: Blocks, **options: Any) -> Array:
    plan = Plan(costs=costs, **options)
    return ROUTES[schedule.fastest_route(plan.layout, x.shape[0], costs)](x, blocks, plan)


MULTIPLY = Operation(
    "block_matmul",
    reference.multiply,
    xla=Implementation(functools.partial(_by_fastest_route, Accelerator.PRODUCT)),
    # No route slices the batch.
    cpu=Implementation(functools.partial(_by_fastest_route, CPU.PRODUCT), "cpu", any_layout=True),
)


def product(
    x: Array, blocks: Blocks, layout: Layout, transposed: bool, precision: lax.PrecisionLike
) -> Array:
    """`x @ W`, or `x @ W.T` if `transposed`, under any leading axes of `x`."""
    outputs = layout.whole.down if transposed else layout.whole.across
    multiply = _Product(layout, transposed, precision)
    return rowwise_product(multiply, outputs.length, *vary_alike(x, *blocks))


@dataclass(frozen=True)
class _Product:
    """A function that compares by content, as a primitive's parameter must."""

    layout: Layout
    transposed: bool
    precision: lax.PrecisionLike

    def __call__(self, x: Array, *blocks: Array) -> Array:
        rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
        y = MULTIPLY(rows, blocks, **vars(self))
        return y.reshape(*x.shape[:-1], y.shape[-1])
