"""The sum of a semidefinite matrix's principal minors of size k, with two derivatives.

That is the k-th elementary symmetric polynomial of its eigenvalues, and the coefficient of `z**k`
in `det(I + z * matrix)`. On the circle where that term is the largest, a Fourier sum gives it
without overflow or cancellation. Its derivatives are sums over the same circle, which divide by
no eigenvalue and no difference of two. Autodiff would do both.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Complex, Float

from jaxmask._core.derivatives import first_order_only
from jaxmask._core.precision import matmul

_BISECTIONS = 16


def radius(values: Float[Array, " r"], k: int) -> Array:
    """The factor on ascending eigenvalues with which their DPP has about `k` points."""

    def halve(step: Array, middle: Array) -> Array:
        scaled = ratios * jnp.exp(middle)
        too_many = jnp.sum(scaled / (1 + scaled)) > k - 0.5
        return middle + jnp.where(too_many, -step, step)

    # The k-th eigenvalue ends up between 1 / 2r and 2k.
    ratios, low, high = values / values[-k], -np.log(2 * len(values)), np.log(2 * k)
    steps = jnp.asarray((high - low) / 2.0 ** np.arange(2, _BISECTIONS + 2), values.dtype)
    start = ratios[-k] * float(low + high) / 2
    middle, _ = lax.scan(lambda middle, step: (halve(step, middle), None), start, steps)
    return jnp.exp(middle) / values[-k]


class Circle(NamedTuple):
    """The Fourier sum for a matrix, whose k-th largest eigenvalue must be positive.

    Attributes:
        shares: Each node's part of the sum.
        resolvents: `z / (1 + z * eigenvalue)` at each node.
    """

    log_sum: Array
    vectors: Float[Array, "r r"]
    shares: Complex[Array, " nodes"]
    resolvents: Complex[Array, "r nodes"]

    @classmethod
    def of(cls, values: Array, vectors: Array, k: int) -> "Circle":
        # More nodes than any other power is away from k; an odd number, so that none is a root.
        count = (max(k, len(values) - k) + 1) | 1
        factor, dtype = radius(values, k), np.result_type(values.dtype, np.complex64)
        turns = np.arange(count)
        nodes, phases = (
            jnp.asarray(np.exp(2j * np.pi * (power * turns % count) / count), dtype)
            for power in (1, -k)
        )
        scaled = factor * values
        out, into = ((each / (1 + scaled)).astype(dtype)[:, None] for each in (1, scaled))
        factors = out + into * nodes[None, :]
        terms = phases * factors.prod(0)
        log_sum = jnp.log1p(scaled).sum() - k * jnp.log(factor) + jnp.log(terms.mean().real)
        resolvents = factor.astype(dtype) * out * nodes[None, :] / factors
        return cls(log_sum, vectors, terms / terms.sum(), resolvents)

    @property
    def slopes(self) -> Float[Array, " r"]:
        """The gradient of `log_sum` in the eigenvalues."""
        return jnp.sum(self.resolvents * self.shares[None, :], 1).real


@jax.custom_jvp
def log_sum_of_minors(matrix: Array, circle: Circle) -> Array:
    """The value comes from `circle`, and the derivatives go to `matrix`."""
    return circle.log_sum


@log_sum_of_minors.defjvp
def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
    return log_sum_of_minors(*primals), jnp.sum(slope_of_minors(*primals) * tangents[0])


@jax.custom_jvp
def slope_of_minors(matrix: Array, circle: Circle) -> Float[Array, "r r"]:
    """The gradient of `log_sum_of_minors`."""
    return matmul(circle.vectors * circle.slopes[None, :], circle.vectors.T)


@slope_of_minors.defjvp
def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
    matrix, circle = primals
    first_order_only("dpp_marginals", lambda x: x)(matrix)
    vectors, resolvents, slopes = circle.vectors, circle.resolvents, circle.slopes
    pairs = matmul(resolvents * circle.shares[None, :], resolvents.T).real
    turned = matmul(vectors.T, matmul(tangents[0], vectors))
    moved = jnp.diagonal(turned)
    change = jnp.diag(matmul(pairs, moved) - slopes * jnp.sum(slopes * moved)) - pairs * turned
    return slope_of_minors(*primals), matmul(vectors, matmul(change, vectors.T))
