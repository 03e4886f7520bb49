"""The mean position under a softmax, and its backward pass.

Autodiff would keep the probabilities, lose the gradient of a sharp peak to cancellation, and give
the temperature `0 * inf` from a masked bin. This rule keeps only its inputs and a few numbers per
result, and measures costs and positions from the best bin.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmask._core.exponential import UNDERFLOW, exp_of_nonpositive
from jaxmask._softarg.bins import Bins, Cut, index_along
from jaxmask._softarg.reductions import Arrays, lowest, totals

# One array per axis. None stands for 0, 1, ...
Positions = tuple[Array | None, ...]
# The values, the temperature, the positions and the mask.
_Inputs = tuple[Array, Array, Positions, Array | None]


class _Summary(NamedTuple):
    """Per result: the best bin's cost and position, the total weight, and the mean's offset."""

    cut: Cut
    best: Array
    anchors: Arrays
    total: Array
    shifts: Arrays


def _value(
    bins: Bins, values: Array, temperature: Array, positions: Positions, where: Array | None
) -> tuple[Arrays, Array]:
    """The mean along each axis, and whether no bin took part. All have the rank of `values`."""
    return _forward(bins, values, temperature, positions, where)[0]


def _forward(
    bins: Bins, values: Array, temperature: Array, positions: Positions, where: Array | None
) -> tuple[tuple[Arrays, Array], tuple[_Inputs, _Summary]]:
    cut = bins.cut(values, where)
    costs = bins.costs(values, where, cut)
    places = _places(bins, costs, positions)
    best, *anchors = lowest(costs, places, bins.axes, break_ties=False)
    best = jnp.where(best == jnp.inf, 0, best)

    weights = exp_of_nonpositive(_exponents(costs, best, temperature))
    moments = (weights * (place - anchor) for place, anchor in zip(places, anchors, strict=True))
    total, *moments = totals((weights, *moments), bins.axes)
    is_empty = total == 0
    total = jnp.where(is_empty, 1, total)
    shifts = tuple(moment / total for moment in moments)

    means = tuple(map(jnp.add, anchors, shifts))
    summary = _Summary(cut, best, tuple(anchors), total, shifts)
    return (means, is_empty), ((values, temperature, positions, where), summary)


def _backward(
    bins: Bins, saved: tuple[_Inputs, _Summary], cotangents: tuple[Arrays, Array]
) -> _Inputs:
    (values, temperature, positions, where), (cut, best, anchors, total, shifts) = saved
    costs = bins.costs(values, where, cut)
    exponents = _exponents(costs, best, temperature)
    weights = exp_of_nonpositive(exponents)
    pulls = [cotangent / total for cotangent in cotangents[0]]

    # g * P * (mean - position) / temperature
    levers = (
        pull / temperature * (shift - (place - anchor))
        for pull, shift, place, anchor in zip(
            pulls, shifts, _places(bins, costs, positions), anchors, strict=True
        )
    )
    d_costs = weights * functools.reduce(jnp.add, levers)
    (d_temperature,) = totals((d_costs * exponents,), bins.axes)
    return (
        (-d_costs if bins.maximise else d_costs).astype(values.dtype),
        _sum_like(d_temperature, temperature),
        tuple(
            None if given is None else _sum_like(weights * pull, given)
            for given, pull in zip(positions, pulls, strict=True)
        ),
        None,
    )


mean_position = jax.custom_vjp(_value, nondiff_argnums=(0,))
mean_position.defvjp(_forward, _backward)


def _exponents(costs: Array, best: Array, temperature: Array) -> Array:
    """The logarithm of each weight, kept finite so that a masked bin's derivatives are zero."""
    floor = lax.stop_gradient(UNDERFLOW * temperature)
    gaps = best - costs
    return jnp.where(gaps < floor, floor, gaps) * (1 / temperature)


def _places(bins: Bins, costs: Array, positions: Positions) -> Arrays:
    """The positions along each axis, cleared of whatever a masked bin holds."""
    return tuple(
        index_along(costs, axis).astype(costs.dtype)
        if given is None
        else jnp.where(costs == jnp.inf, 0, given)
        for axis, given in zip(bins.axes, positions, strict=True)
    )


def _sum_like(gradient: Array, operand: Array) -> Array:
    axes = tuple(axis for axis, size in enumerate(operand.shape) if size == 1)
    return gradient.sum(axes, keepdims=True)
