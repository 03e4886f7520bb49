"""The rate-distortion function: its ends, its standard form and its derivative."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmask._core.checks import ArrayLike, as_scalar
from jaxmask._core.derivatives import custom_vjp, first_order_only, zero_without_derivative
from jaxmask._core.entry import jitted
from jaxmask._core.precision import matmul, nan_unless
from jaxmask._information.arguments import as_distribution, source_and_matrices, units_per_nat
from jaxmask._information.blahut_arimoto import blahut_arimoto, has_converged
from jaxmask._information.measures import Matrix, Source, distortion_by_symbol, least_and_excess
from jaxmask._information.multiplier import Problem


class RateDistortion(NamedTuple):
    """A point on the rate-distortion curve. Only `rate` can be differentiated.

    Attributes:
        rate: `R(D)`; infinite if no channel meets the limit.
        distortion: The expected distortion of `channel`.
        channel: The best `p(y|x)`. If none meets the limit, the best of those that distort least.
        slope: `dR/dD`; `-inf` at and below the least distortion.
        gap: A bound on the error of `rate`: the duality gap, plus an allowance for rounding.
        converged: `gap` is within `tol`, or as small as the dtype allows.
    """

    rate: Array
    distortion: Array
    channel: Array
    slope: Array
    gap: Array
    converged: Array


@jitted()
def solve_rate_distortion(
    source: ArrayLike,
    distortion: ArrayLike,
    max_distortion: ArrayLike,
    *,
    base: ArrayLike = 2.0,
    tol: ArrayLike = 1e-6,
    max_steps: int = 10_000,
) -> RateDistortion:
    """`R(D)`, the least `I(X;Y)` of any channel with `E[d] <= D`, and that channel.

    The method is the Blahut-Arimoto iteration. `jax.vmap` over `max_distortion` gives a whole
    curve. The rate has first derivatives in `source`, `distortion` and `max_distortion`.

    Args:
        source: `p(x)`, of shape (n,).
        distortion: `d(x, y)`, of shape (n, m). `+inf` forbids a pair.
        max_distortion: The limit `D`, a scalar.
        base: The base of the logarithm: 2 for bits, `math.e` for nats.
        tol: Stop once the rate's error is proven to be below this.
        max_steps: Stop after this many steps in any case. Check `converged` and `gap`.

    Examples:
        >>> point = jm.solve_rate_distortion([0.5, 0.5], 1 - jnp.eye(2), 0.1)
        >>> print(f"{point.rate:.4f} bits, slope {point.slope:.3f}, {point.converged}")
        0.5310 bits, slope -3.170, True
    """
    source, distortion = source_and_matrices(source, distortion=distortion)
    limit = as_scalar("max_distortion", max_distortion, source.dtype)
    unit = units_per_nat(base, source)
    tol = as_scalar("tol", tol, source.dtype)
    steps = jnp.maximum(as_scalar("max_steps", max_steps, source.dtype), 1)
    source, valid = as_distribution(source)
    valid &= (distortion > -jnp.inf).all() & ~jnp.isnan(limit) & (tol >= 0)

    point = _solve(source, distortion, limit, tol / unit, steps)
    # An infinite rate would give `base` a NaN for a gradient.
    infeasible = point.rate == jnp.inf
    rate = jnp.where(infeasible, jnp.inf, jnp.where(infeasible, 0, point.rate) * unit)
    point = point._replace(slope=point.slope * unit, gap=point.gap * unit)

    def fixed(name: str) -> Array:
        message = (
            f"Only the `rate` of `solve_rate_distortion` can be differentiated, not `{name}`. "
            "Wrap it in `jax.lax.stop_gradient`, or train with `rate_distortion_loss`."
        )
        return lax.stop_gradient(getattr(point, name)) + zero_without_derivative(rate, message)

    floats = rate, *map(fixed, ("distortion", "channel", "slope", "gap"))
    return RateDistortion._make([*(nan_unless(valid, x) for x in floats), point.converged & valid])


def _solution(
    source: Source, distortion: Matrix, limit: Array, tol: Array, max_steps: Array
) -> tuple[RateDistortion, tuple[Source, Matrix, Array]]:
    """The solution in nats, and the gradient of its rate."""
    info = jnp.finfo(source.dtype)

    def mean(per_symbol: Array) -> Array:
        return (source * jnp.where(source == 0, 0, per_symbol)).sum()

    # Measure each row from its least distortion, so that a large offset cancels exactly.
    least, excess = least_and_excess(distortion)
    slack = mean(limit - least)
    # A limit that was computed to lie at an end of the curve is off by about this much.
    rounding = 2 * info.eps * mean(jnp.abs(least))
    feasible = (slack >= -rounding) & (mean(least) < jnp.inf)

    # At the right end of the curve, one output will do for every symbol.
    by_output = matmul(source, jnp.where((source == 0)[:, None], 0, excess))
    constant = jax.nn.one_hot(jnp.argmin(by_output), by_output.size, dtype=source.dtype)
    at_right_end = feasible & (by_output.min() <= jnp.clip(slack * (1 + 2 * info.eps), 0, info.max))
    # At the left end, a symbol may use only the outputs that distort it least.
    at_left_end = ~feasible | (slack <= 0)
    allowed = jnp.where(at_left_end, excess == 0, excess < jnp.inf)
    scale = jnp.where(at_left_end, 1, slack)
    standard = jnp.minimum(jnp.where(allowed, excess, 0) / scale, info.max)

    problem = Problem(source, standard, allowed)
    point = blahut_arimoto(problem, tol, jnp.where(at_right_end, 0, max_steps))
    weights = point.output[None] * problem.gibbs(point.beta).weights
    partition = weights.sum(1)
    channel = jnp.where(at_right_end, constant[None], weights / partition[:, None])

    price = jnp.where(at_left_end | at_right_end, 0, point.beta / scale)
    room = jnp.where((price > 0) & (least < jnp.inf), limit - least, 0)
    # Where the curve is steep, the rounding of `slack` moves the rate more than anything else.
    gap = point.duality_gap + point.rounding + price * info.eps * mean(jnp.abs(room))
    exact = at_right_end | ~feasible
    solution = RateDistortion(
        rate=jnp.where(feasible, point.rate, jnp.inf),
        distortion=mean(distortion_by_symbol(source, channel, distortion)),
        channel=channel,
        slope=jnp.where(at_left_end & ~at_right_end, -jnp.inf, 0 - price),
        gap=jnp.where(exact, 0, gap),
        converged=exact | has_converged(point, tol),
    )
    # These differentiate the dual, `-sum(p * (log Z + price * (D - least)))`.
    grad_source = jnp.where(exact, 0, -jnp.log(partition) - price * room)
    return solution, (grad_source, price * source[:, None] * channel, -price)


def _backward(gradient: tuple[Source, Matrix, Array], cotangent: RateDistortion) -> tuple[Any, ...]:
    """At the optimum, a change of channel does not change the rate to first order.

    So the gradient needs only the solution, and not the thousands of steps that led to it.
    """
    return *(cotangent.rate * each for each in gradient), None, None


_solve = custom_vjp(first_order_only("solve_rate_distortion", _solution), _backward)
