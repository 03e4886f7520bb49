"""What a determinant and its gradient need to know of a matrix that may be singular."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxmask._core.branching import only_if
from jaxmask._core.precision import matmul
from jaxmask._diversity.cholesky import invert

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


def factor(matrix: Array, slack: float | None) -> Factored:
    """Factor by Cholesky, and by eigenvalues where that fails or cannot be told from noise.

    `slack` is how far below zero an eigenvalue may be, beside the largest. `None` is for a matrix
    known to be semidefinite.
    """
    diagonal = jnp.diagonal(matrix)
    diagonal = jnp.where(diagonal == 0, 1, jnp.abs(diagonal))
    log_det, inverse = invert(matrix)
    zeros = jnp.zeros_like(diagonal)
    regular = Factored(log_det, inverse, jnp.zeros_like(log_det), zeros)

    # Tolerances refer to the matrix scaled to a unit diagonal. The mean of its inverse's
    # eigenvalues, weighted by themselves, is close to the largest whenever that stands out.
    root = jnp.sqrt(diagonal)
    scaled = inverse * root[:, None] * root[None, :]
    noise = _NOISE * jnp.finfo(matrix.dtype).eps
    doubtful = ~(noise * jnp.sum(scaled * scaled) < jnp.sum(jnp.diagonal(inverse) * diagonal))

    def by_eigenvalues() -> Factored:
        singular = _factor_singular(matrix, root, noise, slack)
        return Factored(
            *(jnp.where(doubtful, *both) for both in zip(singular, regular, strict=True))
        )

    return only_if(doubtful, by_eigenvalues, lambda: regular)


def _factor_singular(matrix: Array, root: Array, noise: float, slack: float | None) -> Factored:
    vectors, values = lax.linalg.eigh(
        matrix / root[:, None] / root[None, :], symmetrize_input=False
    )
    vectors /= root[:, None]
    null = (values <= noise * values[-1]).at[0].set(True)
    others = jnp.where(null, 1, values)
    valid = jnp.isfinite(matrix).all()
    if slack is not None:
        valid &= values[0] >= -slack * values[-1]
    others = jnp.where(valid, others, jnp.nan)
    return Factored(
        log_det=jnp.log(others).sum() + 2 * jnp.log(root).sum(),
        inverse=matmul(
            vectors * (jnp.logical_not(null).astype(root.dtype) / others)[None, :], vectors.T
        ),
        nullity=null.astype(root.dtype).sum(),
        null_vector=vectors[:, 0],
    )
