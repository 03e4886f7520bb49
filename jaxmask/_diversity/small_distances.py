"""The distances within a small set and their gradients, with no loop of unknown length.

`_ops/distances` decides for itself how to keep close pairs accurate. Here the caller decides, once
for the whole determinant.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from jaxmask._core.batching import as_batch
from jaxmask._core.branching import only_if
from jaxmask._core.directions import weighted
from jaxmask._core.precision import matmul, power_of_two_below, safe_divide, sign
from jaxmask._ops.distances import Metric
from jaxmask._ops.logdet import diagonal
from jaxmask._ops.reduce import sum_over

# The Gram formula is trusted while it loses at most five bits to cancellation.
_CANCELLATION = 2.0**-5
# Up to this many points, a second branch costs more than it can save.
_ONE_BRANCH = 64


class Distances(NamedTuple):
    """`pull_back` takes a symmetric cotangent to the gradients in the points and the weights."""

    matrix: Float[Array, "n n"]
    pull_back: Callable[..., tuple[Array, Array | None]]


def apart(
    metric: Metric, x: Array, weights: Array | None, counts: Bool[Array, " n"], margin: float
) -> tuple[Distances, Bool[Array, "*pairs"]]:
    """Distances for points that are apart, and flags if some are not, of those that count."""

    def needed() -> Array:  # a function, as `norms` is, so that no branch is handed another matrix
        return counts[:, None] & counts[None, :] & ~jnp.eye(len(x), dtype=bool)

    if metric == "manhattan":
        matrix = _over_features(lambda gap, _: jnp.abs(gap), x, weights)

        def of_differences(cotangent: Array) -> tuple[Array, Array | None]:
            return _over_points(lambda gap, _: sign(gap), 1, x, weights, cotangent, matrix)

        return Distances(matrix, of_differences), needed() & (matrix == 0)

    centred = x - x[:1]
    products = matmul(weighted(centred, weights), centred.T)
    lengths, info = diagonal(products), jnp.finfo(x.dtype)

    def norms() -> Array:
        return lengths[:, None] + lengths[None, :]

    def cancels(share: float) -> Array:
        least = jnp.maximum(share / margin * norms(), info.tiny / info.eps)
        return needed() & ~(norms() - 2 * products > least)

    def from_squares(squares: Array) -> Array:
        return jnp.sqrt(squares) if metric == "euclidean" else squares

    def by_products() -> Array:
        # The zeros show a point that is not finite.
        return from_squares(jnp.where(needed(), norms() - 2 * products, 0 * norms()))

    def by_differences() -> Array:
        return from_squares(_over_features(lambda gap, _: gap * gap, x, weights))

    if len(x) <= _ONE_BRANCH:
        matrix, doubts = by_products(), cancels(_CANCELLATION)
    else:
        # Clusters need differences only here, and not the whole careful route. The gradient
        # subtracts the points, not their squares, and so loses half the bits.
        marked = jnp.where(cancels(_CANCELLATION), -jnp.inf, by_products())
        matrix, doubts = only_if(
            ~(marked.sum() >= 0),  # a sum is a CPU's fastest reduction
            lambda: (by_differences(), cancels(_CANCELLATION**2).sum(dtype=x.dtype) > 0),
            lambda: (marked, jnp.bool(False)),
        )

    def of_products(cotangent: Array) -> tuple[Array, Array | None]:
        pulls = 2 * cotangent / matrix if metric == "euclidean" else 4 * cotangent
        pulls = jnp.where(needed(), pulls, 0)
        laplacian = jnp.where(jnp.eye(len(x), dtype=bool), pulls.sum(1, keepdims=True), -pulls)
        grad_x = matmul(laplacian, centred)
        return weighted(grad_x, weights), None if weights is None else (grad_x * centred).sum(0) / 2

    return Distances(matrix, of_products), doubts


def euclidean(x: Array, weights: Array | None, scale: Array) -> Distances:
    """From differences, so that any distance that matters at this `scale` keeps its digits."""
    # No one unit keeps every square in range. So each pair is measured in a small unit above the
    # diagonal, and in a large one below it.
    bits = jnp.finfo(x.dtype).maxexp // 32
    unit = jnp.clip(power_of_two_below(scale), 2.0 ** (-12 * bits), 2.0 ** (12 * bits))
    small, large = unit * 2.0 ** (-19 * bits), unit * 2.0 ** (9 * bits)
    above = lax.iota(jnp.int32, len(x))[:, None] < lax.iota(jnp.int32, len(x))[None, :]
    factors = jnp.where(above, 1 / small, 1 / large)
    squares = _over_features(lambda gap, factors: jnp.square(gap * factors), x, weights, factors)
    fine, coarse = jnp.where(above, squares, squares.T), jnp.where(above, squares.T, squares)
    fits = fine < jnp.inf
    matrix = jnp.sqrt(jnp.where(fits, fine, coarse)) * jnp.where(fits, small, large)

    def pull_back(cotangent: Array, *pushes: Array) -> tuple[Array, Array | None]:
        inverse = safe_divide(jnp.full_like(matrix, 2), matrix)
        return _over_points(jnp.multiply, 2, x, weights, cotangent, inverse, *pushes)

    return Distances(matrix, pull_back)


def _over_features(
    term: Callable[[Array, Any], Array], x: Array, weights: Array | None, per_pair: Any = None
) -> Float[Array, "n n"]:
    def one_feature(per_pair: Any, feature: Array, weight: Array | None) -> Array:
        terms = term(feature[:, None] - feature[None, :], per_pair)
        if weight is None:
            return terms
        # A term that has overflowed may have weight 0, but a point that is not finite must show.
        return jnp.where(weight == 0, 0 * feature[None], weight * terms)

    return _sum_over(one_feature, per_pair, x.T, weights)


def _over_points(
    slope: Callable[[Array, Array], Array],
    power: int,
    x: Array,
    weights: Array | None,
    cotangent: Array,
    per_pair: Array,
    *pushes: Array,
) -> tuple[Array, Array | None]:
    """`slope` takes half a difference, which cannot overflow, to the distance's derivative.

    `pushes` are two matrices, to add the first's transpose times the second in the same pass.
    """

    def of_point(halves: Array, point: Array, cotangent: Array, per_pair: Array) -> Array:
        return 2 * cotangent[:, None] * slope(halves - point[None, :], per_pair[:, None])

    def of_weights(halves: Array, point: Array, *rest: Array) -> Array:
        return of_point(halves, point, *rest) * (halves - point[None, :]) / power

    def with_push(shared: tuple[Array, Any], *rest: Array) -> Array:
        pull = weighted(of_point(shared[0], *rest[:3]), shared[1])
        return pull + rest[3][:, None] * rest[4][None, :] if pushes else pull

    halves, operands = x / 2, (x / 2, cotangent, per_pair)
    grad_x = _sum_over(with_push, (halves, weights), *operands, *pushes)
    return grad_x, None if weights is None else _sum_over(of_weights, halves, *operands).sum(0)


def _sum_over(term: Callable[..., Array], shared: Any, *operands: Any) -> Array:
    """`sum_over`, with a schedule chosen for the whole batch of any `vmap`."""

    def of_batch(problems: tuple[Any, Any]) -> Array:
        rows, structure = jax.tree.flatten(problems[1])

        def terms(*rows: Array) -> Array:
            return jax.vmap(term)(problems[0], *structure.unflatten(rows))

        return sum_over(terms, *(each.swapaxes(0, 1) for each in rows))

    return as_batch(of_batch, (shared, operands))
