"""The Gram matrix of many rows, without a second copy of them."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxmask._core.metrics import inverse_lengths
from jaxmask._core.precision import matmul
from jaxmask._core.sharding import by_platform, vary_alike

# A slab of this many entries stays in a CPU's cache from its scaling to its matmul.
_SLAB = 2**18


@jax.custom_vjp
def direction_gram(x: Float[Array, "n d"], roots: Float[Array, "n 1"]) -> Float[Array, "d d"]:
    """`a.T @ a` for `a = unit_rows(x) * roots`.

    Autodiff would store `a` and take two matmuls; the backward pass recomputes it and takes one.
    """
    return _forward(x, roots)[0]


def _forward(x: Array, roots: Array) -> tuple[Array, Any]:
    def at_once(x: Array, scales: Array) -> Array:
        a = x * scales
        return matmul(a.T, a)

    def add_slab(total: Array, top: Array, fresh: Array, x: Array, scales: Array) -> Array:
        return total + at_once(x, jnp.where(fresh[:, None], scales, 0))

    inverse, zero = inverse_lengths(x), jnp.zeros(x.shape[1:] * 2, x.dtype)
    return _over_slabs(at_once, add_slab, zero, x, roots * inverse), (x, roots, inverse)


def _backward(saved: Any, cotangent: Array) -> tuple[Array, Array]:
    symmetric = cotangent + cotangent.T

    def at_once(x: Array, roots: Array, inverse: Array) -> tuple[Array, Array]:
        unit = x * inverse
        pull = matmul(unit, symmetric)
        along = jnp.sum(unit * pull, 1, keepdims=True)
        return (pull - along * unit) * (roots * roots * inverse), along * roots

    def write_slab(whole: Any, top: Array, fresh: Array, *slabs: Array) -> Any:
        write = functools.partial(lax.dynamic_update_slice_in_dim, start_index=top, axis=0)
        return jax.tree.map(write, whole, at_once(*slabs))

    return _over_slabs(at_once, write_slab, jax.tree.map(jnp.zeros_like, saved[:2]), *saved)


direction_gram.defvjp(_forward, _backward)


def _over_slabs(at_once: Callable, step: Callable, start: Any, *tall: Array) -> Any:
    """On a CPU, fold `step` over slabs of rows. The last overlaps, and is not all `fresh`."""
    count, width = tall[0].shape
    height = max(_SLAB // width, 256)
    if count <= 2 * height:
        return at_once(*tall)

    def in_slabs(*tall: Array) -> Any:
        def one(state: Any, first: Array) -> tuple[Any, None]:
            top = jnp.minimum(first, count - height)
            slabs = (lax.dynamic_slice_in_dim(each, top, height) for each in tall)
            return step(state, top, top + jnp.arange(height) >= first, *slabs), None

        return lax.scan(one, vary_alike(start, tall)[0], jnp.arange(0, count, height))[0]

    return by_platform(*tall, cpu=in_slabs, default=at_once)
