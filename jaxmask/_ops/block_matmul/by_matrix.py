"""For a pattern that is small or nearly full: build the matrix, and multiply once."""

import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import CustomVJPPrimal, custom_vjp_primal_tree_values

from jaxmask._core.derivatives import custom_vjp
from jaxmask._ops.block_matmul.plan import Plan
from jaxmask._ops.block_matmul.tiling import Blocks

Residuals = tuple[Plan, Array, Array | None]


def multiply(x: Array, blocks: Blocks, plan: Plan) -> Array:
    tiling = plan.layout.compact
    axes = tiling.T if plan.transposed else tiling
    return axes.across.collect(_product(plan, axes.down.spread(x, 1), tiling.tiles(blocks)), 1)


def _value_and_matrix(plan: Plan, x: Array, tiles: Array) -> tuple[Array, Array]:
    matrix = plan.layout.compact.assemble(tiles)
    matrix = matrix.T if plan.transposed else matrix
    return jnp.matmul(x, matrix, precision=plan.precision), matrix


def _forward(plan: Plan, x: CustomVJPPrimal, tiles: CustomVJPPrimal) -> tuple[Array, Residuals]:
    plan = custom_vjp_primal_tree_values(plan)
    y, matrix = _value_and_matrix(plan, x.value, tiles.value)
    return y, (plan, x.value, matrix if x.perturbed else None)


def _backward(residuals: Residuals, g: Array) -> tuple[None, Array | None, Array]:
    """Autodiff would hold the matrix and its gradient at once, and scatter where this gathers."""
    plan, x, matrix = residuals
    dx = None
    if matrix is not None:
        dx = jnp.matmul(g, matrix.T, precision=plan.precision)
        g = _after(dx, g)
    left, right = (g, x) if plan.transposed else (x, g)
    # XLA's fast CPU product does not take a transposed left operand.
    gradient = jnp.matmul(lax.optimization_barrier(left.T), right, precision=plan.precision)
    return None, dx, plan.layout.compact.extract(gradient)


_product = custom_vjp(
    _forward,
    _backward,
    primal=lambda *args: _value_and_matrix(*args)[0],
    symbolic_zeros=True,
)


def _after(first: Array, value: Array) -> Array:
    """`value` plus a zero that needs `first`, so that what follows can reuse its inputs' memory.

    An optimization barrier does not order operations in JAX 0.10.
    """
    return value + jnp.minimum(jnp.isnan(first[:, :1]).astype(value.dtype), 0)
