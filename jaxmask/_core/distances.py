"""Distance matrices that are accurate for close points, and their backward pass.

The Gram formula `|x|² + |y|² - 2 x·y` is a matmul, and cancels for points that are close beside
their distance from the centre. It is used when no pair is, and direct differences otherwise.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from jaxmask._core.branching import only_if
from jaxmask._core.checks import check_choice
from jaxmask._core.metrics import (
    METRICS,
    WORKING_SIZE,
    Metric,
    from_chords,
    power,
    slope,
    summed_powers,
    summed_pulls,
    unit_rows,
    weighted,
    working_unit,
)
from jaxmask._core.precision import matmul, safe_divide, safe_sqrt
from jaxmask._core.sharding import vary_alike
from jaxmask._core.sums import any_of

# The Gram formula is trusted while it loses at most five bits to cancellation.
_CANCELLATION = 2.0**-5
# Up to this many features, or this many differences in all, the direct sum is the faster too.
_FEW_FEATURES = 8
_FEW_DIFFERENCES = 2**13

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
    if metric != "cosine":
        return _distances(metric, symmetric, *vary_alike(x, y, weights, needed))
    x, y = jax.tree.map(lambda points: unit_rows(points, weights), (x, y))
    chords: Array = _distances("sqeuclidean", symmetric, *vary_alike(x, y, weights, needed))
    return _only(needed, y is None)(from_chords(chords, x, x if y is None else y))


def distances_to(
    y: Float[Array, "m d"], metric: Metric, weights: Array | None
) -> Callable[[Array], Float[Array, "n m"]]:
    """For a loop without gradients: a function from indices into `y` to those rows' distances."""
    points = unit_rows(y, weights) if metric == "cosine" else y
    measure = _measure(
        "sqeuclidean" if metric == "cosine" else metric, points, weights, working_unit(points)
    )

    def block(rows: Array) -> Array:
        only = _only(rows[:, None] != jnp.arange(len(y), dtype=rows.dtype)[None, :], False)
        result, _ = measure(points[rows], only)
        return only(from_chords(result, points[rows], points)) if metric == "cosine" else result

    return block


def _measure(
    metric: Metric, y: Array, weights: Array | None, unit: Array
) -> Callable[[Array, Only], tuple[Array, Array | None]]:
    """A function from `x` to its distances, and to whether a backward matmul would cancel."""
    centre = _centre(y)

    def centred(points: Array) -> tuple[Array, Array]:
        points = (points - centre) * (1 / unit)
        return points, weighted(points * points, weights).sum(1)

    y_centred, y_norms = centred(y)

    def measure(x: Array, only: Only) -> tuple[Array, Array | None]:
        def finish(total: Array) -> Array:
            if metric == "euclidean":
                return safe_sqrt(only(total)) * unit
            return only(total) * unit * (unit if metric == "sqeuclidean" else 1)

        def direct() -> Array:
            return finish(summed_powers(metric, x, y, weights, unit))

        few = x.shape[1] <= _FEW_FEATURES or x.size * len(y) <= _FEW_DIFFERENCES or len(x) == 1
        if metric == "manhattan" or few:
            return direct(), None
        x_centred, x_norms = centred(x)
        products = matmul(weighted(x_centred, weights), y_centred.T)

        def squares(share: float = 1) -> Array:
            return share * (x_norms[:, None] + y_norms[None, :]) - 2 * products

        # The backward matmul subtracts the points, not their squares, and so loses half the bits.
        forward, backward = any_of(*(~(only(squares(1 - _CANCELLATION**k)) >= 0) for k in (1, 2)))
        return only_if(forward, direct, lambda: finish(squares())), backward

    return measure


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _distances(
    metric: Metric,
    symmetric: bool,
    x: Array,
    y: Array | None,
    weights: Array | None,
    needed: Array | None,
) -> Array:
    """Autodiff would store every difference, and divide by zero for equal points."""
    return _forward(metric, symmetric, x, y, weights, needed)[0]


def _forward(
    metric: Metric,
    symmetric: bool,
    x: Array,
    y: Array | None,
    weights: Array | None,
    needed: Array | None,
) -> tuple[Array, Any]:
    unit = working_unit(x, y)
    measure = _measure(metric, x if y is None else y, weights, unit)
    result, cancels = measure(x, _only(needed, y is None))
    return result, (x, y, weights, needed, unit, result, cancels)


def _backward(metric: Metric, symmetric: bool, saved: Any, cotangent: Array) -> tuple[Any, ...]:
    x, y, weights, needed, unit, result, cancels = saved
    # A pair's share of the gradient is `pull * slope(difference / unit) * size`.
    pull, size = _only(needed, y is None)(cotangent), 1.0
    if metric == "euclidean":
        pull, size = safe_divide(pull, result * (WORKING_SIZE / unit)), WORKING_SIZE
    elif metric == "sqeuclidean":
        size = 2 * unit
    a, b = (points * (1 / unit) for points in (x, x if y is None else y))

    def direct() -> tuple[Array, Array | None]:
        pulled = functools.partial(summed_pulls, slope(metric))
        if y is not None:
            return pulled(a, b, pull.T), pulled(b, a, pull)
        return 2 * pulled(a, a, pull) if symmetric else pulled(a, a, pull + pull.T), None

    def by_matmul() -> tuple[Array, Array | None]:
        centre = _centre(b)
        of_x = pull.sum(1)[:, None] * (a - centre) - matmul(pull, b - centre)
        if symmetric:
            return 2 * of_x, None
        # Feature by feature, so that the small matrices are transposed and not `pull`.
        of_y = (pull.sum(0)[None, :] * (b.T - centre.T) - matmul(a.T - centre.T, pull)).T
        return (of_x + of_y, None) if y is None else (of_x, of_y)

    gradients = direct() if cancels is None else only_if(cancels, direct, by_matmul)
    of_x, of_y = jax.tree.map(lambda each: weighted(each, weights) * size, gradients)
    if weights is None:
        return of_x, of_y, None, None
    of_weights = summed_pulls(power(metric), b, a, pull).sum(0) * size * unit
    return of_x, of_y, of_weights if metric == "manhattan" else of_weights / 2, None


_distances.defvjp(_forward, _backward)


def _centre(points: Array) -> Float[Array, "1 d"]:
    """The mean, rounded once. XLA would fuse its division into some subtractions and not others."""
    info = jnp.finfo(points.dtype)
    mean = lax.stop_gradient(points).mean(0, keepdims=True)
    return lax.reduce_precision(mean, info.nexp, info.nmant - 1)


def _only(needed: Array | None, off_diagonal: bool) -> Only:
    """A function that zeroes the pairs that are not needed."""

    def only(matrix: Array) -> Array:
        if off_diagonal:
            matrix = jnp.where(jnp.eye(len(matrix), dtype=bool), 0, matrix)
        return matrix if needed is None else jnp.where(needed, matrix, 0)

    return only
