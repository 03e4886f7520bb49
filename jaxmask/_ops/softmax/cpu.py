"""A float32 exponential as accurate as XLA's. It saves time by not handling overflow."""

import jax.numpy as jnp
from jax import Array, lax

# A minimax fit of exp(r) for |r| <= log(2) / 2, good to 3e-9. Highest power first.
_POLYNOMIAL = (0.0013814467, 0.008368781, 0.041668393, 0.1666652, 0.49999994, 1.0, 1.0)
# log(2) in two parts. The first has so few bits that its multiples are exact.
_LOG_2 = (0.693359375, -2.12194440e-4)
# Adding 1.5 * 2**23 rounds to an integer and leaves it in the low bits; 127 is the exponent's bias.
_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23 + 127, 0x4B400000 + 127


def exp_of_nonpositive(x: Array) -> Array:
    """`exp(x) = 2**k * exp(r)`, where `k` is the integer nearest to `x / log(2)`."""
    x = jnp.where(x < -88, -88, x)  # here the bits of 2**k are those of zero
    bits = lax.bitcast_convert_type(x * 1.442695 + _ROUNDER, jnp.int32)
    k = (bits - _ROUNDER_BITS).astype(jnp.float32)
    r = x - k * _LOG_2[0] - k * _LOG_2[1]
    exp_r = _POLYNOMIAL[0]
    for coefficient in _POLYNOMIAL[1:]:
        exp_r = exp_r * r + coefficient
    return exp_r * lax.bitcast_convert_type(bits << 23, jnp.float32)
