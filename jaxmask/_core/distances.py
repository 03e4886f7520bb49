"""Distance matrices that are accurate for close points, and their backward pass.

The Gram formula `|x|² + |y|² - 2 x·y` is a matmul, and cancels for points that are close beside
their distance from the centre. It is used when no pair is, and direct differences otherwise.
"""

import functools
from collections.abc import Callable
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from jaxmask._core.branching import only_if
from jaxmask._core.checks import check_choice
from jaxmask._core.precision import matmul, power_of_two_below, safe_divide, safe_sqrt
from jaxmask._core.sharding import vary_alike
from jaxmask._core.sums import sum_over

Metric = Literal["euclidean", "sqeuclidean", "manhattan", "cosine"]
METRICS = get_args(Metric)

# The Gram formula is trusted while it loses at most five bits to cancellation.
_CANCELLATION = 2.0**-5
# Up to this many features, or this many differences in all, the direct sum is the faster too.
_FEW_FEATURES = 8
_FEW_DIFFERENCES = 2**16
# The largest coordinate is scaled to about this, so that no square overflows or underflows.
_WORKING_SIZE = 2.0**20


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
    that `[i, j]` and `[j, i]` will get equal cotangents, which saves a transpose.
    """
    check_choice("metric", metric, METRICS)
    if y is None:
        off_diagonal = ~jnp.eye(len(x), dtype=bool)
        needed = off_diagonal if needed is None else needed & off_diagonal
    (x, y), unit = prepared(metric, weights, x, y)
    kind = "sqeuclidean" if metric == "cosine" else metric
    result = _distances(kind, symmetric, *vary_alike(x, y, weights, needed))
    if metric == "cosine":
        return _only(_from_chords(result, x, x if y is None else y), needed)
    return result * unit * unit if metric == "sqeuclidean" else result * unit


def blocks_of_distances(
    x: Float[Array, "n d"], metric: Metric, weights: Array | None
) -> Callable[[Array | slice], Callable[[Array], Array]]:
    """A function whose `(columns)(rows)` is a block of the distances within `x`.

    For a loop over a few rows at a time, with all that does not depend on them done before it.
    """
    (x, _), unit = prepared(metric, weights, x)

    def to(columns: Array | slice) -> Callable[[Array], Array]:
        others = x[columns]
        by_feature = others.T

        def block(rows: Array) -> Array:
            total = _direct_sum(x[rows].T, by_feature, weights, metric)
            if metric == "cosine":
                return _from_chords(total, x[rows], others)
            total = jnp.sqrt(total) if metric == "euclidean" else total
            return total * unit * unit if metric == "sqeuclidean" else total * unit

        return block

    return to


def prepared(
    metric: Metric, weights: Array | None, x: Array, y: Array | None = None
) -> tuple[tuple[Array, Array | None], Array | float]:
    """The points at a size whose squares are safe, and the unit that they are then in."""
    if metric == "cosine":
        return jax.tree.map(lambda points: unit_rows(points, weights), (x, y)), 1.0
    sizes = [jnp.abs(each) for each in (x, y) if each is not None]
    largest = [jnp.where(size < jnp.inf, size, 0).max(initial=0) for size in sizes]
    unit = power_of_two_below(functools.reduce(jnp.maximum, largest)) / _WORKING_SIZE
    return jax.tree.map(lambda points: points * (1 / unit), (x, y)), unit


def unit_rows(x: Float[Array, "n d"], weights: Array | None = None) -> Float[Array, "n d"]:
    """Each row divided by its length. A row of zeros stays zero, with a zero gradient."""
    x = x * (1 / power_of_two_below(jnp.abs(x).max(1, keepdims=True, initial=0)))
    length = safe_sqrt(_weighted(x * x, weights).sum(1, keepdims=True))
    return x * safe_divide(jnp.ones_like(length), length)


def _direct_sum(
    x_by_feature: Float[Array, "d n"],
    y_by_feature: Float[Array, "d m"],
    weights: Array | None,
    metric: Metric,
) -> Float[Array, "n m"]:
    """Each pair's weighted sum of absolute or squared differences."""
    power = _power(metric)

    def term(x: Array, y: Array, *weight: Array) -> Array:
        return functools.reduce(jnp.multiply, weight, power(x[:, None] - y[None, :]))

    return sum_over(term, x_by_feature, y_by_feature, *jax.tree.leaves(weights))


