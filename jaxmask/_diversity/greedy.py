"""Greedy determinant maximisation, which is Cholesky factorisation with pivoting.

A sample's standing only falls as others are picked. So the best few candidates can compete among
themselves for as long as the winner beats the last known standing of the best outsider, and the
passes over all the samples, which cost the time, come once per round and as matmuls.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jaxmask._core.dispatch import by_platform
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
# A squared pivot beside which a sample explains nothing of the others.
_HUGE = 2.0**100


class Standing(NamedTuple):
    """The greatest log gain wins; where gains round alike, the least close to the picks."""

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
        score: The log quality; `-inf` once the sample is picked.
        ridge: The jitter over the squared quality, if there is a jitter.
    """

    factor: Float[Array, "k n"]
    explained: Float[Array, " n"]
    size: Float[Array, " n"]
    nearest: Float[Array, " n"]
    diagonal: Float[Array, " n"]
    score: Float[Array, " n"]
    ridge: Float[Array, " n"] | None

    @property
    def schur(self) -> Float[Array, " n"]:
        """The diagonal of the Schur complement: the squared length of the part outside the span."""
        return self.diagonal - self.explained


class Progress(NamedTuple):
    """The picks so far, as positions among the samples in play and then -1, and their last gain.

    `pivots` is the diagonal of their Cholesky factor.
    """

    made: Int[Array, ""]
    picks: Int[Array, " k"]
    pivots: Float[Array, " k"]
    gain: Array
    uncertain: Array
    noise: Array
    samples: Samples

    def standings(self) -> Standing:
        samples = self.samples
        real, info = samples.schur > self.noise * samples.size, jnp.finfo(self.noise.dtype)
        # A sample of which nothing is left still adds the jitter.
        least = 0 if samples.ridge is None else jnp.minimum(samples.ridge, info.tiny)
        gain = samples.score + jnp.log(jnp.where(real, samples.schur, least)) / 2
        # Its last bits are noise, which must not part equal samples.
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
            nearest=functools.reduce(jnp.minimum, distances, old.nearest),
            score=old.score.at[picks].set(-jnp.inf, mode="drop", wrap_negative_indices=False),
        )
        slots = self.made + lax.iota(jnp.int32, len(picks))
        return self._replace(
            made=self.made + is_pick.sum(dtype=jnp.int32),
            picks=self.picks.at[slots].set(picks, mode="drop"),
            pivots=self.pivots.at[slots].set(pivots, mode="drop"),
            samples=samples,
        )


class Selection(NamedTuple):
    """The picks; whether rounding may have changed them; and the most negative Schur complement."""

    picks: Int[Array, " k"]
    doubtful: Array
    deficit: Array


def greedy(
    similarity: Similarity,
    diagonal: Array,
    scores: Array,
    k: int,
    *,
    floor: float,
    rounds: bool,
    jitter: Array | None = None,
    given: int = 0,
    given_rank: int = 0,
) -> Selection:
    """The first `k` picks. What is left of a sample must exceed `floor` times its size.

    The first `given` samples are picked beforehand, up to `given_rank` of them, and not returned.
    """
    in_rounds, dtype = rounds and len(diagonal) > 4 * CPU.CANDIDATES, diagonal.dtype
    room, zeros = given_rank + k, jnp.zeros_like(diagonal)
    # The last round writes all its rows, wanted or not.
    factor = jnp.zeros((room + in_rounds * CPU.PICKS_PER_ROUND, len(diagonal)), dtype)
    ridge = None
    if jitter is not None:
        ridge = jnp.exp(jnp.log(jitter) - 2 * scores).clip(jnp.finfo(dtype).tiny, _HUGE)
        ridge = jnp.where(jitter == 0, 0, ridge)
    samples = Samples(factor, zeros, diagonal, zeros + jnp.inf, diagonal, scores, ridge)
    noise = jnp.asarray(max(_NOISE * float(jnp.finfo(dtype).eps), floor), dtype)
    picks, pivots = jnp.full(room, -1, jnp.int32), jnp.ones(room, dtype)
    (start,) = vary_alike(
        Progress(jnp.int32(0), picks, pivots, 0 * noise, jnp.bool(False), noise, samples)
    )

    def extend(progress: Progress, turn: tuple[Array, Any]) -> tuple[Progress, Array]:
        # From the best score, so that the rounding of a sum with it hides no difference.
        score, limit = (
            turn[0] - turn[0].max().clip(min=jnp.finfo(dtype).min),
            progress.made + turn[1],
        )
        before = progress._replace(samples=progress.samples._replace(score=score))
        if in_rounds:
            return _in_rounds(similarity, before, limit), progress.made
        pick = functools.partial(
            _one_by_one, similarity(slice(None)), before, lambda made, _: made < limit
        )
        return by_platform({"cpu": pick}, lambda: pick(max(given_rank, k))), progress.made

    if given:
        is_given = jnp.arange(len(diagonal)) < given
        turns = jnp.where(jnp.stack([is_given, ~is_given]), scores[None], -jnp.inf)
        end, (_, first) = lax.scan(extend, start, (turns, jnp.array([given_rank, k], jnp.int32)))
    else:
        end, first = extend(start, (scores, k))

    schur, error = end.samples.schur, noise * end.samples.size
    might_gain = end.samples.score + jnp.log(jnp.maximum(schur, 0) + error) / 2
    to_beat = jnp.where(end.made < first + k, -jnp.inf, end.gain)
    overlooked = (schur < _UNCERTAIN * error) & (might_gain > to_beat)
    deficit = jnp.where(schur >= 0, 0, safe_divide(-schur, jnp.abs(end.samples.size)))
    deficit = jnp.where(jnp.isnan(schur), jnp.inf, deficit).max()
    picks = lax.dynamic_slice_in_dim(end.picks, first, k)
    return Selection(picks, end.uncertain | overlooked.any(), deficit)


