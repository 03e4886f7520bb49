"""Arithmetic that does not depend on an accelerator's defaults."""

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
