"""The Blahut-Arimoto iteration, aimed at a given distortion and sped up by momentum.

Each step finds the best channel that meets the limit for the current output distribution `q`, then
moves `log q` toward the output distribution of that channel. Rates are in nats.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmask._core.precision import matmul
from jaxmask._core.sharding import vary_alike
from jaxmask._information.measures import Source
from jaxmask._information.multiplier import Problem, Search, Trial, rarest
from jaxmask._ops.iterate import iterate
from jaxmask._ops.loops import Loop, nested_loops

# How far below the limit a step may leave the distortion, as a share of the current gap.
_AIM = 0.03


class Point(NamedTuple):
    """The channel for `(output, beta)`. `R` is within `duality_gap + rounding` of `rate`."""

    output: Array
    beta: Array
    rate: Array
    duality_gap: Array
    rounding: Array


class _State(NamedTuple):
    best: Point
    trial: Trial
    output: Array
    velocity: Array
    since_restart: Array
    steps: Array


def blahut_arimoto(problem: Problem, tol: Array, max_steps: Array) -> Point:
    """The point with the smallest gap, once that is within `tol` or `max_steps` have run."""
    return iterate(_solve, problem, tol, max_steps)


def _solve(problem: Problem, tol: Array, max_steps: Array) -> Point:
    dtype, outputs = problem.distortion.dtype, problem.distortion.shape[1]
    eps, floor = jnp.finfo(dtype).eps, rarest(dtype)

    def search(best: Point, output: Array) -> Search:
        return Search(
            problem, output, jnp.maximum(_AIM * jnp.minimum(best.duality_gap, 0.1), 2 * eps)
        )

    def misses(state: _State) -> Array:
        return search(state.best, state.output).misses(state.trial)

    def improve(state: _State) -> _State:
        return state._replace(trial=search(state.best, state.output).improve(state.trial))

    def step(state: _State) -> _State:
        gap, trial = state.best.duality_gap, state.trial
        point, growth = _bound_rate(problem.source, state.output, trial, tol)
        best = jax.tree.map(lambda *x: jnp.where(gap < point.duality_gap, *x), state.best, point)

        # Nesterov's momentum, dropped whenever it points uphill by more than rounding. Without it,
        # the gap of a smooth source falls only as 1 / steps.
        log_growth = jnp.log(jnp.maximum(growth, floor))
        velocity = state.velocity + log_growth
        descent = (growth - 1) * velocity + eps * jnp.abs(velocity)
        downhill = matmul(state.output, descent) > 0
        since_restart = jnp.where(downhill, state.since_restart + 1, 0)
        velocity *= since_restart / (since_restart + 3)
        output = state.output * jnp.exp(jnp.minimum(log_growth + velocity, -math.log(floor)))
        output /= output.sum()
        velocity = jnp.where(output > floor, velocity, 0)
        output = jnp.maximum(output, floor)
        trial = search(best, output).first(trial.gibbs)
        return _State(best, trial, output, velocity, since_restart, state.steps + 1)

    def unfinished(state: _State) -> Array:
        # Not `~has_converged`, which a NaN would keep true.
        too_wide = state.best.duality_gap > _enough(state.best.rounding, tol)
        return too_wide & (state.steps < max_steps)

    zero, uniform = jnp.zeros((), dtype), jnp.full(outputs, 1 / outputs, dtype)
    nothing_yet = Point(uniform, zero, zero, zero + jnp.inf, zero)
    trial = search(nothing_yet, uniform).first(problem.gibbs(zero + 0.5))
    first = _State(nothing_yet, trial, uniform, 0 * uniform, zero, zero)
    first = vary_alike(first, problem, tol, max_steps)[0]
    return nested_loops(Loop(unfinished, step), Loop(misses, improve), first).best


def has_converged(point: Point, tol: Array) -> Array:
    return point.duality_gap <= _enough(point.rounding, tol)


def _enough(rounding: Array, tol: Array) -> Array:
    """The duality gap to stop at. Below the rounding error it would be noise."""
    return jnp.maximum(tol - rounding, rounding)


def _bound_rate(source: Source, output: Array, trial: Trial, tol: Array) -> tuple[Point, Array]:
    """The point that a trial gives, and the factor by which its channel changes `output`.

    The channel meets the limit, so `R` is at most its information, `rate + above`. And for
    any positive `Z`, Blahut showed that `R >= -beta - E[log Z] - log(max(growth))`.
    """
    eps = jnp.finfo(output.dtype).eps
    surprise = -(source * jnp.log(trial.partition)).sum()
    # The rate is a difference of terms as large as `surprise`, and `growth` is a running sum.
    rounding = eps * (1 + 2 * surprise + math.sqrt(source.size) / 4)
    growth = matmul(source / trial.partition, trial.gibbs.weights)
    # The second term sums to zero, and takes the rounding error of `growth` with it.
    gain = matmul(output, growth * jnp.log(jnp.maximum(growth, eps)) - (growth - 1))

    # Rare outputs settle last and hardly matter. A little extra mass on every output stops them
    # from spoiling the lower bound, which saves a Gaussian source most of its steps.
    extra = 0.6 * _enough(rounding, tol) * trial.gibbs.row_means
    padded_growth = matmul(source / (trial.partition + extra), trial.gibbs.weights)
    padded = jnp.log(padded_growth.max()) + matmul(source / trial.partition, extra)

    beta = trial.gibbs.beta
    # A channel that breaks the limit bounds nothing from above.
    above = jnp.where(trial.distortion <= 1, beta * (1 - trial.distortion), jnp.inf)
    below = jnp.maximum(jnp.minimum(jnp.log(growth.max()), padded) - gain, 0)
    rate = jnp.maximum(surprise - beta - gain, 0)
    return Point(output, beta, rate, below + above, rounding), growth
