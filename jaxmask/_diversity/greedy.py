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
import numpy as np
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
# The turn of a sample that has not been picked.
_NEVER = 2**30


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
        def in_one_pass() -> Standing:
            def better(a: Standing, b: Standing) -> Standing:
                return Standing(*map(functools.partial(jnp.where, a.beats(b)), a, b))

            worst = map(np.array, (-np.inf, np.inf, 0), (each.dtype for each in self))
            return lax.reduce(self, Standing._make(worst), better, (0,))

        def key_by_key() -> Standing:
            gain = self.gain.max()
            closeness = jnp.where(self.gain == gain, self.closeness, jnp.inf)
            rest = lowest(closeness, [self.sample], (0,), break_ties=True)
            return Standing(gain, *(each[0] for each in rest))

        return by_platform({"cpu": key_by_key}, in_one_pass)


class Samples(NamedTuple):
    """What the picks so far leave of each sample in play. A pick stays as it was at its turn.

    So the loop carries no record of the picks, each entry of which would cost a GPU a launch.

    Attributes:
        factor: The Cholesky factor above its diagonal, with a row for each pick.
        explained: The squared length of the sample's part inside the span of the picks.
        size: The terms that made that, summed and amplified as their rounding errors are.
        nearest: The distance to the nearest pick.
        turn: How many were picked before it, or `_NEVER`.
        score: The log quality.
        ridge: The jitter over the squared quality, if there is a jitter.
    """

    factor: Float[Array, "k n"]
    explained: Float[Array, " n"]
    size: Float[Array, " n"]
    nearest: Float[Array, " n"]
    turn: Int[Array, " n"]
    diagonal: Float[Array, " n"]
    score: Float[Array, " n"]
    ridge: Float[Array, " n"] | None

    @property
    def schur(self) -> Float[Array, " n"]:
        """The diagonal of the Schur complement: the squared length of the part outside the span."""
        return self.diagonal - self.explained

    def at(self, samples: Array) -> "Samples":
        def take(each: Array) -> Array:
            return each.at[..., samples].get(mode="promise_in_bounds", wrap_negative_indices=False)

        return jax.tree.map(take, self)

    def gains(self, noise: float) -> Float[Array, " n"]:
        # A sample of which nothing is left still adds the jitter.
        tiny = jnp.finfo(self.size.dtype).tiny
        least = 0 if self.ridge is None else jnp.minimum(self.ridge, tiny)
        left = jnp.where(self.schur > noise * self.size, self.schur, least)
        return self.score + jnp.log(left) / 2

    def standings(self, noise: float) -> Standing:
        gain = jnp.where(self.turn == _NEVER, self.gains(noise), -jnp.inf)
        # Its last bits are noise, which must not part equal samples.
        info = jnp.finfo(gain.dtype)
        explained = lax.reduce_precision(self.explained, info.nexp, info.nmant - 8)
        closeness = jnp.where(explained > 0, explained, -self.nearest)
        return Standing(gain, closeness, lax.iota(jnp.int32, len(gain)))

    def pivots(self, noise: float) -> Float[Array, " n"]:
        """Each one's entry on the factor's diagonal, at its turn."""
        if self.ridge is None:
            return jnp.sqrt(self.schur)
        return jnp.sqrt(jnp.where(self.schur > noise * self.size, self.schur + self.ridge, _HUGE))

    def picks(self, first: Array, count: int) -> Int[Array, " count"]:
        """The samples of so many turns from `first`, and then -1."""
        samples, nobody = lax.iota(jnp.int32, len(self.turn)), jnp.full(count, -1, jnp.int32)
        return nobody.at[self.turn - first].set(samples, mode="drop", wrap_negative_indices=False)

    def extended(self, made: Array, rows: Array, distances: Array, amplified: Array) -> "Samples":
        """With the factor's rows for the turns from `made`, which `turn` must already show."""
        turns = made + lax.iota(jnp.int32, len(rows))
        rows = jnp.where(turns[:, None] < self.turn[None, :], rows, 0)
        return self._replace(
            factor=lax.dynamic_update_slice_in_dim(
                self.factor, rows, made, 0, allow_negative_indices=False
            ),
            explained=self.explained + sum(row * row for row in rows),
            size=self.size + sum(by * row * row for by, row in zip(amplified, rows, strict=True)),
            nearest=functools.reduce(jnp.minimum, distances, self.nearest),
        )


