"""Autodiff would store every difference, and divide by zero for equal points."""

import functools
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from jaxmask._core.branching import only_if
from jaxmask._core.checks import check_choice
from jaxmask._core.derivatives import custom_vjp
from jaxmask._core.directions import unit_rows, weighted
from jaxmask._core.dispatch import at_most
from jaxmask._core.precision import absolute, safe_divide, sign
from jaxmask._ops.distances import by_matmul, cosine, direct
from jaxmask._ops.distances.by_matmul import Centred
from jaxmask._ops.distances.reference import METRICS, Metric
from jaxmask._ops.reduce import any_of
from jaxmask._ops.tuning import CPU

Only = Callable[[Array], Array]


def distances(
    x: Float[Array, "n d"],
    y: Float[Array, "m d"] | None,
    metric: Metric,
    *,
    weights: Float[Array, " d"] | None = None,
    needed: Bool[Array, "#n #m"] | None = None,
    symmetric: bool = False,
) -> Float[Array, "n m"]:
    """The distance from each row of `x` to each row of `y`, or of `x` itself for `None`.

    Pairs that are not `needed` get 0, and do not force the slower direct sum however close they
    are. Where a metric has a corner, its gradient is 0. `symmetric` promises that `y` is `None` and
    that `[i, j]` and `[j, i]` will get equal cotangents, which halves the backward pass.
    """
    check_choice("metric", metric, METRICS)
    chex.assert_rank(jax.tree.leaves((x, y)), 2)
    far = None
    if metric == "cosine":
        far = cosine.from_products(*lax.stop_gradient((x, x if y is None else y, weights)))
        x, y = jax.tree.map(lambda points: unit_rows(points, weights), (x, y))
    return _distances(metric, symmetric, x, y, weights, needed, far)[0]


def distances_to(
    y: Float[Array, "m d"], metric: Metric, weights: Array | None
) -> Callable[[Array], Float[Array, "n m"]]:
    """For a loop without gradients: a function from indices into `y` to those rows' distances."""
    points = unit_rows(y, weights) if metric == "cosine" else y
    is_extreme, is_zero = direct.has_extremes(points, weights), (points == 0).all(1)
    measure = _measure_to("sqeuclidean" if metric == "cosine" else metric, points, weights)

    def block(rows: Array) -> Array:
        only = _only(rows[:, None] != lax.iota(rows.dtype, len(y))[None, :], False)
        result, _ = measure(points[rows], only, lambda: is_extreme)
        if metric != "cosine":
            return result
        return only(jnp.where(is_zero[rows, None] | is_zero[None], 1, cosine.from_chords(result)))

    return block


def _measure_to(
    metric: Metric, y: Array, weights: Array | None
) -> Callable[[Array, Only, Callable[[], Array]], tuple[Array, Array | None]]:
    """A function from `x` to its distances, and to whether a backward matmul would cancel."""
    centre = by_matmul.centre_of(y)
    y_centred = Centred.of(y, centre, weights)

    def measure(x: Array, only: Only, is_extreme: Callable[[], Array]) -> tuple[Array, Any]:
        def from_differences() -> Array:
            return only(direct.distances(metric, x, y, weights, is_extreme()))

        if metric == "manhattan" or _is_small(x, y):
            return from_differences(), None
        squares, doubtful, gradient_doubtful = by_matmul.squared_distances(
            Centred.of(x, centre, weights), y_centred, weights, only
        )

        def from_squares() -> Array:
            return jnp.sqrt(only(squares())) if metric == "euclidean" else only(squares())

        return only_if(doubtful, from_differences, from_squares), gradient_doubtful

    return measure


def _is_small(x: Array, y: Array) -> bool:
    few_differences = at_most(x.size * y.shape[0], CPU.FEW_DIFFERENCES)
    return few_differences or x.shape[1] <= CPU.FEW_FEATURES or at_most(x.shape[0], 1)


