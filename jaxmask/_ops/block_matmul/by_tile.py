"""For a small batch: one product per tile, then a sum. The weights are read where they lie."""

import jax
from jax import Array, lax

from jaxmask._core.derivatives import custom_vjp
from jaxmask._ops.block_matmul.plan import Plan
from jaxmask._ops.block_matmul.tiling import Blocks, Index


def multiply(x: Array, blocks: Blocks, plan: Plan) -> Array:
    down, across = plan.tiling.down, plan.tiling.across
    inputs = down.spread(x, 1).reshape(x.shape[0], down.count, down.tile).swapaxes(0, 1)
    outputs = _product(plan, inputs, plan.tiles(blocks))
    return across.collect(lax.collapse(outputs.swapaxes(0, 1), 1), 1)


def _forward(plan: Plan, x: Array, tiles: Array) -> Array:
    tiling = plan.tiling
    return _summed(x[tiling.rows], tiles, 1, tiling.cols, tiling.across.count, plan)


def _backward(operands: tuple[Plan, Array, Array], g: Array) -> tuple[None, Array, Array]:
    """Autodiff would write the weights' gradient transposed, and then copy it."""
    plan, x, tiles = operands
    tiling = plan.tiling
    outputs = g[tiling.cols]
    dx = _summed(outputs, tiles, 2, tiling.rows, tiling.down.count, plan)
    return None, dx, plan.contract(x.mT[tiling.rows], 2, outputs, 1)


_product = custom_vjp(lambda *operands: (_forward(*operands), operands), _backward)


def _summed(x: Array, tiles: Array, axis: int, lines: Index, count: int, plan: Plan) -> Array:
    """Each line's sum of `x[t]` times tile `t`."""
    terms = plan.contract(x, 2, tiles, axis, plan.accumulator(x))
    return jax.ops.segment_sum(terms, lines, count).astype(x.dtype)
