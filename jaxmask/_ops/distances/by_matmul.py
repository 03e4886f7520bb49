"""Squared distances by the Gram formula `|x|² + |y|² - 2 x·y`, and whether to trust it.

It is a matmul, and cancels for points that are close beside their distance from the origin. So the
origin is moved into the points' midst.
"""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from jaxmask._core.directions import weighted
from jaxmask._core.dispatch import by_platform
from jaxmask._core.precision import matmul
from jaxmask._ops.distances.points import Points

# The formula is trusted while it loses at most five bits to cancellation.
VALUE = 2.0**-5
# The gradient subtracts the points, not their squares, and so loses half the bits.
GRADIENT = VALUE**2


def products(x: Points, y: Points, weights: Array | None) -> Float[Array, "n m"]:
    return matmul(weighted(x.centred, weights), y.centred.T)


def squared_distances(products: Array, x: Points, y: Points) -> Float[Array, "n m"]:
    return (x.norms[:, None] - products) + (y.norms[None, :] - products)


def is_trusted(
    share: float, squares: Array, x: Points, y: Points, floor: Array | None
) -> Bool[Array, "n m"]:
    """For the `VALUE` or the `GRADIENT`. A square needs no more digits than `floor` has."""
    info = jnp.finfo(squares.dtype)
    least = info.tiny / info.eps - (0 if floor is None else floor)
    return squares > (share * x.norms[:, None] + least / 2) + (share * y.norms[None, :] + least / 2)


def is_always_trusted(x: Points, y: Points, floor: Array) -> Bool[Array, ""]:
    """Whether the value is trusted for any pair of points this long, even for equal ones."""
    info = jnp.finfo(floor.dtype)
    longest = (floor - info.tiny / info.eps) / (2 * VALUE)
    return (x.norms < longest).all() & (y.norms < longest).all()


def gradient_of_first(
    coefficients: Float[Array, "n m"], row_sums: Array, x: Points, y: Points
) -> Float[Array, "n d"]:
    """`sum(coefficients[i, j] * (x[i] - y[j]))` over `j`."""
    return row_sums[:, None] * x.centred - matmul(coefficients, y.centred)


def gradient_of_second(
    coefficients: Float[Array, "n m"], x_transposed: Float[Array, "d n"], y: Points
) -> Float[Array, "d m"]:
    """Its negative over `i`, feature by feature, so that the large matrix is not transposed."""

    def apart() -> tuple[Array, Array]:
        return matmul(x_transposed, coefficients), coefficients.sum(0, keepdims=True)

    def together() -> tuple[Array, Array]:
        """A CPU can take longer to sum the columns of a wide matrix than to multiply it."""
        both = matmul(jnp.pad(x_transposed, ((0, 1), (0, 0)), constant_values=1), coefficients)
        return both[:-1], both[-1:]

    products, column_sums = by_platform({"cpu": together}, apart)
    return column_sums * jnp.asarray(y.transposed) - products
