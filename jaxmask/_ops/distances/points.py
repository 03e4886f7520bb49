"""What measuring needs of each point, computed once for any number of slabs."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from jaxmask._core.directions import unit_rows, weighted
from jaxmask._core.precision import power_of_two_below
from jaxmask._ops.distances import cosine
from jaxmask._ops.distances.reference import Metric


class Points(NamedTuple):
    """A set of points. XLA drops the fields that a program does not read.

    Attributes:
        rows: The coordinates, as unit vectors for the cosine. These alone receive the gradient.
        centred: The rows less a centre that both sets share.
        norms: The squared lengths of those; infinite if a sum of them might overflow.
        given: For the cosine, the rows as they came.
        is_zero, may_tie: For the cosine, the rows of zeros, and those of `cosine.may_tie`.
        transposed: `centred.T`, which only the second of two sets has.
    """

    rows: Float[Array, "n d"]
    centred: Float[Array, "n d"]
    norms: Float[Array, " n"]
    given: Float[Array, "n d"] | None = None
    is_zero: Bool[Array, " n"] | None = None
    may_tie: Bool[Array, " n"] | None = None
    transposed: Float[Array, "d n"] | None = None

    @classmethod
    def cotangent(cls, rows: Array) -> Points:
        return cls._make([rows, *[None] * (len(cls._fields) - 1)])


def prepared(
    x: Array, y: Array | None, metric: Metric, weights: Array | None = None
) -> tuple[Points, Points]:
    """Both sets, centred in the midst of `y`. `None` stands for `x` again."""

    def rows_of(given: Array) -> Array:
        return unit_rows(given, weights) if metric == "cosine" else given

    def points(given: Array, rows: Array) -> Points:
        centred = rows - centre
        norms = lax.stop_gradient((weighted(centred, weights) * centred).sum(1))
        norms = jnp.where(norms > jnp.finfo(norms.dtype).max / 8, jnp.inf, norms)
        if metric != "cosine":
            return Points(rows, centred, norms)
        given = lax.stop_gradient(given)
        is_zero = jnp.abs(lax.stop_gradient(rows)).sum(1) == 0
        return Points(rows, centred, norms, given, is_zero, cosine.may_tie(given, weights))

    others = x if y is None else y
    rows = rows_of(others)
    centre = _centre_of(rows)
    second = points(others, rows)
    first = second if y is None else points(x, rows_of(x))
    return first, second._replace(transposed=second.centred.T)


def _centre_of(points: Array) -> Float[Array, "1 d"]:
    """Near the mean, but a few coarse steps from the first point, so that integers stay exact."""
    points = lax.stop_gradient(points)
    if points.shape[0] == 0:
        return jnp.zeros((1, points.shape[1]), points.dtype)
    offsets = points - points[:1]
    step = power_of_two_below(jnp.abs(offsets).max(0, keepdims=True)) / 8
    return points[:1] + step * jnp.round(offsets.mean(0, keepdims=True) / step)