def _value(
    metric: Metric, symmetric: bool, x: Array, y: Array | None, weights: Any, needed: Any, far: Any
) -> tuple[Array, Array | None]:
    """For the cosine distance, the rows are unit vectors and `far` is `1 - cos`."""
    others, only = x if y is None else y, _only(needed, y is None)

    def is_extreme() -> Array:
        flags = [direct.has_extremes(points, weights) for points in jax.tree.leaves((x, y))]
        return functools.reduce(jnp.logical_or, flags)

    if metric != "cosine":
        return _measure_to(metric, others, weights)(x, only, is_extreme)

    def with_chords() -> tuple[Array, Array | None]:
        chords, doubtful = _measure_to("sqeuclidean", others, weights)(x, only, is_extreme)
        return only(jnp.where(far < cosine.CLOSE, cosine.from_chords(chords), far)), doubtful

    if _is_small(x, others):
        return with_chords()
    any_close, any_nan = any_of(only(far < cosine.CLOSE), jnp.isnan(far))
    return only_if(any_close | any_nan, with_chords, lambda: (only(far), jnp.bool(False)))


def _forward(metric: Metric, symmetric: bool, *operands: Any) -> tuple[Any, Any]:
    # A second derivative meets the distances again, with cotangents that need not be symmetric.
    results = _distances(metric, False, *operands)
    return results, (*operands[:-1], *results)


def _backward(metric: Metric, symmetric: bool, saved: Any, cotangents: Any) -> tuple[Any, ...]:
    x, y, weights, needed, result, doubtful = saved
    others = x if y is None else y
    # A pair's share of the gradient is `slope(x[i] - y[j], coefficient[i, j], result[i, j])`.
    coefficients = _only(needed, y is None)(cotangents[0])
    if metric == "euclidean":
        coefficients = safe_divide(coefficients, result * _into_range(result))
    elif metric == "sqeuclidean":
        coefficients *= 2

    def slope(gap: Array, coefficient: Array, distance: Array) -> Array:
        if metric == "euclidean":
            return coefficient * (gap * _into_range(distance))
        return coefficient * (sign(gap) if metric == "manhattan" else gap)

    def from_differences() -> tuple[Array, Array | None]:
        along = functools.partial(direct.over_others, slope)
        if y is not None:
            return along(x, y, coefficients.T, result.T), along(y, x, coefficients, result)
        if symmetric:
            return 2 * along(x, x, coefficients, result), None
        return along(x, x, coefficients + coefficients.T, result), None

    centre = by_matmul.centre_of(others)  # outside the branch, where XLA shares it with `_value`

    def from_matmuls() -> tuple[Array, Array | None]:
        grad_x, grad_y = by_matmul.gradients(coefficients, x, others, centre)
        if y is not None:
            return grad_x, grad_y
        return 2 * grad_x if symmetric else grad_x + grad_y, None

    if doubtful is None:
        gradients = from_differences()
    else:
        gradients = only_if(doubtful, from_differences, from_matmuls)
    grad_x, grad_y = jax.tree.map(lambda each: weighted(each, weights), gradients)
    if weights is None:
        return grad_x, grad_y, None, None, None

    def per_weight(gap: Array, coefficient: Array, distance: Array) -> Array:
        if metric == "manhattan":
            return coefficient * absolute(gap)
        return slope(gap, coefficient, distance) * gap / 2

    grad_weights = direct.over_others(per_weight, others, x, coefficients, result).sum(0)
    return grad_x, grad_y, grad_weights, None, None


_distances = custom_vjp(_forward, _backward, primal=_value, static=2)


def _into_range(distances: Array) -> Array:
    """A factor for distances so extreme that a cotangent over them would over- or underflow.

    It is 1 wherever the Gram formula is trusted.
    """
    large = 2.0 ** (jnp.finfo(distances.dtype).maxexp // 2)
    is_small = (distances < 1 / large) & (distances > 0)
    return jnp.where(
        distances > large, 1 / large, jnp.where(is_small, large, jnp.ones_like(distances))
    )


def _only(needed: Array | None, off_diagonal: bool) -> Only:
    """A function that zeroes the pairs that are not needed."""

    def only(matrix: Array) -> Array:
        zero = jnp.zeros((), matrix.dtype)
        if off_diagonal:
            matrix = jnp.where(jnp.eye(matrix.shape[0], dtype=bool), zero, matrix)
        return matrix if needed is None else jnp.where(needed, matrix, zero)

    return only
