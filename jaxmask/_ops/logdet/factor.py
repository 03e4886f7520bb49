"""What a determinant and its gradient need to know of a matrix that may be singular."""

from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxmask._core.branching import only_if
from jaxmask._core.dispatch import Implementation, Operation
from jaxmask._core.precision import matmul, nan_unless
from jaxmask._ops.logdet import cpu, reference, xla
from jaxmask._ops.logdet.xla import diagonal

INVERT = Operation(
    "invert",
    reference.invert,
    xla=Implementation(xla.invert),
    cpu=Implementation(cpu.invert, "cpu"),
)

# These refer to the matrix scaled to a unit diagonal. An eigenvalue below the first amplifies
# rounding errors too much to trust the result. One within the second's roundings of zero is zero.
TRUSTED_EIGENVALUE = 2.0**-7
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

    @classmethod
    def regular(cls, log_det: Array, inverse: Array) -> "Factored":
        return cls(log_det, inverse, jnp.zeros_like(log_det), jnp.zeros_like(inverse[0]))


def factor_or_doubt(
    matrix: Float[Array, "n n"], floor: Array | float = TRUSTED_EIGENVALUE, *, is_rare: bool = False
) -> tuple[Factored, Array]:
    """Factor a matrix with no eigenvalue under about `floor`, or give zeros and say so.

    `is_rare` is for a path that is seldom taken, and should be quick to compile and not to run.
    """
    invert = xla.invert if is_rare else INVERT
    regular, doubtful = _by_cholesky(lax.stop_gradient(matrix), floor, invert)
    return jax.tree.map(lambda each: jnp.where(doubtful, 0, each), regular), doubtful


def factor(matrix: Float[Array, "n n"], slack: float | None = None) -> Factored:
    """Factor any matrix, by its eigenvalues if Cholesky fails or cannot be told from noise.

    `slack` is how far below zero an eigenvalue may be, beside the largest. `None` is for a matrix
    known to be semidefinite.
    """
    return refactor_if(*factor_regular(matrix), matrix, slack)


def factor_regular(matrix: Float[Array, "n n"]) -> tuple[Factored, Array]:
    """The first step of `factor`: by Cholesky, and whether the matrix is singular to it."""
    return _by_cholesky(lax.stop_gradient(matrix), _NOISE * float(jnp.finfo(matrix.dtype).eps))


def refactor_if(
    regular: Factored, singular: Array, matrix: Array, slack: float | None = None
) -> Factored:
    """The second step of `factor`."""

    def by_eigenvalues() -> Factored:
        # Under `vmap`, a sound matrix comes here too if another in its batch is singular.
        pair = _by_eigenvalues(lax.stop_gradient(matrix), slack), regular
        return jax.tree.map(lambda *each: jnp.where(singular, *each), *pair)

    return only_if(singular, by_eigenvalues, lambda: regular)


def _by_cholesky(
    matrix: Array, floor: Array | float, invert: Callable[..., tuple[Array, Array]] = INVERT
) -> tuple[Factored, Array]:
    """The factors, and whether they failed or the smallest eigenvalue is about `floor` or less."""
    chex.assert_shape(matrix, (len(matrix), len(matrix)))
    log_det, inverse = invert(matrix)
    sizes = diagonal(matrix)
    # The mean of the inverse's eigenvalues, weighted by themselves, is close to the largest
    # whenever that stands out.
    squares = (inverse * sizes[:, None]) * (inverse * sizes[None, :])
    doubtful = ~(floor * squares.sum() < jnp.sum(diagonal(inverse) * sizes))
    return Factored.regular(log_det, inverse), doubtful


def _by_eigenvalues(matrix: Array, slack: float | None) -> Factored:
    sizes = jnp.abs(diagonal(matrix))
    scales = lax.rsqrt(jnp.where(sizes == 0, 1, sizes))
    scaled = matrix * scales[:, None] * scales[None, :]
    vectors, values = lax.linalg.eigh(scaled, symmetrize_input=False)
    null = values <= jnp.maximum(_NOISE * jnp.finfo(matrix.dtype).eps * values[-1], values[0])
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
