"""For a large batch: gather a line of tiles and what they multiply, and make one long product.

The dense operand is held as `(lines, tile, batch)`, so what one tile multiplies is contiguous.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmask._core.derivatives import custom_vjp
from jaxmask._ops.block_matmul.plan import Plan
from jaxmask._ops.block_matmul.runs import runs
from jaxmask._ops.block_matmul.schedule import Lines, buckets, planned_batch
from jaxmask._ops.block_matmul.tiling import Blocks, Tiling, TracedTiling, take
from jaxmask._ops.tuning import ProductCosts

Carry = TypeVar("Carry")


def multiply(x: Array, blocks: Blocks, plan: Plan) -> Array:
    down, across = plan.tiling.down, plan.tiling.across
    inputs = down.spread(x.T).reshape(down.count, down.tile, x.shape[0])
    return across.collect(lax.collapse(_product(plan, inputs, plan.tiles(blocks)), 0, 2)).T


def _forward(plan: Plan, x: Array, tiles: Array) -> Array:
    """`y[c] = sum_r tile[r, c].T @ x[r]`, as one long product per column of tiles."""

    def step(y: Array, columns: Lines) -> Array:
        weights, inputs = take(tiles, columns.tiles), _joined(take(x, columns.crossings))
        return _collect(plan, y, columns.lines, weights, inputs)

    across = plan.tiling.across
    y = jnp.zeros_like(x, _sum_dtype(plan, x), (across.count, across.tile, x.shape[-1]))
    return _sweep(step, y, plan.tiling.T, x, plan.costs).astype(x.dtype)


def _backward(operands: tuple[Plan, Array, Array], g: Array) -> tuple[None, Array, Array]:
    """`dx[r] = sum_c tile[r, c] @ g[c]` and `dtile[r, c] = x[r] @ g[c].T`, from one gather of `g`.

    Autodiff would keep every gathered input, and scatter-add its gradient back.
    """
    plan, x, tiles = operands

    def step(gradients: tuple[Array, Array], rows: Lines) -> tuple[Array, Array]:
        weights, outputs = take(tiles, rows.tiles), _joined(take(g, rows.crossings))
        dx = _collect(plan, gradients[0], rows.lines, weights.mT, outputs)
        dtiles = plan.contract(outputs, 2, take(x, rows.lines), 2).reshape(weights.mT.shape).mT
        return dx, _put(gradients[1], rows.tiles, dtiles)

    zeros = jnp.zeros_like(x, _sum_dtype(plan, x)), jnp.zeros_like(tiles)
    dx, dtiles = _sweep(step, zeros, plan.tiling, g, plan.costs)
    return None, dx.astype(x.dtype), dtiles


_product = custom_vjp(lambda *operands: (_forward(*operands), operands), _backward)


def _sweep(
    step: Callable[[Carry, Lines], Carry],
    carry: Carry,
    tiling: Tiling,
    gathered: Array,
    costs: ProductCosts,
) -> Carry:
    """Run `step` over every row of `tiling`, a group of rows at a time."""
    _, width, batch = gathered.shape
    bytes_per_tile = width * (tiling.down.tile + planned_batch(batch)) * gathered.dtype.itemsize
    schedule = runs if isinstance(tiling, TracedTiling) else buckets
    for bucket in schedule(tiling, bytes_per_tile, costs):
        carry, _ = lax.scan(lambda carry, lines: (step(carry, lines), None), carry, bucket)
    return carry


def _joined(gathered: Array) -> Array:
    """Each line's pieces, one below the other."""
    return lax.collapse(gathered, 1, 3)


def _sum_dtype(plan: Plan, x: Array) -> np.dtype:
    return plan.accumulator(x) if isinstance(plan.tiling, TracedTiling) else x.dtype


def _collect(plan: Plan, sums: Array, lines: Any, weights: Array, inputs: Array) -> Array:
    """`sums`, with each line's product. A traced pattern's lines come in runs, which add up."""
    products = plan.contract(_joined(weights), 1, inputs, 1, sums.dtype)
    if isinstance(plan.tiling, TracedTiling):
        return sums.at[lines].add(products, mode="drop", wrap_negative_indices=False)
    return _put(sums, lines, products)


def _put(array: Array, index: Any, values: Array) -> Array:
    # Each piece of padding gets an index of its own, to keep the promise that none repeats.
    spare = -1 - lax.iota(index.dtype, index.size).reshape(index.shape)
    at = array.at[jnp.where(index < 0, spare, index)]
    return at.set(values, mode="drop", wrap_negative_indices=False, unique_indices=True)
