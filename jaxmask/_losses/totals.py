"""The numerator and denominator of each mean, and their backward passes."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxmask._core.sums import Axes, sums

Pair = tuple[Array, Array]


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def total_and_count(x: Array, counted: Array, axes: Axes) -> Pair:
    """`sum(x)` and `count(counted)`. The backward pass only spreads the total's cotangent."""
    return _count_forward(x, counted, axes)[0]


def _count_forward(x: Array, counted: Array, axes: Axes) -> tuple[Any, Array]:
    # An array with no entries carries the shape to the backward pass.
    return sums((x, counted), axes), jnp.zeros((*x.shape, 0), bool)


def _count_backward(axes: Axes, shaped: Array, cotangents: Pair) -> tuple[Array, None]:
    return jnp.broadcast_to(jnp.expand_dims(cotangents[0], axes), shaped.shape[:-1]), None


total_and_count.defvjp(_count_forward, _count_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def weighted_total_and_weight(x: Array, weights: Array, axes: Axes) -> Pair:
    """`sum(weights * x)` and `sum(weights)`."""
    return _weighted_forward(x, weights, axes)[0]


def _weighted_forward(x: Array, weights: Array, axes: Axes) -> tuple[Any, Pair]:
    return (jnp.sum(weights * x, axes), weights.sum(axes)), (x, weights)


def _weighted_backward(axes: Axes, saved: Pair, cotangents: Pair) -> Pair:
    x, weights = saved
    of_total, of_weight = (jnp.expand_dims(each, axes) for each in cotangents)
    return of_total * weights, of_total * x + of_weight


weighted_total_and_weight.defvjp(_weighted_forward, _weighted_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def soft_parts(x: Array, eps: Array, axes: Axes) -> tuple[Array, ...]:
    """With `f = |x| / (|x| + eps)`: the sum of `f` above zero, the same below, and `sum(x * f)`.

    The quotient rule would subtract two nearly equal terms wherever `|x|` is far above `eps`.
    """
    return _soft_forward(x, eps, axes)[0]


def _soft_forward(x: Array, eps: Array, axes: Axes) -> tuple[Any, Pair]:
    signed = jnp.where(jnp.isinf(x), jnp.sign(x), x / (_size(x) + eps))
    parts = jnp.maximum(signed, 0), jnp.maximum(-signed, 0), x * jnp.abs(signed)
    return tuple(part.sum(axes) for part in parts), (x, eps)


def _soft_backward(axes: Axes, saved: Pair, cotangents: tuple[Array, ...]) -> Pair:
    x, eps = saved
    of_above, of_below, of_excess = (jnp.expand_dims(each, axes) for each in cotangents)
    # At zero, the mean of the slopes on either side.
    of_signed = jnp.where(x > 0, of_above, jnp.where(x < 0, -of_below, (of_above - of_below) / 2))
    inverse = 1 / (_size(x) + eps)
    signed = jnp.where(jnp.isinf(x), jnp.sign(x), x * inverse)
    flag = _size(signed)
    of_x = of_signed * inverse * (eps * inverse) + of_excess * flag * (2 - flag)
    return of_x, -jnp.sum(signed * (of_signed * inverse + of_excess * flag))


soft_parts.defvjp(_soft_forward, _soft_backward)


def _size(x: Array) -> Array:
    """`|x|`, with a zero derivative at zero."""
    return jnp.maximum(x, -x)