def _one_by_one(
    rows_of: Rows,
    start: Progress,
    allowed: Callable[[Array, Standing], Array],
    steps: int | None = None,
) -> Progress:
    """Pick while `allowed(made, best)` for the best sample, and it has anything to add.

    With `steps`, the loop has that length and idles once it is done: a GPU waits for the host at
    each step of any other.
    """

    def goes_on(state: tuple[Progress, Standing]) -> Array:
        progress, best = state
        return (best.gain > -jnp.inf) & allowed(progress.made, best)

    def pick(state: tuple[Progress, Standing]) -> tuple[Progress, Standing]:
        progress, best = state
        picks, samples = best.sample[None], progress.samples
        schur, error = samples.schur[picks], progress.noise * samples.size[picks]
        uncertain = (schur < _UNCERTAIN * error)[0]
        if samples.ridge is not None:
            schur = jnp.where(schur > error, schur + samples.ridge[picks], _HUGE)
        rows, distances = _schur_rows(rows_of, samples, picks)
        taken = picks, rows / jnp.sqrt(schur[0]), distances, jnp.sqrt(schur), best.gain, uncertain
        if steps is not None:
            idle = -1, 0, jnp.inf, 1, progress.gain, False
            taken = tuple(map(functools.partial(jnp.where, goes_on(state)), taken, idle))
        *new, gain, uncertain = taken
        progress = progress.extended(*new)._replace(
            gain=gain, uncertain=progress.uncertain | uncertain
        )
        return progress, progress.standings().best()

    first = start, start.standings().best()
    if steps is None:
        return lax.while_loop(goes_on, pick, first)[0]
    return lax.fori_loop(0, steps, lambda _, state: pick(state), first)[0]


def _in_rounds(similarity: Similarity, start: Progress, k: Array) -> Progress:
    rows_of = similarity(slice(None))

    def one_round(progress: Progress) -> Progress:
        candidates, rival = _candidates(progress.standings())
        limit = jnp.minimum(progress.made + CPU.PICKS_PER_ROUND, k)

        def allowed(made: Array, best: Standing) -> Array:
            return (made < limit) & best._replace(sample=candidates[best.sample]).beats(rival)

        among = jax.tree.map(lambda each: each[..., candidates], progress.samples)
        local = _one_by_one(similarity(candidates), progress._replace(samples=among), allowed)

        slots = progress.made + lax.iota(jnp.int32, CPU.PICKS_PER_ROUND)
        is_new, places = slots < local.made, local.picks[slots]
        identity = jnp.eye(CPU.PICKS_PER_ROUND, dtype=among.factor.dtype)
        upper = jnp.where(
            identity == 1, local.pivots[slots][None], local.samples.factor[slots][:, places]
        )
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
    return candidates, standings._replace(gain=standings.gain.at[candidates].set(-jnp.inf)).best()


def _schur_rows(rows_of: Rows, samples: Samples, picks: Array) -> tuple[Array, Array]:
    """The picks' rows of the kernel matrix less what the factor explains, and of the distances."""
    rows, distances = rows_of(picks)
    return rows - matmul(samples.factor[:, picks].T, samples.factor), distances
