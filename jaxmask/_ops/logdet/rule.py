"""The gradient is the inverse, or for a singular matrix the adjugate, which the factors hold.

Differentiating the factorisation would cost three times as much, and give NaN there.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxmask._core.precision import matmul
from jaxmask._ops.logdet.factor import Factored


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def determinant(
    log: bool, matrix: Array, factored: Factored, log_factor: Array
) -> tuple[Array, Array]:
    """`exp(log_factor) * det(matrix)` or its log, and the gradient of that in the matrix.

    The values come from `factored`, and the derivatives go to `matrix`.
    """
    log_det, inverse, nullity, null_vector = factored
    log_det += log_factor
    singular = nullity > 0
    if log:
        return jnp.where(singular, log_det - jnp.inf, log_det), inverse
    rest = jnp.exp(log_det)
    zero = jnp.where(jnp.isnan(rest), rest, 0)
    adjugate = jnp.where(nullity == 1, rest * jnp.outer(null_vector, null_vector), zero)
    return jnp.where(singular, zero, rest), jnp.where(singular, adjugate, rest * inverse)


@determinant.defjvp
def _(log: bool, primals: Any, tangents: Any) -> Any:
    value, slope = result = determinant(log, *primals)
    d_matrix, _, d_factor = tangents
    d_value, moved = jnp.sum(slope * d_matrix), matmul(slope, d_matrix)
    if log:
        return result, (d_value + d_factor, -matmul(moved, slope))
    # NaN for a singular matrix: the adjugate alone cannot give that curvature.
    inverse = determinant(True, *primals)[1] / (primals[1].nullity == 0).astype(value.dtype)
    d_slope = d_value * inverse + d_factor * slope - matmul(moved, inverse)
    return result, (d_value + d_factor * value, d_slope)
