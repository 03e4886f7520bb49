"""The likelihood matrix of a determinantal point process, scaled to fit its dtype.

Qualities may differ by more than any dtype can hold in one matrix. So they are measured from a
*level*, that of the last sample that there is room for. Those far above it are certain to be drawn,
and lowering them to a ceiling changes nothing but a factor, as long as they stay certain.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jaxmask._core.branching import only_if
from jaxmask._core.directions import unit_rows
from jaxmask._core.precision import all_finite, matmul, nan_unless
from jaxmask._diversity.conditioning import conditional_similarity, noise_of, projector
from jaxmask._diversity.ensemble import Ensemble
from jaxmask._ops.gram import gram, map_rows
from jaxmask._ops.logdet import INVERT, diagonal

# As a power of the rounding unit, the inverse of the ceiling, and how uncertain a sample may be
# once it is lowered to that.
_CEILING = 0.3


class Process(NamedTuple):
    """`L / exp(2 * level)`, or in the dual the features' Gram matrix, with the same eigenvalues.

    Attributes:
        scales: What is left of each quality.
        excess: By how much each log quality was lowered.
        size: The trace, with no sample counted for more than the level.
        squares: The kernel matrix's diagonal, less what the given samples explain.
        similarity: That whole matrix, except in the dual.
        projector: In the dual, what takes the given samples' span out of a direction.
    """

    samples: Ensemble
    matrix: Float[Array, "r r"]
    scales: Float[Array, " n"]
    level: Array
    excess: Float[Array, " n"]
    size: Array
    squares: Float[Array, " n"]
    similarity: Float[Array, "n n"] | None
    projector: Float[Array, "d d"] | None

    @classmethod
    def of(cls, samples: Ensemble, k: int | None) -> "Process":
        if samples.has_dual:
            return cls._dual(samples, k)
        matrix = _checked_similarity(samples)
        if samples.given:
            matrix, squares = conditional_similarity(samples, matrix)
        else:
            squares = diagonal(matrix)
        scales, level, excess, size = _levelled(samples, squares, k, largest_size(samples))
        scaled = scales[:, None] * matrix * scales[None, :]
        return cls(samples, scaled, scales, level, excess, size, squares, matrix, None)

    @classmethod
    def _dual(cls, samples: Ensemble, k: int | None) -> "Process":
        if samples.given:
            basis = projector(samples)
            squares = _over_rows(samples, lambda rows: jnp.square(matmul(rows, basis)).sum(1))
            squares, room = jnp.where(squares <= noise_of(samples), 0, squares), rank_of(basis)
        else:
            squares = map_rows(lambda rows: jnp.sign(jnp.abs(rows).max(1)), samples.x).astype(
                samples.dtype
            )
            basis, room = None, samples.x.shape[1]
        scales, level, excess, size = _levelled(samples, squares, k, room)
        matrix = gram(samples.x[samples.given :], scales, normalise=True)
        matrix = matrix if basis is None else matmul(basis, matmul(matrix, basis))
        return cls(samples, matrix, scales, level, excess, size, squares, None, basis)

    @property
    def eps(self) -> float:
        return float(jnp.finfo(self.matrix.dtype).eps)

    def eigenpairs(self, k: int | None) -> tuple[Array, Array, Bool[Array, ""]]:
        """Ascending, with zeros for noise; and whether `k` of them are real, or else made 1."""
        matrix = lax.stop_gradient(self.matrix)
        vectors, values = lax.linalg.eigh(matrix, symmetrize_input=False)
        noise = jnp.maximum(8 * self.eps * jnp.maximum(values[-1], self.size), -2 * values[0])
        # Rounding a matrix moves a zero eigenvalue in proportion; rounding samples, by the square.
        rounding = 4 * self.samples.rounding
        moved = self.size * rounding**2 if self.samples.slack is None else self.size**0.5 * rounding
        values = jnp.where(values <= noise, 0, values)
        has_rank = jnp.bool(True) if k is None else ~(values[-k] <= moved)
        return jnp.where(has_rank, values, 1), vectors, has_rank

    def log_qualities(self) -> tuple[Float[Array, " n"], Bool[Array, " n"]]:
        """They are 0 for the samples that add no volume, which the second result marks."""
        given, scores = self.samples.given, self.samples.log_quality
        quality, scores = self.samples.quality[given:], 0 if scores is None else scores[given:]
        is_zero = (quality == 0) | (self.squares == 0)
        return jnp.log(jnp.where(is_zero, 1, quality)) + scores, is_zero

    def similarity_among(self, rows: Int[Array, " m"]) -> Float[Array, "m m"]:
        if self.similarity is not None:
            return self.similarity[rows[:, None], rows[None, :]]
        directions = unit_rows(self.samples.x[self.samples.given + rows].astype(self.matrix.dtype))
        directions = directions if self.projector is None else matmul(directions, self.projector)
        return matmul(directions, directions.T)

    def features_times(self, right: Float[Array, "d m"], dtype: np.dtype) -> Float[Array, "n m"]:
        """In the dual, `A @ right`, where `matrix` is `A.T @ A`."""
        right = right if self.projector is None else matmul(self.projector, right)

        def of_slab(rows: Array, scales: Array) -> Array:
            return (matmul(rows, right) * scales[:, None]).astype(dtype)

        return _over_rows(self.samples, of_slab, self.scales)

    def marginals(self, slope: Float[Array, "r r"]) -> Float[Array, " n"]:
        """Each sample's probability, from the gradient of the log normaliser in `matrix`."""
        if not self.samples.has_dual:
            return jnp.sum(self.matrix * slope, 1)
        if self.projector is not None:
            slope = matmul(self.projector, matmul(slope, self.projector))
        forms = _over_rows(self.samples, lambda rows: jnp.sum(matmul(rows, slope) * rows, 1))
        return self.scales * self.scales * forms

    def has_faint_samples(self) -> Bool[Array, ""]:
        """Whether any are so far below the level that the matrix's rank may not show them."""
        logs, is_zero = self.log_qualities()
        is_faint = jnp.square(self.scales) * self.squares < self.eps ** (2 * _CEILING)
        return (is_faint & ~is_zero & ~jnp.isneginf(logs)).any()

    def are_certain(self, marginals: Callable[[], Array]) -> Bool[Array, ""]:
        """Whether the samples that were lowered are still certain to be drawn."""
        lowered = self.excess > 0

        def check() -> Array:
            return (~lowered | (marginals() > 1 - self.eps**_CEILING)).all()

        return only_if(lowered.any(), check, lambda: jnp.bool(True))


