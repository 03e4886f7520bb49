"""A semidefinite matrix's eigenvalues, which of them are rounding errors, and their entropy."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxmask._core.derivatives import custom_vjp, first_order_only
from jaxmask._core.precision import matmul, safe_divide
from jaxmask._ops.eigh import eigenvectors


class Spectrum(NamedTuple):
    """The eigenvalues, and the size of the diagonal entries that each one's vector meets.

    An entry errs in proportion to the diagonal, so small features keep their small eigenvalues.
    """

    values: Float[Array, " n"]
    sizes: Float[Array, " n"]

    def noise(self, entry_error: float, sample_eps: float) -> Float[Array, " n"]:
        """How far rounding may have moved each eigenvalue of the matrix.

        Args:
            entry_error: The relative error of the matrix's entries.
            sample_eps: The rounding unit of the samples, which moves a zero by its square.
        """
        values, sizes = lax.stop_gradient(self)
        # Many zeros spread further than one. Those that fell below zero show how far.
        measured = -2 * safe_divide(values, sizes).min()
        noise = sizes * jnp.maximum(entry_error, measured)
        return jnp.maximum(noise, (4 * sample_eps) ** 2 * values.sum())

    def blur(self) -> Float[Array, " n"]:
        """How far the solver may have moved them: it mixes those far below the largest."""
        values = jnp.abs(lax.stop_gradient(self.values))
        error = jnp.finfo(values.dtype).eps * values.max() / 4  # as measured with LAPACK
        return error * safe_divide(error, jnp.maximum(values, error))


def _eigenpairs(amid: int, matrix: Array) -> tuple[Spectrum, Array]:
    """The solver's values err beside the largest; Rayleigh quotients only beside the entries."""
    vectors = eigenvectors(matrix, amid=amid)
    values = jnp.sum(vectors * matmul(matrix, vectors), 0)
    return Spectrum(values, matmul(jnp.diagonal(matrix), vectors * vectors)), vectors


def _backward(amid: int, vectors: Array, cotangent: Spectrum) -> tuple[Any]:
    """Autodiff would go through the eigenvectors, whose derivative is infinite at a repeat."""
    return (matmul(vectors * cotangent.values[None, :], vectors.T),)


def _forward(amid: int, matrix: Array) -> tuple[Spectrum, Array]:
    return first_order_only("vendi_score", functools.partial(_eigenpairs, amid))(matrix)


# `spectrum(amid, matrix)`, where `amid` is how many multiply-adds it took to make the matrix.
spectrum = custom_vjp(_forward, _backward, static=1)


def renyi_entropy(values: Array, real: Array, order: Array) -> Array:
    """The entropy of the shares of the `real` values."""
    eps = jnp.finfo(values.dtype).eps
    values = safe_divide(values, lax.stop_gradient(values.max()))
    # A zero eigenvalue that grew would still take its share from the others.
    total = jnp.where(real, values, values - lax.stop_gradient(values)).sum()
    share = jnp.where(real, safe_divide(values, total), 0)
    log_share = jnp.log(jnp.where(real, share, 1))

    # At order 1 the formula is 0 / 0. Nearby, it is a series in the cumulants of `log_share`.
    near_one, infinite = jnp.abs(order - 1) < eps**0.2 / 2, jnp.isposinf(order)
    step = jnp.where(near_one, order - 1, 0)
    mean = jnp.sum(share * log_share)
    m2, m3, m4 = (jnp.sum(share * (log_share - mean) ** power) for power in (2, 3, 4))
    series = -(mean + step * (m2 / 2 + step * (m3 / 6 + step * (m4 - 3 * m2**2) / 24)))

    order = jnp.where(near_one | infinite, 2, order)
    largest = log_share[values.argmax()]
    powers = jnp.where(real, jnp.exp(order * jnp.where(real, log_share - largest, 0)), 0)
    formula = (order * largest + jnp.log(jnp.where(real.any(), powers.sum(), 1))) / (1 - order)
    return jnp.where(near_one, series, jnp.where(infinite, -largest, formula))
