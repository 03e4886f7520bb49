"""Many tiny matrices at once, so that a vector register holds one entry of several."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float


def invert(matrices: Float[Array, "matrices n n"]) -> tuple[Array, Array]:
    """By Goodnight's sweep, which leaves minus the inverse. A pivot below zero gives NaN."""
    size = matrices.shape[1]

    def is_at(k: Array | int) -> Array:
        return lax.broadcasted_iota(jnp.int32, (size, 1), 0) == k

    def ready_for(k: Array | int, swept: Array, pivots: Array) -> tuple[Array, Array, Array]:
        """Sliced inside the update, the row would keep XLA from vectorising."""
        row = lax.dynamic_index_in_dim(swept, k, keepdims=False, allow_negative_indices=False)
        pivot = lax.dynamic_index_in_dim(row, k, allow_negative_indices=False)
        scaled = jnp.where(is_at(k), -1, row) * lax.rsqrt(pivot)
        return swept, scaled, jnp.where(is_at(k), row, pivots)

    def sweep(k: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        swept, row, pivots = state
        swept = jnp.where(is_at(k)[:, None] | is_at(k)[None], 0, swept) - row[:, None] * row[None]
        return ready_for(k + 1, swept, pivots)

    swept = jnp.moveaxis(matrices, 0, -1)
    start = ready_for(0, swept, swept[0])
    swept, _, pivots = lax.fori_loop(np.int32(0), np.int32(size), sweep, start)
    return functools.reduce(jnp.add, jnp.log(pivots)), -jnp.moveaxis(swept, -1, 0)
