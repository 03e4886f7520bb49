"""The determinant of a semidefinite matrix and its log, with their backward passes."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxmask._core.branching import only_if
from jaxmask._core.precision import matmul
from jaxmask._diversity.factor import Factored, factor_regular, settle
from jaxmask._diversity.near_duplicates import (
    Geometry,
    any_close,
    conditioned,
    find_parents,
    push_apart,
    restored,
)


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
    value, slope, push = _value_and_slope(log, slack, matrix, log_factor, geometry)
    if geometry is not None:
        geometry = jax.tree.map(lambda _: None, geometry)._replace(x=push)
    return value, (slope, jnp.ones_like(value) if log else value, geometry)


def _backward(log: bool, slack: float | None, slopes: Any, cotangent: Array) -> tuple[Any, ...]:
    return jax.tree.map(lambda slope: cotangent * slope, slopes)


determinant.defvjp(_forward, _backward)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _value_and_slope(
    log: bool, slack: float | None, matrix: Array, log_factor: Array, geometry: Geometry | None
) -> tuple[Array, Array, Array | None]:
    """The value, its gradient in the matrix, and the push on any exact copies among the points."""
    if geometry is None:
        return *_read(log, settle(matrix, *factor_regular(matrix), slack), log_factor), None

    close = any_close(geometry)
    matrix = only_if(close, lambda: conditioned(geometry), geometry.matrix)
    regular, doubtful = factor_regular(matrix)

    def careful() -> tuple[Array, Array, Array]:
        family = find_parents(geometry)
        factored = restored(settle(matrix, regular, doubtful, slack), family)
        value, slope = _read(log, factored, log_factor)
        return value, slope, push_apart(geometry, family, slope)

    return only_if(
        close | doubtful,
        careful,
        lambda: (*_read(log, regular, log_factor), jnp.zeros_like(geometry.x)),
    )


def _read(log: bool, factored: Factored, log_factor: Array) -> tuple[Array, Array]:
    log_det, inverse, nullity, null_vector = factored
    log_det += log_factor
    singular = nullity > 0
    if log:
        return jnp.where(singular, log_det - jnp.inf, log_det), inverse
    rest = jnp.exp(log_det)
    zero = jnp.where(jnp.isnan(rest), rest, 0)
    adjugate = jnp.where(nullity == 1, rest * jnp.outer(null_vector, null_vector), zero)
    return jnp.where(singular, zero, rest), jnp.where(singular, adjugate, rest * inverse)


@_value_and_slope.defjvp
def _second_derivative(log: bool, slack: float | None, primals: Any, tangents: Any) -> Any:
    """The closed form, so that no derivative runs through the factorisation and its branches."""
    value, slope, push = result = _value_and_slope(log, slack, *primals)
    of_matrix, of_factor, _ = tangents
    of_value, of_push = jnp.sum(slope * of_matrix), jax.tree.map(jnp.zeros_like, push)
    moved = matmul(slope, of_matrix)
    if log:
        return result, (of_value + of_factor, -matmul(moved, slope), of_push)
    # NaN where the determinant is zero: the adjugate alone cannot give that curvature.
    inverse = slope / value
    of_slope = of_value * inverse + of_factor * slope - matmul(moved, inverse)
    return result, (of_value + of_factor * value, of_slope, of_push)
