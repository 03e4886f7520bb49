"""Squared distances by the Gram formula `|x|² + |y|² - 2 x·y`, and whether to trust it.

It is a matmul, and cancels for points that are close beside their distance from the origin. So the
origin is moved into the points' midst.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxmask._core.directions import weighted
from jaxmask._core.precision import matmul, power_of_two_below
from jaxmask._ops.reduce import any_of

# The formula is trusted while it loses at most five bits to cancellation.
_CANCELLATION = 2.0**-5


class Centred(NamedTuple):
    """Points less their centre, and their squared lengths: infinite if a sum might overflow."""

    points: Float[Array, "n d"]
    norms: Float[Array, " n"]

    @classmethod
    def of(cls, points: Array, centre: Array, weights: Array | None) -> "Centred":
        points = points - centre
        norms = (weighted(points, weights) * points).sum(1)
        return cls(points, jnp.where(norms > jnp.finfo(norms.dtype).max / 8, jnp.inf, norms))


def centre_of(points: Array) -> Float[Array, "1 d"]:
    """Near the mean, but a few coarse steps from the first point, so that integers stay exact."""
    points = lax.stop_gradient(points)
    offsets = points - points[:1]
    step = power_of_two_below(jnp.abs(offsets).max(0, keepdims=True, initial=0)) / 8
    return points[:1] + step * jnp.round(offsets.mean(0, keepdims=True) / step)


def squared_distances(
    x: Centred, y: Centred, weights: Array | None, only: Callable[[Array], Array]
) -> tuple[Callable[[], Array], Array, Array]:
    """The squares, on demand; whether they are in doubt; and whether their gradients would be.

    `only` zeroes the pairs that do not matter.
    """
    products = matmul(weighted(x.points, weights), y.points.T)
    info = jnp.finfo(products.dtype)

    def squares() -> Array:
        return (x.norms[:, None] - products) + (y.norms[None, :] - products)

    def cancels(share: float) -> Array:
        norms = x.norms[:, None] + y.norms[None, :]
        margin = (1 - share) * norms - 2 * products
        return only(~((margin > info.tiny / info.eps) & (margin < jnp.inf)))

    # The gradient subtracts the points, not their squares, and so loses half the bits.
    doubtful, gradient_doubtful = any_of(cancels(_CANCELLATION), cancels(_CANCELLATION**2))
    return squares, doubtful, gradient_doubtful


def gradients(
    coefficients: Float[Array, "n m"], x: Array, y: Array, centre: Array
) -> tuple[Float[Array, "n d"], Float[Array, "m d"]]:
    """`sum(coefficients[i, j] * (x[i] - y[j]))` over `j`, and its negative over `i`."""
    x, y = x - centre, y - centre
    grad_x = coefficients.sum(1)[:, None] * x - matmul(coefficients, y)
    # Feature by feature, so that the small matrices are transposed and not the large one.
    return grad_x, (coefficients.sum(0)[None, :] * y.T - matmul(x.T, coefficients)).T
