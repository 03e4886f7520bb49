"""The product of a dense matrix and a block-sparse one, and its backward pass."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmask._core.sharding import vary_alike
from jaxmask._sparse.schedule import buckets
from jaxmask._sparse.tiling import Tiling, inverse, rearrange, take

STEP_BYTES = 2**21


def product(x: Array, tiles: Array, tiling: Tiling, precision: lax.PrecisionLike) -> Array:
    """`W.T @ x`, for `x` with one row per row of `W`."""
    x = tiling.down.spread(x).reshape(tiling.down.count, tiling.down.tile, -1)
    y = _product(*vary_alike(x, tiles), tiling, precision)
    return tiling.across.collect(y.reshape(-1, y.shape[-1]))


def _sweep(fn, lines, crossings, operand):
    plan = buckets(lines, crossings, STEP_BYTES // (operand[0].size * operand.dtype.itemsize))
    results = [lax.map(fn, bucket) for bucket in plan]
    return plan, results


def _merge(parts, indices, count):
    flat = jnp.concatenate([part.reshape(-1, *part.shape[-2:]) for part in parts])
    return rearrange(flat, inverse(np.concatenate([each.ravel() for each in indices]), count))


def _forward(x, tiles, tiling, precision):
    def step(b):
        w, xs = take(tiles, b.tiles), take(x, b.crossings)
        return jnp.einsum("gkio,gkib->gob", w, xs, precision=precision)

    plan, ys = _sweep(step, tiling.cols, tiling.rows, x)
    return _merge(ys, [b.lines for b in plan], tiling.across.count)


def _backward(tiling, precision, residuals, g):
    x, tiles = residuals

    def step(b):
        w, gs = take(tiles, b.tiles), take(g, b.crossings)
        dx = jnp.einsum("gkio,gkob->gib", w, gs, precision=precision)
        dw = jnp.einsum("gkob,gib->gkio", gs, take(x, b.lines), precision=precision)
        return dx, dw

    plan, results = _sweep(step, tiling.rows, tiling.cols, g)
    dx, dw = zip(*results, strict=True)
    return (
        _merge(dx, [b.lines for b in plan], len(x)),
        _merge(dw, [b.tiles for b in plan], len(tiles)),
    )


_product = jax.custom_vjp(_forward, nondiff_argnums=(2, 3))
_product.defvjp(lambda x, t, *rest: (_forward(x, t, *rest), (x, t)), _backward)
