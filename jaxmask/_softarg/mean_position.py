"""The mean position under a softmax, and its backward pass.

Autodiff would keep the probabilities, lose the gradient of a sharp peak to cancellation, and give
the temperature `0 * inf` from a masked bin. This rule keeps only its inputs and a few numbers per
result, and measures costs and positions from the best bin.
"""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxmask._core.derivatives import custom_vjp
from jaxmask._ops.reduce import lowest, sums
from jaxmask._ops.softmax import exp_of_nonpositive, log_weights, softmax
from jaxmask._softarg.bins import Bins, index_along

Arrays = tuple[Array, ...]
# One array per axis. None stands for 0, 1, ...
Positions = tuple[Array | None, ...]


def _forward(
    bins: Bins, values: Array, temperature: Array, positions: Positions, where: Array | None
) -> tuple[tuple[Arrays, Array], Any]:
    """The mean along each axis, and whether no bin took part. All have the rank of `values`."""
    cut = bins.cut(values, where)
    costs = bins.costs(values, where, cut)
    places = _places(bins, costs, positions)
    best, *origins = lowest(costs, places, bins.axes, break_ties=False)
    offsets = map(jnp.subtract, places, origins)
    summary = softmax(-costs, bins.axes, *offsets, peak=-best, temperature=temperature)
    means = tuple(map(jnp.add, origins, summary.means))
    return (means, summary.is_empty), (values, temperature, positions, where, cut, origins, summary)


def _backward(bins: Bins, saved: Any, cotangents: tuple[Arrays, Array]) -> tuple[Any, ...]:
    values, temperature, positions, where, cut, origins, summary = saved
    costs = bins.costs(values, where, cut)
    exponents = log_weights(-costs, summary.peak, temperature)
    weights = exp_of_nonpositive(exponents)
    per_weight = [cotangent / summary.total for cotangent in cotangents[0]]

    # cotangent * probability * (mean - position) / temperature, summed over the axes
    by_axis = zip(per_weight, summary.means, _places(bins, costs, positions), origins, strict=True)
    slopes = (g / temperature * (mean - (place - origin)) for g, mean, place, origin in by_axis)
    grad_costs = weights * functools.reduce(jnp.add, slopes)
    (grad_temperature,) = sums([grad_costs * exponents], bins.axes, costly=True)
    return (
        (-grad_costs if bins.maximise else grad_costs).astype(values.dtype),
        _sum_like(grad_temperature, temperature),
        tuple(
            None if given is None else _sum_like(weights * g, given)
            for given, g in zip(positions, per_weight, strict=True)
        ),
        None,
    )


mean_position = custom_vjp(_forward, _backward, static=1)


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