def largest_size(samples: Ensemble) -> int:
    """No larger subset has a volume."""
    count = len(samples) - samples.given
    return min(count, samples.x.shape[1]) if samples.is_cosine else count


def _checked_similarity(samples: Ensemble) -> Array:
    """The kernel matrix, or NaN if a sample is not finite or the user's matrix is indefinite."""
    similarity, valid = samples.similarity(), all_finite(samples.x)
    if samples.slack is not None:
        constant = lax.stop_gradient(similarity)
        # No eigenvalue is above the largest sum of a row.
        largest = jnp.abs(constant).sum(1).max()
        shift = samples.slack * largest + jnp.finfo(constant.dtype).tiny ** 0.5
        valid &= ~jnp.isnan(INVERT(constant + shift * jnp.eye(len(constant), dtype=shift.dtype))[0])
    return nan_unless(valid, similarity)


def _levelled(
    samples: Ensemble, squares: Array, k: int | None, room: Array | int
) -> tuple[Array, Array, Array, Array]:
    """`scales`, `level`, `excess` and `size`, from the kernel matrix's diagonal and its rank."""
    quality = samples.quality[samples.given :] * (squares != 0).astype(squares.dtype)
    scores = 0 * quality if samples.log_quality is None else samples.log_quality[samples.given :]
    constants = lax.stop_gradient((quality, scores, jnp.abs(squares)))
    lengths = jnp.log(constants[0]) + constants[1] + jnp.log(constants[2]) / 2
    # A CPU sorts everything to find the top of anything but float32.
    top = lengths[lax.top_k(lengths.astype(jnp.float32), k or largest_size(samples))[1]]
    has_room = jnp.arange(len(top), dtype=top.dtype) < room
    level = jnp.where(has_room & ~jnp.isneginf(top), top, jnp.inf).min()
    level = jnp.where(level == jnp.inf, 0, level if k else jnp.maximum(level, 0))
    ceiling = -_CEILING * float(np.log(jnp.finfo(lengths.dtype).eps))
    excess = jnp.maximum(lengths - level - ceiling, 0)
    scales = quality * jnp.exp(jnp.where(quality == 0, 0 * level, scores - level - excess))
    return scales, level, excess, jnp.exp(2 * jnp.minimum(lengths - level, 0)).sum()


def rank_of(projector: Array) -> Array:
    return jnp.round(jnp.trace(lax.stop_gradient(projector)))


def _over_rows(samples: Ensemble, fn: Callable[..., Array], *per_row: Array) -> Array:
    """`fn` of the directions of the samples that are not given."""

    def of_slab(rows: Array, *rest: Array) -> Array:
        return fn(unit_rows(rows.astype(samples.dtype)), *rest)

    return map_rows(of_slab, samples.x[samples.given :], *per_row)
