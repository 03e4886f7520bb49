"""Arithmetic that keeps its precision on any device, and stays finite at zero."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


def matmul(a: Array, b: Array) -> Array:
    """`a @ b` in full precision. By default a GPU keeps 11 bits of a float32, and a TPU 8."""
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def einsum(subscripts: str, *operands: Array) -> Array:
    """`jnp.einsum` in full precision."""
    return jnp.einsum(subscripts, *operands, precision=lax.Precision.HIGHEST)


def nan_unless(valid: Array, value: Array) -> Array:
    """`value`, or NaN in it and in its gradient where traced data shows a fault."""
    # 0 / 0 and not a NaN constant, which `jax_debug_nans` would trip over on valid input.
    flag = valid.astype(value.dtype)
    return value * (flag / flag)


@jax.custom_jvp
def divide(x: Array, y: Array) -> Array:
    """`x / y`. JAX's own derivative squares `y`, which overflows beyond 1e±19."""
    return x / y


@divide.defjvp
def _divide_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    ratio = divide(*primals)
    return ratio, (tangents[0] - ratio * tangents[1]) / primals[1]


def safe_sqrt(x: Array) -> Array:
    """A square root whose derivative at zero is zero."""
    zero = x == 0
    return jnp.where(zero, 0, jnp.sqrt(jnp.where(zero, 1, x)))


def safe_divide(x: Array, y: Array) -> Array:
    """`x / y`, and zero where `y` is."""
    zero = y == 0
    return jnp.where(zero, 0, x / jnp.where(zero, 1, y))


def power_of_two_below(size: Array) -> Array:
    """A constant to divide by, without rounding, before squaring numbers of about this size."""
    info = jnp.finfo(size.dtype)
    size = jnp.clip(lax.stop_gradient(size), info.tiny / info.eps, info.max / 4)
    bits = lax.bitcast_convert_type(size, jnp.dtype(f"int{info.bits}"))
    return lax.bitcast_convert_type(bits >> info.nmant << info.nmant, size.dtype)
