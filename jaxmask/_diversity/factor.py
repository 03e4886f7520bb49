"""What a determinant and its gradient need to know of a matrix that may be singular."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxmask._core.branching import only_if
from jaxmask._core.precision import matmul, nan_unless
from jaxmask._diversity.cholesky import diagonal, invert

# With a unit diagonal, an eigenvalue within this many roundings of zero is taken for zero.
_NOISE = 8


class Factored(NamedTuple):
    """A symmetric matrix, described as if its zero eigenvalues were not there.

    Attributes:
        log_det: NaN if the matrix is indefinite.
        inverse: The gradient of `log_det`.
        nullity: How many zero eigenvalues there are, as a float.
        null_vector: If there is one, `exp(log_det) * outer(v, v)` is the adjugate.
    """

    log_det: Array
    inverse: Float[Array, "n n"]
    nullity: Array
    null_vector: Float[Array, " n"]


def factor_regular(matrix: Array) -> tuple[Factored, Array]:
    """Factor by Cholesky, and say whether that failed or cannot be told from noise."""
    log_det, inverse = invert(matrix)
    sizes = diagonal(matrix)
    # Tolerances refer to the matrix scaled to a unit diagonal. The mean of its inverse's
    # eigenvalues, weighted by themselves, is close to the largest whenever that stands out.
    squares = (inverse * sizes[:, None]) * (inverse * sizes[None, :])
    noise = _NOISE * jnp.finfo(matrix.dtype).eps
    doubtful = ~(noise * squares.sum() < jnp.sum(diagonal(inverse) * sizes))
    return Factored(log_det, inverse, jnp.zeros_like(log_det), jnp.zeros_like(sizes)), doubtful


def settle(matrix: Array, regular: Factored, doubtful: Array, slack: float | None) -> Factored:
    """Replace a doubtful factorisation with one by eigenvalues.

    `slack` is how far below zero an eigenvalue may be, beside the largest. `None` is for a matrix
    known to be semidefinite.
    """

    return only_if(doubtful, lambda: _by_eigenvalues(matrix, doubtful, slack), lambda: regular)


def _by_eigenvalues(matrix: Array, singular: Array, slack: float | None) -> Factored:
    sizes = jnp.abs(diagonal(matrix))
    scales = lax.rsqrt(jnp.where(sizes == 0, 1, sizes))
    scaled = matrix * scales[:, None] * scales[None, :]
    vectors, values = lax.linalg.eigh(scaled, symmetrize_input=False)
    # Under `vmap`, a sound matrix comes here too if another in its batch is singular.
    floor = _NOISE * jnp.finfo(matrix.dtype).eps * values[-1]
    null = (values <= 0) | singular & (values <= jnp.maximum(floor, values[0]))
    valid = jnp.isfinite(matrix).all()
    if slack is not None:
        valid &= values[0] >= -slack * values[-1]
    others = nan_unless(valid, jnp.where(null, 1, values))
    null = null.astype(matrix.dtype)
    root = vectors * scales[:, None] * ((1 - null) * lax.rsqrt(others))[None, :]
    return Factored(
        log_det=jnp.log(others).sum() - 2 * jnp.log(scales).sum(),
        inverse=matmul(root, root.T),
        nullity=null.sum(),
        null_vector=vectors[:, 0] * scales,
    )