def _from_chords(squared_chords: Array, x: Array, y: Array) -> Array:
    """Cosine distances between unit or zero rows. `1 - cos` would lose the small ones."""
    x_zero, y_zero = ((each == 0).all(1).astype(x.dtype) for each in (x, y))
    return (squared_chords + x_zero[:, None] + y_zero[None, :]) / 2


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
    others = x if y is None else y

    def finish(total: Array) -> Array:
        total = _only(total, needed)
        return safe_sqrt(total) if metric == "euclidean" else total

    def direct() -> Array:
        return finish(_direct_sum(x.T, others.T, weights, metric))

    few = x.shape[1] <= _FEW_FEATURES or x.size * len(others) <= _FEW_DIFFERENCES
    if metric == "manhattan" or few:
        result, cancelled = direct(), None
    else:
        squares, lost = _gram_squares(*_centred(x, others), weights)
        cancelled = (lost if needed is None else lost & needed).any()
        result = only_if(cancelled, direct, lambda: finish(squares()))
    return result, (x, y, weights, needed, result, cancelled)


def _backward(metric: Metric, symmetric: bool, saved: Any, cotangent: Array) -> tuple[Any, ...]:
    x, y, weights, needed, result, cancelled = saved
    # `pull[i, j]` times the slope of one feature's term is that pair's share of the gradient.
    pull = _only(cotangent, needed)
    if metric != "manhattan":
        pull = safe_divide(pull, result) if metric == "euclidean" else 2 * pull

    if y is None:
        pull = 2 * pull if symmetric else pull + pull.T
    others = x if y is None else y

    def direct() -> tuple[Array, Array | None]:
        slope = _sign if metric == "manhattan" else jnp.positive
        if y is None:
            return _pulled(x, x, pull, slope), None
        return _pulled(x, y, pull.T, slope), _pulled(y, x, pull, slope)

    def by_matmul() -> tuple[Array, Array | None]:
        a, b = _centred(x, others)
        of_x = pull.sum(1)[:, None] * a - matmul(pull, b)
        return of_x, None if y is None else pull.sum(0)[:, None] * b - matmul(pull.T, a)

    gradients = direct() if cancelled is None else only_if(cancelled, direct, by_matmul)
    of_weights = None
    if weights is not None:
        of_weights = _pulled(others, x, pull, _power(metric)).sum(0)
        of_weights /= (1 if metric == "manhattan" else 2) * (2 if y is None else 1)
    return *jax.tree.map(lambda each: _weighted(each, weights), gradients), of_weights, None


_distances.defvjp(_forward, _backward)


def _gram_squares(x: Array, y: Array, weights: Array | None) -> tuple[Callable[[], Array], Array]:
    """Squared distances by the Gram formula, on demand, and where it cannot be trusted."""
    x_norms, y_norms = (_weighted(each * each, weights).sum(1) for each in (x, y))
    products = matmul(_weighted(x, weights), y.T)

    def norms() -> Array:
        return x_norms[:, None] + y_norms[None, :]

    return lambda: norms() - 2 * products, ~(2 * products <= (1 - _CANCELLATION) * norms())


def _pulled(points: Array, others: Array, pull: Array, fn: Callable[[Array], Array]) -> Array:
    """`sum(pull[j, i] * fn(points[i] - others[j]) for j)`, with the longer axis innermost."""
    if points.shape[1] >= min(len(points), 32):
        return sum_over(lambda y, w: w[:, None] * fn(points - y[None, :]), others, pull)
    by_feature = points.T
    return sum_over(lambda y, w: w[None, :] * fn(by_feature - y[:, None]), others, pull).T


def _centred(x: Array, y: Array) -> tuple[Array, Array]:
    centre = lax.stop_gradient(y.mean(0, keepdims=True))
    return x - centre, y - centre


def _power(metric: Metric) -> Callable[[Array], Array]:
    return jnp.abs if metric == "manhattan" else jnp.square


def _sign(x: Array) -> Array:
    """`jnp.sign` in half the instructions."""
    return jnp.where(x > 0, 1, jnp.where(x < 0, -1, x))


def _weighted(rows: Array, weights: Array | None) -> Array:
    return rows if weights is None else rows * weights[None, :]


def _only(matrix: Array, needed: Array | None) -> Array:
    return matrix if needed is None else jnp.where(needed, matrix, 0)
