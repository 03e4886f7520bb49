"""The Gram matrix of many rows, without a second copy of them."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxmask._core.precision import matmul
from jaxmask._core.sharding import by_platform, vary_alike

Rows = Callable[[Array], Array]

# A slab of this many entries stays in a CPU's cache from its scaling to its matmul.
_SLAB = 2**18


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def gram(rows: Rows, x: Float[Array, "n d"], scales: Float[Array, "n 1"]) -> Float[Array, "d d"]:
    """`a.T @ a` for `a = rows(x) * scales`, where `rows` treats each row by itself.

    Autodiff would store `a` and take two matmuls; the backward pass recomputes it and takes one.
    """
    return _forward(rows, x, scales)[0]


def _forward(rows: Rows, x: Array, scales: Array) -> tuple[Array, Any]:
    def at_once(x: Array, scales: Array) -> Array:
        a = rows(x) * scales
        return matmul(a.T, a)

    def add_slab(total: Array, start: Array, fresh: Array, x: Array, scales: Array) -> Array:
        return total + at_once(x, jnp.where(fresh[:, None], scales, 0))

    zero = jnp.zeros(x.shape[1:] * 2, x.dtype)
    return _over_slabs(at_once, add_slab, zero, x, scales), (x, scales)


def _backward(rows: Rows, saved: Any, cotangent: Array) -> tuple[Array, Array]:
    symmetric = cotangent + cotangent.T

    def at_once(x: Array, scales: Array) -> tuple[Array, Array]:
        a, pullback = jax.vjp(lambda x, scales: rows(x) * scales, x, scales)
        return pullback(matmul(a, symmetric))

    def write_slab(whole: Any, start: Array, fresh: Array, x: Array, scales: Array) -> Any:
        write = functools.partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
        return jax.tree.map(write, whole, at_once(x, scales))

    return _over_slabs(at_once, write_slab, jax.tree.map(jnp.zeros_like, saved), *saved)


gram.defvjp(_forward, _backward)


def _over_slabs(at_once: Callable, step: Callable, start: Any, x: Array, scales: Array) -> Any:
    """On a CPU, fold `step` over slabs of rows. The last overlaps, and is not all `fresh`."""
    height = max(_SLAB // x.shape[1], 256)
    if len(x) <= 2 * height:
        return at_once(x, scales)

    def in_slabs(x: Array, scales: Array) -> Any:
        def one(state: Any, first: Array) -> tuple[Any, None]:
            top = jnp.minimum(first, len(x) - height)
            slabs = (lax.dynamic_slice_in_dim(each, top, height) for each in (x, scales))
            return step(state, top, top + jnp.arange(height) >= first, *slabs), None

        return lax.scan(one, vary_alike(start, x)[0], jnp.arange(0, len(x), height))[0]

    return by_platform(x, scales, cpu=in_slabs, default=at_once)
