"""Greedy determinant maximisation, which is Cholesky factorisation with pivoting.

A sample's standing only falls as others are picked. So the best few candidates can compete among
themselves for as long as the winner beats the last known standing of the best outsider, and the
passes over all the samples, which cost the time, come once per round and as matmuls.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jaxmask._core.precision import matmul, safe_divide
from jaxmask._core.sharding import vary_alike
from jaxmask._ops.reduce import lowest
from jaxmask._ops.tuning import CPU

# Some rows of the kernel matrix, and of a distance that still tells samples apart where the
# similarity has underflowed.
Rows = Callable[[Array], tuple[Array, Array]]
# `similarity(samples)(rows)` gives those rows of the matrices among the samples.
Similarity = Callable[[Array | slice], Rows]

# What is left of a sample must exceed this many roundings for it to be worth picking.
_NOISE = 8
# Within this factor of the noise, it is too uncertain to rank the sample.
_UNCERTAIN = 16


class Standing(NamedTuple):
    """The greatest gain wins; where gains round alike, the least close to the picks."""

    gain: Array
    closeness: Array
    sample: Array

    def beats(self, other: "Standing") -> Array:
        first = (self.closeness == other.closeness) & (self.sample < other.sample)
        farther = (self.closeness < other.closeness) | first
        return (self.gain > other.gain) | ((self.gain == other.gain) & farther)

    def best(self) -> "Standing":
        gain = self.gain.max()
        closeness = jnp.where(self.gain == gain, self.closeness, jnp.inf)
        return Standing(
            gain, *(each[0] for each in lowest(closeness, [self.sample], (0,), break_ties=True))
        )


class Samples(NamedTuple):
    """What the picks so far leave of each sample in play.

    Attributes:
        factor: The Cholesky factor, with a row for each pick.
        explained: The squared length of the sample's part inside the span of the picks.
        size: The terms that made that, summed and amplified as their rounding errors are.
        nearest: The distance to the nearest pick.
        quality: 0 once the sample is picked.
    """

    factor: Float[Array, "k n"]
    explained: Float[Array, " n"]
    size: Float[Array, " n"]
    nearest: Float[Array, " n"]
    diagonal: Float[Array, " n"]
    quality: Float[Array, " n"]

    @property
    def schur(self) -> Float[Array, " n"]:
        """The diagonal of the Schur complement: the squared length of the part outside the span."""
        return self.diagonal - self.explained


class Progress(NamedTuple):
    """The picks so far, as positions among the samples in play and then -1, and their last gain."""

    made: Int[Array, ""]
    picks: Int[Array, " k"]
    gain: Array
    uncertain: Array
    noise: Array
    samples: Samples

    def standings(self) -> Standing:
        samples = self.samples
        real = samples.schur > self.noise * samples.size
        gain = samples.quality * jnp.sqrt(jnp.where(real, samples.schur, 0))
        # Its last bits are noise, which must not part equal samples.
        info = jnp.finfo(gain.dtype)
        explained = lax.reduce_precision(samples.explained, info.nexp, info.nmant - 8)
        closeness = jnp.where(explained > 0, explained, -samples.nearest)
        return Standing(gain, closeness, lax.iota(jnp.int32, len(gain)))

    def extended(self, picks: Array, rows: Array, distances: Array, pivots: Array) -> "Progress":
        """With more picks. Those that are -1 come last and have rows of zeros."""
        old, is_pick = self.samples, picks >= 0
        amplified = safe_divide(old.diagonal[picks], pivots * pivots)
        samples = old._replace(
            factor=lax.dynamic_update_slice_in_dim(old.factor, rows, self.made, 0),
            explained=old.explained + sum(row * row for row in rows),
            size=old.size + sum(by * row * row for by, row in zip(amplified, rows, strict=True)),
            nearest=jnp.minimum(old.nearest, distances.min(0)),
            quality=old.quality.at[picks].set(0, mode="drop", wrap_negative_indices=False),
        )
        slots = self.made + lax.iota(jnp.int32, len(picks))
        return self._replace(
            made=self.made + is_pick.sum(dtype=jnp.int32),
            picks=self.picks.at[slots].set(picks, mode="drop"),
            samples=samples,
        )


class Selection(NamedTuple):
    """The picks; whether rounding may have changed them; and the most negative Schur complement."""

    picks: Int[Array, " k"]
    doubtful: Array
    deficit: Array


def greedy(
    similarity: Similarity, diagonal: Array, quality: Array, k: int, *, floor: float, rounds: bool
) -> Selection:
    """The first `k` picks. What is left of a sample must exceed `floor` times its size."""
    in_rounds = rounds and len(diagonal) > 4 * CPU.CANDIDATES
    # The last round writes all its rows, wanted or not.
    factor = jnp.zeros((k + in_rounds * CPU.PICKS_PER_ROUND, len(diagonal)), diagonal.dtype)
    zeros = jnp.zeros_like(diagonal)
    samples = Samples(factor, zeros, diagonal, zeros + jnp.inf, diagonal, quality)
    noise = jnp.asarray(max(_NOISE * float(jnp.finfo(zeros.dtype).eps), floor), zeros.dtype)
    start = Progress(
        jnp.int32(0), jnp.full(k, -1, jnp.int32), 0 * noise, jnp.bool(False), noise, samples
    )
    (start,) = vary_alike(start)
    if in_rounds:
        end = _in_rounds(similarity, start)
    else:
        end = _one_by_one(similarity(slice(None)), start, lambda made, best: made < k)

    schur, error = end.samples.schur, noise * end.samples.size
    might_gain = end.samples.quality * jnp.sqrt(jnp.maximum(schur, 0) + error)
    overlooked = (schur < _UNCERTAIN * error) & (might_gain > jnp.where(end.made < k, 0, end.gain))
    deficit = jnp.where(schur >= 0, 0, safe_divide(-schur, jnp.abs(end.samples.size)))
    deficit = jnp.where(jnp.isnan(schur), jnp.inf, deficit).max()
    return Selection(end.picks, end.uncertain | overlooked.any(), deficit)


def _one_by_one(
    rows_of: Rows, start: Progress, allowed: Callable[[Array, Standing], Array]
) -> Progress:
    """Pick while `allowed(made, best)` for the best sample, and it has anything to add."""

    def goes_on(state: tuple[Progress, Standing]) -> Array:
        progress, best = state
        return (best.gain > 0) & allowed(progress.made, best)

    def pick(state: tuple[Progress, Standing]) -> tuple[Progress, Standing]:
        progress, best = state
        picks, samples = best.sample[None], progress.samples
        schur = samples.schur[picks]
        uncertain = schur[0] < _UNCERTAIN * progress.noise * samples.size[best.sample]
        rows, distances = _schur_rows(rows_of, samples, picks)
        progress = progress.extended(picks, rows / jnp.sqrt(schur[0]), distances, jnp.sqrt(schur))
        progress = progress._replace(gain=best.gain, uncertain=progress.uncertain | uncertain)
        return progress, progress.standings().best()

    return lax.while_loop(goes_on, pick, (start, start.standings().best()))[0]


def _in_rounds(similarity: Similarity, start: Progress) -> Progress:
    k, rows_of = len(start.picks), similarity(slice(None))

    def one_round(progress: Progress) -> Progress:
        candidates, rival = _candidates(progress.standings())
        limit = jnp.minimum(progress.made + CPU.PICKS_PER_ROUND, k)

        def allowed(made: Array, best: Standing) -> Array:
            return (made < limit) & best._replace(sample=candidates[best.sample]).beats(rival)

        among = Samples(*(each[..., candidates] for each in progress.samples))
        local = _one_by_one(similarity(candidates), progress._replace(samples=among), allowed)

        slots = progress.made + lax.iota(jnp.int32, CPU.PICKS_PER_ROUND)
        is_new, places = slots < local.made, local.picks[slots]
        identity = jnp.eye(CPU.PICKS_PER_ROUND, dtype=among.factor.dtype)
        upper = local.samples.factor[slots][:, places]
        upper = jnp.where(is_new[:, None] & is_new[None, :], upper, identity)
        solve = lax.linalg.triangular_solve(upper, identity, left_side=True, transpose_a=True)
        picks = jnp.where(is_new, candidates[places], -1)
        # The spare rows repeat the round's first pick, and so change no sample's nearest.
        rows, distances = _schur_rows(rows_of, progress.samples, jnp.where(is_new, picks, picks[0]))
        rows = matmul(jnp.where(is_new[:, None], solve, 0), rows)
        progress = progress.extended(picks, rows, distances, jnp.diagonal(upper))
        return progress._replace(gain=local.gain, uncertain=local.uncertain)

    def goes_on(state: tuple[Progress, Array]) -> Array:
        progress, made_before = state
        return (progress.made < k) & (progress.made > made_before)

    def step(state: tuple[Progress, Array]) -> tuple[Progress, Array]:
        return one_round(state[0]), state[0].made

    return lax.while_loop(goes_on, step, (start, start.made - 1))[0]


def _candidates(standings: Standing) -> tuple[Array, Standing]:
    """About the best samples, with the very best, in order of index; and the best outsider."""
    best = standings.best()
    # One key, which is positive for the samples that tie for the greatest gain.
    tied = jnp.where(
        standings.closeness > 0, 1 / (1 + standings.closeness), 1 - standings.closeness
    )
    key = jnp.where(standings.gain == best.gain, tied, standings.gain - best.gain)
    key = jnp.where(standings.sample == best.sample, jnp.inf, key)
    # Without the barrier, XLA folds the sort below into `top_k` and sorts everything. One
    # around both results aborts the partitioner of JAX 0.10.
    candidates = jnp.sort(lax.optimization_barrier(lax.top_k(key, CPU.CANDIDATES)[1]))
    return candidates, standings._replace(gain=standings.gain.at[candidates].set(0)).best()


def _schur_rows(rows_of: Rows, samples: Samples, picks: Array) -> tuple[Array, Array]:
    """The picks' rows of the kernel matrix less what the factor explains, and of the distances."""
    rows, distances = rows_of(picks)
    return rows - matmul(samples.factor[:, picks].T, samples.factor), distances
