"""Many tiny matrices at once, so that a vector register holds one entry of several."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float


class _Pivot(NamedTuple):
    """The row of the next step. Sliced inside the update, it would keep XLA from vectorising."""

    row: Float[Array, "n matrices"]
    value: Float[Array, " matrices"]


def invert(matrices: Float[Array, "matrices n n"]) -> tuple[Array, Array]:
    """By Goodnight's sweep, which leaves minus the inverse. A pivot below zero gives NaN."""
    size = matrices.shape[1]
    index = lax.iota(jnp.int32, size)[:, None]

    def pivot_of(swept: Array, k: Array | int) -> _Pivot:
        row = lax.dynamic_index_in_dim(swept, k, keepdims=False)
        value = lax.dynamic_index_in_dim(row, k)
        return _Pivot(jnp.where(index == k, -1, row) * lax.rsqrt(value), value[0])

    def sweep(k: Array, state: tuple[Array, _Pivot, Array]) -> tuple[Array, _Pivot, Array]:
        swept, pivot, log_det = state
        in_cross = (index == k)[:, None] | (index == k)[None]
        swept = jnp.where(in_cross, 0, swept) - pivot.row[:, None] * pivot.row[None]
        return swept, pivot_of(swept, k + 1), log_det + jnp.log(pivot.value)

    swept = jnp.moveaxis(matrices, 0, -1)
    start = swept, pivot_of(swept, 0), jnp.zeros_like(swept[0, 0])
    swept, _, log_det = lax.fori_loop(np.int32(0), np.int32(size), sweep, start)
    return log_det, -jnp.moveaxis(swept, -1, 0)