class Progress(NamedTuple):
    made: Int[Array, ""]
    samples: Samples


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
    turn = jnp.full(len(diagonal), _NEVER, jnp.int32)
    samples = Samples(factor, zeros, diagonal, zeros + jnp.inf, turn, diagonal, scores, ridge)
    noise = max(_NOISE * float(jnp.finfo(dtype).eps), floor)
    (start,) = vary_alike(Progress(jnp.int32(0), samples))

    def extend(progress: Progress, stage: tuple[Array, Any]) -> tuple[Progress, Array]:
        # From the best score, so that the rounding of a sum with it hides no difference.
        score = stage[0] - stage[0].max().clip(min=jnp.finfo(dtype).min)
        before = progress._replace(samples=progress.samples._replace(score=score))
        limit = progress.made + stage[1]
        if in_rounds:
            return _in_rounds(similarity, before, noise, limit), progress.made
        problem = similarity(slice(None)), before, noise
        return by_platform(
            {"cpu": lambda: _one_by_one(*problem, lambda made, _: made < limit)},
            lambda: _in_fixed_steps(*problem, stage[1], max(given_rank, k)),
        ), progress.made

    if given:
        is_given = jnp.arange(len(diagonal)) < given
        stages = jnp.where(jnp.stack([is_given, ~is_given]), scores[None], -jnp.inf)
        counts = jnp.array([given_rank, k], jnp.int32)
        (_, end), (_, first) = lax.scan(extend, start, (stages, counts))
    else:
        (_, end), first = extend(start, (scores, k))

    schur, error = end.schur, noise * end.size
    might_gain = end.score + jnp.log(jnp.maximum(schur, 0) + error) / 2
    to_beat = jnp.where(end.turn == first + k - 1, end.gains(noise), -jnp.inf).max()
    matters = (end.turn != _NEVER) | (might_gain > to_beat)
    deficit = jnp.where(schur >= 0, 0, safe_divide(-schur, jnp.abs(end.size)))
    deficit = jnp.where(jnp.isnan(schur), jnp.inf, deficit).max()
    return Selection(end.picks(first, k), (matters & (schur < _UNCERTAIN * error)).any(), deficit)


def _picked(
    rows_of: Rows, progress: Progress, noise: float, pick: Array, is_wanted: Array | bool = True
) -> Samples:
    made, samples = progress
    own = samples.at(pick[None])
    pivots = own.pivots(noise)
    rows, distances = rows_of(pick[None])
    rows = (rows - matmul(own.factor.T, samples.factor)) / pivots[:, None]
    amplified = own.diagonal / (pivots * pivots)
    is_pick = is_wanted & (lax.iota(jnp.int32, len(samples.turn)) == pick)
    new = map(
        functools.partial(jnp.where, is_wanted), (rows, distances, amplified), (0, jnp.inf, 0)
    )
    return samples._replace(turn=jnp.where(is_pick, made, samples.turn)).extended(made, *new)


def _one_by_one(
    rows_of: Rows, start: Progress, noise: float, allowed: Callable[[Array, Standing], Array]
) -> Progress:
    """Pick while `allowed(made, best)` for the best sample, and it has anything to add."""

    def goes_on(state: tuple[Progress, Standing]) -> Array:
        progress, best = state
        return (best.gain > -jnp.inf) & allowed(progress.made, best)

    def step(state: tuple[Progress, Standing]) -> tuple[Progress, Standing]:
        progress, best = state
        samples = _picked(rows_of, progress, noise, best.sample)
        return Progress(progress.made + 1, samples), samples.standings(noise).best()

    return lax.while_loop(goes_on, step, (start, start.samples.standings(noise).best()))[0]


def _in_fixed_steps(
    rows_of: Rows, start: Progress, noise: float, count: Array | int, steps: int
) -> Progress:
    """Make up to `count` picks, and then idle. At each step of another loop, a GPU would wait."""

    def step(index: Array, samples: Samples) -> Samples:
        best = samples.standings(noise).best()
        is_wanted = (best.gain > -jnp.inf) & (index < count)
        return _picked(
            rows_of, Progress(start.made + index, samples), noise, best.sample, is_wanted
        )

    # Two steps share a count and the copies that the loop makes of its state.
    end = lax.fori_loop(np.int32(0), np.int32(steps), step, start.samples, unroll=2)
    return Progress((end.turn != _NEVER).sum(dtype=jnp.int32), end)


def _in_rounds(similarity: Similarity, start: Progress, noise: float, k: Array) -> Progress:
    rows_of = similarity(slice(None))

    def one_round(progress: Progress) -> Progress:
        made, samples = progress
        candidates, rival = _candidates(samples.standings(noise))
        limit = jnp.minimum(made + CPU.PICKS_PER_ROUND, k)

        def allowed(made: Array, best: Standing) -> Array:
            return (made < limit) & best._replace(sample=candidates[best.sample]).beats(rival)

        among = Progress(made, samples.at(candidates))
        made_now, local = _one_by_one(similarity(candidates), among, noise, allowed)

        places = local.picks(made, CPU.PICKS_PER_ROUND)
        is_new, places = places >= 0, places.clip(min=0)
        own, picks = local.at(places), candidates[places]
        pivots = jnp.where(is_new, own.pivots(noise), 1)
        upper = lax.dynamic_slice_in_dim(own.factor, made, CPU.PICKS_PER_ROUND)
        upper = jnp.where(is_new[None, :], upper, 0) + jnp.diag(pivots)
        identity = jnp.eye(CPU.PICKS_PER_ROUND, dtype=upper.dtype)
        solve = lax.linalg.triangular_solve(upper, identity, left_side=True, transpose_a=True)
        rows, distances = rows_of(picks)
        rows -= matmul(samples.at(picks).factor.T, samples.factor)
        rows = matmul(jnp.where(is_new[:, None], solve, 0), rows)
        distances = jnp.where(is_new[:, None], distances, jnp.inf)
        samples = samples._replace(turn=samples.turn.at[candidates].set(local.turn))
        amplified = own.diagonal / (pivots * pivots)
        return Progress(made_now, samples.extended(made, rows, distances, amplified))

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
