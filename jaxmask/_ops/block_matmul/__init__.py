"""The product of a dense array and a block-sparse matrix, by the fastest of three routes.

Each route has a backward pass of its own, and stands in one file with it.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import jax
from jax import Array, lax

from jaxmask._core.dispatch import Implementation, Operation, is_symbolic
from jaxmask._core.primitives import rowwise_product
from jaxmask._core.sharding import vary_alike
from jaxmask._ops.block_matmul import (
    by_kernel,
    by_line,
    by_matrix,
    by_tile,
    reference,
    schedule,
    shares,
)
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
    # Neither has run on its hardware, so neither is a default.
    **{
        each.name: Implementation(functools.partial(by_kernel.multiply, each), needs=each.hardware)
        for each in by_kernel.KERNELS
    },
)


def product(
    x: Array,
    blocks: Blocks,
    layout: Layout,
    *,
    transposed: bool,
    precision: lax.PrecisionLike,
    implementation: str | None,
    may_be_split: bool,
) -> Array:
    """`x @ W`, or `x @ W.T` if `transposed`, under any leading axes of `x`.

    `may_be_split` says that the blocks may be spread over devices.
    """
    outputs = layout.whole.down if transposed else layout.whole.across
    weights, structure = jax.tree.flatten((blocks, layout))
    multiply = _Product(structure, transposed, precision, implementation, may_be_split)
    return rowwise_product(multiply, outputs.length, *vary_alike(x, *weights))


@dataclass(frozen=True)
class _Product:
    """A function that compares by content, as a primitive's parameter must."""

    structure: Any
    transposed: bool
    precision: lax.PrecisionLike
    implementation: str | None
    may_be_split: bool

    def __call__(self, x: Array, *weights: Array) -> Array:
        rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
        operands = rows, *self.structure.unflatten(weights)
        y = (
            shares.multiply(self._on_one_device, *operands)
            if self.may_be_split and not is_symbolic(rows.shape[0])
            else self._on_one_device(*operands)
        )
        return y.reshape(*x.shape[:-1], y.shape[-1])

    def _on_one_device(self, x: Array, blocks: Blocks, layout: Layout) -> Array:
        name = self.implementation
        run = MULTIPLY if name is None else MULTIPLY.implementations[name].run
        return run(x, blocks, layout=layout, transposed=self.transposed, precision=self.precision)
