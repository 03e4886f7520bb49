"""Greedy determinant maximisation, which is Cholesky factorisation with pivoting.

A sample's gain only falls as others are picked. So the best few candidates can compete among
themselves for as long as the winner beats the last known gain of the best outsider, and the
passes over all the samples, which cost the time, come once per round and as matmuls.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jaxmask._core.precision import matmul, safe_divide
from jaxmask._core.sharding import vary_alike

# `similarity(samples)(rows)` gives those rows of the kernel matrix among the samples.
Similarity = Callable[[Array | slice], Callable[[Array], Array]]

_CANDIDATES = 2048
_PICKS_PER_ROUND = 16
# What is left of a sample must exceed this many roundings for it to be worth picking.
_NOISE = 8


class Progress(NamedTuple):
    """The picks so far, and what they leave of each sample in play.

    Attributes:
        made: How many picks there are.
        picks: Positions among the samples in play, then -1.
        factor: The Cholesky factor, with a row for each pick.
        left: The squared length of each sample's part outside the span of the picks.
        size: The terms that made `left`, summed and amplified as their rounding errors are.
    """

    made: Int[Array, ""]
    picks: Int[Array, " k"]
    factor: Float[Array, "k n"]
    left: Float[Array, " n"]
    size: Float[Array, " n"]
    diagonal: Float[Array, " n"]
    quality: Float[Array, " n"]

    def gains(self) -> Float[Array, " n"]:
        real = self.left > _NOISE * jnp.finfo(self.left.dtype).eps * self.size
        return self.quality * jnp.sqrt(jnp.where(real, self.left, 0))

    def among(self, samples: Array) -> "Progress":
        return Progress(self.made, self.picks, *(each[..., samples] for each in self[2:]))

    def extended(self, picks: Array, rows: Array, pivots: Array) -> "Progress":
        """With more picks. Those that are -1 come last and have rows of zeros."""
        slots = self.made + jnp.arange(len(picks), dtype=jnp.int32)
        amplified = safe_divide(self.diagonal[picks], pivots * pivots)
        left = self.left - sum(row * row for row in rows)
        return self._replace(
            made=self.made + jnp.sum(picks >= 0, dtype=jnp.int32),
            picks=self.picks.at[slots].set(picks, mode="drop"),
            factor=lax.dynamic_update_slice_in_dim(self.factor, rows, self.made, 0),
            left=left.at[picks].set(0, mode="drop", wrap_negative_indices=False),
            size=self.size
            + sum(gain * row * row for gain, row in zip(amplified, rows, strict=True)),
        )


def greedy(similarity: Similarity, diagonal: Array, quality: Array, k: int) -> Int[Array, " k"]:
    """The first `k` picks. If any sample or quality is not finite, there are none."""
    sound = (jnp.isfinite(diagonal) & jnp.isfinite(quality)).all()
    in_rounds = len(diagonal) > 4 * _CANDIDATES
    # The last round writes all its rows, wanted or not.
    factor = jnp.zeros((k + in_rounds * _PICKS_PER_ROUND, len(diagonal)), diagonal.dtype)
    quality = jnp.where(sound, jnp.abs(quality), 0)
    picks = jnp.full(k, -1, jnp.int32)
    start = Progress(jnp.int32(0), picks, factor, diagonal, diagonal, diagonal, quality)
    (start,) = vary_alike(start)
    if in_rounds:
        return _in_rounds(similarity, start).picks
    return _one_by_one(similarity(slice(None)), start, lambda made, gain, best: made < k).picks


def _one_by_one(
    rows_of: Callable[[Array], Array],
    start: Progress,
    allowed: Callable[[Array, Array, Array], Array],
) -> Progress:
    """Pick while `allowed(made, gain, best)` for the best sample, and it has anything to add."""

    def with_best(progress: Progress) -> tuple[Progress, Array, Array]:
        gains = progress.gains()
        best = lax.argmax(gains, 0, jnp.int32)
        return progress, gains[best], best

    def goes_on(state: tuple[Progress, Array, Array]) -> Array:
        progress, gain, best = state
        return (gain > 0) & allowed(progress.made, gain, best)

    def pick(state: tuple[Progress, Array, Array]) -> tuple[Progress, Array, Array]:
        progress, _, best = state
        picks = best[None]
        pivots = jnp.sqrt(progress.left[picks])
        return with_best(
            progress.extended(picks, _outside(rows_of, progress, picks) / pivots[0], pivots)
        )

    return lax.while_loop(goes_on, pick, with_best(start))[0]


def _in_rounds(similarity: Similarity, start: Progress) -> Progress:
    k, rows_of = len(start.picks), similarity(slice(None))

    def one_round(progress: Progress) -> Progress:
        # Without the barrier, XLA folds the slices below into `top_k` and sorts everything.
        gains, ranking = lax.optimization_barrier(lax.top_k(progress.gains(), _CANDIDATES + 1))
        candidates = jnp.sort(ranking[:-1])
        limit = jnp.minimum(progress.made + _PICKS_PER_ROUND, k)

        def allowed(made: Array, gain: Array, best: Array) -> Array:
            wins_tie = (gain == gains[-1]) & (candidates[best] < ranking[-1])
            return (made < limit) & ((gain > gains[-1]) | wins_tie)

        local = _one_by_one(similarity(candidates), progress.among(candidates), allowed)

        slots = progress.made + jnp.arange(_PICKS_PER_ROUND, dtype=jnp.int32)
        is_new, places = slots < local.made, local.picks[slots]
        identity = jnp.eye(_PICKS_PER_ROUND, dtype=local.factor.dtype)
        upper = jnp.where(
            is_new[:, None] & is_new[None, :], local.factor[slots][:, places], identity
        )
        solve = lax.linalg.triangular_solve(upper, identity, left_side=True, transpose_a=True)
        picks = jnp.where(is_new, candidates[places], -1)
        rows = matmul(
            jnp.where(is_new[:, None], solve, 0), _outside(rows_of, progress, jnp.maximum(picks, 0))
        )
        return progress.extended(picks, rows, jnp.diagonal(upper))

    def goes_on(progress: Progress) -> Array:
        return (progress.made < k) & (progress.gains() > 0).any()

    return lax.while_loop(goes_on, one_round, start)


def _outside(rows_of: Callable[[Array], Array], progress: Progress, samples: Array) -> Array:
    """The samples' rows of the kernel matrix, less what the picks so far explain."""
    return rows_of(samples) - matmul(progress.factor[:, samples].T, progress.factor)
