"""The metrics feature by feature: their terms and slopes, summed over direct differences."""

import functools
from collections.abc import Callable
from typing import Literal, get_args

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxmask._core.precision import power_of_two_below, safe_divide, safe_sqrt
from jaxmask._core.sums import sum_over

Metric = Literal["euclidean", "sqeuclidean", "manhattan", "cosine"]
METRICS = get_args(Metric)

# The largest coordinate is scaled to about this, so that no square overflows or underflows.
WORKING_SIZE = 2.0**20


def working_unit(x: Array, y: Array | None = None) -> Array:
    """The power of two in which the points have the working size."""
    sizes = [jnp.abs(points) for points in (x, y) if points is not None]
    floor = jnp.finfo(x.dtype).tiny * WORKING_SIZE**2  # keeps `WORKING_SIZE / unit` finite
    largest = [jnp.where(size < jnp.inf, size, 0).max(initial=floor) for size in sizes]
    return power_of_two_below(functools.reduce(jnp.maximum, largest)) / WORKING_SIZE


def unit_rows(x: Float[Array, "n d"], weights: Array | None = None) -> Float[Array, "n d"]:
    """Each row divided by its length. A row of zeros stays zero, with a zero gradient."""
    return x * inverse_lengths(x, weights)


def inverse_lengths(x: Float[Array, "n d"], weights: Array | None = None) -> Float[Array, "n 1"]:
    shrink = 1 / power_of_two_below(jnp.abs(x).max(1, keepdims=True, initial=0))
    length = safe_sqrt(weighted(jnp.square(x * shrink), weights).sum(1, keepdims=True))
    return safe_divide(jnp.ones_like(length), length) * shrink


def from_chords(squared_chords: Array, x: Array, y: Array) -> Array:
    """Cosine distances between unit or zero rows. `1 - cos` would lose the small ones."""
    x_zero, y_zero = ((points == 0).all(1).astype(x.dtype) for points in (x, y))
    return (squared_chords + x_zero[:, None] + y_zero[None, :]) / 2


def weighted(rows: Array, weights: Array | None) -> Array:
    return rows if weights is None else rows * weights[None, :]


def power(metric: Metric) -> Callable[[Array], Array]:
    """One feature's term, from its difference."""
    return _absolute if metric == "manhattan" else jnp.square


def slope(metric: Metric) -> Callable[[Array], Array]:
    """Proportional to the derivative of `power`."""
    return _sign if metric == "manhattan" else jnp.positive


def _sign(x: Array) -> Array:
    """`jnp.sign`, in fewer instructions."""
    return jnp.where(x > 0, 1, jnp.where(x < 0, -1, lax.stop_gradient(x)))


# `jnp.abs` has slope 1 at zero, and second derivatives must agree with the first that it is 0.
_absolute = jax.custom_jvp(lambda x: jnp.abs(x))
_absolute.defjvps(lambda tangent, _, x: tangent * _sign(x))


def summed_powers(
    metric: Metric, x: Array, y: Array, weights: Array | None, unit: Array
) -> Float[Array, "n m"]:
    """`sum(weights * power((x[i] - y[j]) / unit))` for every pair."""
    if len(x) == 1:  # not worth a transpose
        return weighted(power(metric)((x - y) * (1 / unit)), weights).sum(1)[None, :]

    def term(x: Array, y: Array, *weight: Array) -> Array:
        return functools.reduce(jnp.multiply, weight, power(metric)(x[:, None] - y[None, :]))

    return sum_over(term, x.T * (1 / unit), y.T * (1 / unit), *jax.tree.leaves(weights))


def summed_pulls(
    fn: Callable[[Array], Array],
    x: Float[Array, "n d"],
    y: Float[Array, "m d"],
    pull: Float[Array, "m n"],
) -> Float[Array, "n d"]:
    """`sum(pull[j, i] * fn(x[i] - y[j]) for j)`, with an axis innermost that fills a vector."""
    if x.shape[1] >= min(len(x), 32):
        return sum_over(lambda point, pull: pull[:, None] * fn(x - point[None, :]), y, pull)
    by_feature = x.T
    return sum_over(lambda point, pull: pull[None, :] * fn(by_feature - point[:, None]), y, pull).T
