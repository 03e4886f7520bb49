"""The determinant of a semidefinite matrix and its log, with their backward passes."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxmask._core.precision import matmul
from jaxmask._diversity.factor import factor
from jaxmask._diversity.near_duplicates import Family, Geometry, factor_points, push_apart


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def determinant(
    log: bool, slack: float | None, matrix: Array, log_factor: Array, geometry: Geometry | None
) -> Array:
    """`exp(log_factor) * det(matrix)`, or its log.

    The gradient is the inverse, or for a singular matrix the adjugate, which the forward pass has
    at hand; differentiating the factorisation would cost three times as much and give NaN there.
    """
    return _forward(log, slack, matrix, log_factor, geometry)[0]


def _forward(
    log: bool, slack: float | None, matrix: Array, log_factor: Array, geometry: Geometry | None
) -> tuple[Array, Any]:
    value, slope, family = _value_and_slope(log, slack, matrix, log_factor, geometry)
    return value, (value, slope, geometry, family)


def _backward(log: bool, slack: float | None, saved: Any, cotangent: Array) -> tuple[Any, ...]:
    value, slope, geometry, family = saved
    of_matrix = cotangent * slope
    of_geometry = None
    if geometry is not None:
        of_geometry = jax.tree.map(lambda _: None, geometry)
        of_geometry = of_geometry._replace(x=push_apart(geometry, family, of_matrix))
    return of_matrix, cotangent if log else cotangent * value, of_geometry


determinant.defvjp(_forward, _backward)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _value_and_slope(
    log: bool, slack: float | None, matrix: Array, log_factor: Array, geometry: Geometry | None
) -> tuple[Array, Array, Family | None]:
    if geometry is None:
        factored, family = factor(matrix, slack), None
    else:
        factored, family = factor_points(matrix, geometry)
    log_det, inverse, nullity, null_vector = factored
    log_det += log_factor
    if log:
        return log_det - jnp.where(nullity > 0, jnp.inf, 0).astype(log_det.dtype), inverse, family
    rest = jnp.exp(log_det)
    zero = jnp.where(jnp.isnan(rest), rest, 0)
    adjugate = jnp.where(nullity == 1, rest * jnp.outer(null_vector, null_vector), zero)
    return (
        jnp.where(nullity > 0, zero, rest),
        jnp.where(nullity > 0, adjugate, rest * inverse),
        family,
    )


@_value_and_slope.defjvp
def _second_derivative(log: bool, slack: float | None, primals: Any, tangents: Any) -> Any:
    """The closed form, so that no derivative runs through the factorisation and its branches."""
    value, slope, family = _value_and_slope(log, slack, *primals)
    of_matrix, of_factor, _ = tangents
    of_value = jnp.sum(slope * of_matrix)
    of_family = jax.tree.map(_zero_tangent, family)
    if log:
        of_slope = -matmul(matmul(slope, of_matrix), slope)
        return (value, slope, family), (of_value + of_factor, of_slope, of_family)
    # NaN where the determinant is zero: the inverse alone cannot give that curvature.
    inverse = slope / value
    of_slope = of_value * inverse + of_factor * slope - matmul(matmul(slope, of_matrix), inverse)
    return (value, slope, family), (of_value + of_factor * value, of_slope, of_family)


def _zero_tangent(leaf: Array) -> Any:
    return jax.custom_derivatives.zero_from_primal(leaf)
