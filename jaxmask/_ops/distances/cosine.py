"""The cosine distance is half the squared chord between unit rows. `1 - cos` loses small ones."""

import jax.numpy as jnp
from jax import Array, lax

# Unit rows are off by up to this many roundings.
_NOISE = 4


def from_chords(squared_chords: Array, x: Array, y: Array) -> Array:
    """The distances between the unit or zero rows `x` and `y`.

    Parallel and orthogonal rows lie exactly on the default margins of a contrastive loss, where
    rounding must not decide whether they count. So 0 and 1 come out exactly.
    """
    x_zero, y_zero = ((points == 0).all(1).astype(x.dtype) for points in (x, y))
    distances = (squared_chords + x_zero[:, None] + y_zero[None, :]) / 2
    noise, constant = _NOISE * jnp.finfo(x.dtype).eps, lax.stop_gradient(distances)
    error = jnp.where(jnp.abs(constant - 1) <= noise, constant - 1, 0)
    return distances - jnp.where(constant <= noise**2 / 2, constant, error)
