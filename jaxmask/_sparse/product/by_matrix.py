"""For a pattern that is small or nearly full: build the matrix, and multiply once."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import CustomVJPPrimal

from jaxmask._sparse.product.plan import Plan
from jaxmask._sparse.storage import Blocks
from jaxmask._sparse.tiling import tile

Residuals = tuple[Array, Array | None]


def multiply(x: Array, blocks: Blocks, plan: Plan) -> Array:
    tiling = tile(plan.pattern, compact=True)
    axes = tiling.T if plan.transposed else tiling
    return axes.across.collect(_product(axes.down.spread(x, 1), tiling.tiles(blocks), plan), 1)


def _value_and_matrix(x: Array, tiles: Array, plan: Plan) -> tuple[Array, Array]:
    matrix = tile(plan.pattern, compact=True).assemble(tiles)
    matrix = matrix.T if plan.transposed else matrix
    return jnp.matmul(x, matrix, precision=plan.precision), matrix


def _forward(x: CustomVJPPrimal, tiles: CustomVJPPrimal, plan: Plan) -> tuple[Array, Residuals]:
    y, matrix = _value_and_matrix(x.value, tiles.value, plan)
    return y, (x.value, matrix if x.perturbed else None)


def _backward(plan: Plan, residuals: Residuals, g: Array) -> tuple[Array | None, Array]:
    """Autodiff would hold the matrix and its gradient at once, and scatter where this gathers."""
    x, matrix = residuals
    dx = None
    if matrix is not None:
        dx = jnp.matmul(g, matrix.T, precision=plan.precision)
        g = _after(dx, g)
    left, right = (g, x) if plan.transposed else (x, g)
    # XLA's fast CPU product does not take a transposed left operand.
    gradient = jnp.matmul(lax.optimization_barrier(left.T), right, precision=plan.precision)
    return dx, tile(plan.pattern, compact=True).extract(gradient)


_product = jax.custom_vjp(lambda *args: _value_and_matrix(*args)[0], nondiff_argnums=(2,))
_product.defvjp(_forward, _backward, symbolic_zeros=True)


def _after(first: Array, value: Array) -> Array:
    """`value` plus a zero that needs `first`, so that what follows can reuse its inputs' memory.

    An optimization barrier does not order operations in JAX 0.10.
    """
    return value + jnp.minimum(jnp.isnan(first[:, :1]).astype(value.dtype), 0)
