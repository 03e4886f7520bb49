"""The sums behind the soft count, with `f = |x| / (|x| + eps)`.

The quotient rule would subtract two nearly equal terms wherever `|x|` is far above `eps`.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxmask._core.derivatives import custom_vjp
from jaxmask._core.precision import absolute
from jaxmask._ops.reduce import SHRINK, sums


def soft_sums(x: Array, eps: Array, axes: tuple[int, ...]) -> tuple[Array, ...]:
    """The sums of `f` above zero, of `f` below, of `x * f`, and of that shrunk, as a constant."""
    return _soft_sums(axes, x, eps)


def _forward(axes: tuple[int, ...], x: Array, eps: Array) -> tuple[Any, Any]:
    signed = _signed(x, eps)
    excess = x * absolute(signed)
    terms = jnp.maximum(signed, 0), jnp.maximum(-signed, 0), excess, excess * SHRINK
    return sums(terms, axes), (x, eps)


def _backward(axes: tuple[int, ...], saved: Any, cotangents: Any) -> tuple[Array, Array]:
    x, eps = saved
    grad_above, grad_below, grad_excess, _ = cotangents
    # At zero, the mean of the slopes on either side.
    at_zero = (grad_above - grad_below) / 2
    grad_signed = jnp.where(x > 0, grad_above, jnp.where(x < 0, -grad_below, at_zero))
    signed, inverse = _signed(x, eps), 1 / (absolute(x) + eps)
    f = absolute(signed)
    grad_x = grad_signed * inverse * (eps * inverse) + grad_excess * f * (2 - f)
    return grad_x, -jnp.sum(signed * (grad_signed * inverse + grad_excess * f))


_soft_sums = custom_vjp(_forward, _backward, static=1)


def _signed(x: Array, eps: Array) -> Array:
    """`f` with the sign of `x`."""
    return jnp.where(jnp.isinf(x), jnp.sign(x), x / (absolute(x) + eps))
