"""What measuring needs of each point, computed once for any number of slabs."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from jaxmask._core.directions import inverse_lengths, unit_rows, weighted
from jaxmask._core.dispatch import is_symbolic
from jaxmask._core.precision import power_of_two_below
from jaxmask._ops.distances import cosine
from jaxmask._ops.distances.reference import Metric

# So many points, or up to twice as many, are enough to find the midst of a set.
_SAMPLE = 256


class Points(NamedTuple):
    """A set of points. XLA drops the fields that a program does not read.

    Attributes:
        given: The points as they came.
        centred: Their `coordinates`, less a centre that both sets share. The gradient goes here.
        norms: The squared lengths of those; infinite if a sum of them might overflow.
        is_zero, may_tie: For the cosine: the rows of zeros, and those of `cosine.may_tie`.
        transposed: `centred.T`, which only the second of two sets has.
    """

    given: Float[Array, "n d"]
    centred: Float[Array, "n d"]
    norms: Float[Array, " n"]
    is_zero: Bool[Array, " n"]
    may_tie: Bool[Array, " n"]
    transposed: Float[Array, "d n"] | None = None

    @classmethod
    def cotangent(cls, centred: Array) -> Points:
        return cls._make(centred if name == "centred" else None for name in cls._fields)


def coordinates(given: Array, metric: Metric, weights: Array | None) -> Float[Array, "n d"]:
    """Whose differences the metric measures."""
    return unit_rows(given, weights) if metric == "cosine" else given


def prepared(
    x: Array, y: Array | None, metric: Metric, weights: Array | None = None
) -> tuple[Points, Points]:
    """Both sets, centred in the midst of `y`. `None` stands for `x` again."""
    others = x if y is None else y
    stride = 1 if is_symbolic(others.shape[0]) else others.shape[0] // _SAMPLE
    sample = others[::stride] if stride > 1 else others
    centre = _centre_of(lax.stop_gradient(coordinates(sample, metric, weights)))

    def points(given: Array) -> Points:
        centred = coordinates(given, metric, weights) - centre
        norms = lax.stop_gradient((weighted(centred, weights) * centred).sum(1))
        norms = jnp.where(norms > jnp.finfo(norms.dtype).max / 8, jnp.inf, norms)
        if metric != "cosine":
            return Points(given, centred, norms, *[jnp.zeros(norms.shape, bool)] * 2)
        is_zero = inverse_lengths(given, weights)[0][:, 0] == 0
        return Points(given, centred, norms, is_zero, cosine.may_tie(given, weights))

    second = points(others)
    return second if y is None else points(x), second._replace(transposed=second.centred.T)


def _centre_of(points: Array) -> Float[Array, "1 d"]:
    """Near the mean, but a few coarse steps from the first point, so that integers stay exact."""
    if points.shape[0] == 0:
        return jnp.zeros((1, points.shape[1]), points.dtype)
    offsets = points - points[:1]
    step = power_of_two_below(jnp.abs(offsets).max(0, keepdims=True)) / 8
    return points[:1] + step * jnp.round(offsets.mean(0, keepdims=True) / step)
