"""The Lagrange multiplier at which a channel meets the distortion limit.

For an output distribution `q` and a multiplier `beta`, the best channel is
`Q(y|x) = q(y) exp(-beta d(x, y)) / Z(x)`, and its distortion falls as `beta` grows.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxmask._core.precision import matmul
from jaxmask._information.measures import Matrix, Source
from jaxmask._ops.softmax import exp_of_nonpositive

# Newton's method gets the first trials. Bisection pins the last bit of a float64 within the rest.
_NEWTON_TRIALS, _MAX_TRIALS = 25, 100


class Problem(NamedTuple):
    """The standard form: the limit is 1, and each row's least distortion is 0.

    So no `Z(x)` is below the smallest `q(y)`, and nothing over- or underflows whatever the scale
    of the data. `distortion` is 0 where `allowed` is false.
    """

    source: Source
    distortion: Matrix
    allowed: Array

    def gibbs(self, beta: Array) -> "Gibbs":
        weights = jnp.where(self.allowed, exp_of_nonpositive(-beta * self.distortion), 0)
        return Gibbs(beta, weights, weights * self.distortion, weights.mean(1))


class Gibbs(NamedTuple):
    """What depends on `beta` alone, kept because most steps leave `beta` as it is.

    `weights` is `exp(-beta d)`, and `moments` is `d` times that.
    """

    beta: Array
    weights: Matrix
    moments: Matrix
    row_means: Source


class Trial(NamedTuple):
    """One `beta`, with `Z(x)`, `E[d | x]` and `E[d]`.

    The right `beta` lies between `low` and `high`. `low` is negative while it could still be 0.
    """

    gibbs: Gibbs
    partition: Source
    by_symbol: Source
    distortion: Array
    low: Array
    high: Array
    tries: Array


class Search(NamedTuple):
    """For one `output`, a `beta` whose distortion is at most `window` under 1."""

    problem: Problem
    output: Array
    window: Array

    def first(self, guess: Gibbs) -> Trial:
        # At the right `beta`, the dual `-beta - E[log Z]` is at least its value at 0. So `beta` is
        # at most `-log(min(output))`.
        high = jnp.full_like(guess.beta, 1 - math.log(rarest(self.output.dtype)))
        return self._attempt(guess, jnp.full_like(high, -1), high, jnp.zeros_like(high, jnp.int32))

    def misses(self, trial: Trial) -> Array:
        eps = jnp.finfo(self.output.dtype).eps
        can_lower = (trial.gibbs.beta > 0) & (trial.high - trial.low > 2 * eps * trial.high)
        wasteful = (trial.distortion < 1 - self.window) & can_lower
        return ((trial.distortion > 1) | wasteful) & (trial.tries < _MAX_TRIALS)

    def improve(self, trial: Trial) -> Trial:
        """One step of Newton's method in a bracket."""
        problem, output, window = self
        info = jnp.finfo(output.dtype)
        beta, low, high = trial.gibbs.beta, trial.low, trial.high
        squares = matmul(trial.gibbs.moments * problem.distortion, output) / trial.partition
        variance = matmul(problem.source, squares - trial.by_symbol**2)
        # Newton works on the logarithm of the distortion, which is nearly linear in `beta`.
        miss = jnp.log(jnp.maximum(trial.distortion, info.tiny)) + window / 2
        move = miss * trial.distortion / jnp.maximum(variance, info.tiny)
        newton = jnp.maximum(beta + jnp.sign(miss) * jnp.maximum(abs(move), info.eps * beta), 0)
        trusted = (low < newton) & (newton < high) & (trial.distortion > 0)
        trusted &= (variance < jnp.inf) & (trial.tries < _NEWTON_TRIALS)
        middle = jnp.where(low < 0, 0, jnp.sqrt(jnp.maximum(low, info.tiny)) * jnp.sqrt(high))
        middle = jnp.where((low < middle) & (middle < high), middle, high)
        gibbs = problem.gibbs(jnp.where(trusted, newton, middle))
        return self._attempt(gibbs, low, high, trial.tries)

    def _attempt(self, gibbs: Gibbs, low: Array, high: Array, tries: Array) -> Trial:
        partition = matmul(gibbs.weights, self.output)
        by_symbol = matmul(gibbs.moments, self.output) / partition
        total = (self.problem.source * by_symbol).sum()
        low, high = jnp.where(total > 1, gibbs.beta, low), jnp.where(total > 1, high, gibbs.beta)
        return Trial(gibbs, partition, by_symbol, total, low, high, tries + 1)


def rarest(dtype: DTypeLike) -> float:
    """The floor under `q(y)`. So rare an output costs no accuracy, and can still come back."""
    return float(jnp.finfo(dtype).eps) ** 2
