"""The Gram matrix and its gradients in plain `jax.numpy`."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxmask._core.precision import matmul

# A row's direction is the row times each of these. With none, the row stands as it is.
Normalisers = tuple[Float[Array, "n 1"], ...]


def gram(
    x: Float[Array, "n d"], scales: Float[Array, "n 1"], normalisers: Normalisers
) -> Float[Array, "d d"]:
    rows = _times(x, normalisers) * scales
    return matmul(rows.T, rows)


def gradients(
    x: Array, scales: Array, normalisers: Normalisers, cotangent: Float[Array, "d d"]
) -> tuple[Float[Array, "n d"], Float[Array, "n 1"]]:
    rows = _times(x, normalisers)
    grad_scaled = matmul(rows * scales, cotangent + cotangent.T)
    along = jnp.sum(rows * grad_scaled, 1, keepdims=True)
    if normalisers:  # a direction does not move along itself
        grad_scaled -= along * rows
    return _times(grad_scaled * scales, normalisers), along


def _times(x: Array, factors: Normalisers) -> Array:
    for factor in factors:
        x = x * factor
    return x
