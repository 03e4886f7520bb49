"""Rows as unit vectors, at any scale. A row of zeros stays zero, with a zero gradient."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxmask._core.precision import power_of_two_below, safe_divide, safe_sqrt


def unit_rows(x: Float[Array, "n d"], weights: Array | None = None) -> Float[Array, "n d"]:
    inverse, shrink = inverse_lengths(x, weights)
    return x * inverse * shrink


def inverse_lengths(
    x: Float[Array, "n d"], weights: Array | None = None
) -> tuple[Float[Array, "n 1"], Float[Array, "n 1"]]:
    """Two factors, because the inverse of a long row's length can underflow."""
    shrink = shrink_rows(x)
    length = safe_sqrt(weighted(jnp.square(x * shrink), weights).sum(1, keepdims=True))
    return safe_divide(jnp.ones_like(length), length), shrink


def shrink_rows(x: Float[Array, "n d"]) -> Float[Array, "n 1"]:
    """A constant that brings each row's largest entry near 1, without rounding."""
    return 1 / power_of_two_below(jnp.abs(x).max(1, keepdims=True, initial=0))


def weighted(rows: Array, weights: Array | None) -> Array:
    return rows if weights is None else rows * weights[None, :]
