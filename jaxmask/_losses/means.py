"""Means that divide by how many entries count, not by how many there are."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxmask._core.checks import (
    ArrayLike,
    Axis,
    as_axes,
    as_float,
    as_mask,
    as_scalar,
    check_broadcasts,
)
from jaxmask._core.entry import jitted
from jaxmask._core.precision import divide, nan_unless
from jaxmask._core.sharding import AxisName, psum, vary_alike
from jaxmask._losses.totals import (
    soft_parts,
    total_and_count,
    weighted_total_and_weight,
)

_REDUCTION = ("axis", "keepdims", "axis_name")


@jitted(*_REDUCTION, "return_count")
def nonzero_mean(
    x: ArrayLike,
    *,
    where: ArrayLike | None = None,
    axis: Axis = None,
    keepdims: bool = False,
    axis_name: AxisName = None,
    empty: ArrayLike = 0.0,
    return_count: bool = False,
) -> Any:
    """The mean of the nonzero entries: `sum(x) / count(x != 0)`.

    The count is a constant to the gradient, so every kept entry, zero or not, gets `1 / count`.
    Negative entries count; `masked_mean(x, x > 0)` leaves them out.

    Args:
        x: The values, usually one loss per example.
        where: True for the entries to keep. It has the rank of `x`, and axes of size 1 broadcast.
        axis: The axes to average over; all of them by default.
        keepdims: Leave the averaged axes in place, with size 1.
        axis_name: A mapped axis (`shard_map`, `pmap`, `vmap`) to average over as well.
        empty: The result where there is nothing to average.
        return_count: Return `(mean, count)`, with the count as a float.

    Examples:
        >>> value, gradient = jax.value_and_grad(jm.nonzero_mean)(jnp.array([0.0, 2.0, 4.0]))
        >>> print(value, gradient)
        3.0 [0.5 0.5 0.5]
    """
    x, _, axes = _kept(x, where, axis)
    totals = _gathered(total_and_count(x, x != 0, axes), axes, keepdims, axis_name)
    return mean_of(*totals, empty=empty, return_count=return_count)


@jitted(*_REDUCTION, "return_count")
def masked_mean(
    x: ArrayLike,
    where: ArrayLike | None = None,
    *,
    weights: ArrayLike | None = None,
    axis: Axis = None,
    keepdims: bool = False,
    axis_name: AxisName = None,
    empty: ArrayLike = 0.0,
    return_count: bool = False,
) -> Any:
    """The weighted mean of the kept entries: `sum(w * x) / sum(w)`.

    Args:
        x: The values. Those that are not kept may be anything, NaN included.
        where: True for the entries to keep. It has the rank of `x`, and axes of size 1 broadcast.
        weights: One weight per entry, shaped like `where`; 1 by default.
        axis: The axes to average over; all of them by default.
        keepdims: Leave the averaged axes in place, with size 1.
        axis_name: A mapped axis (`shard_map`, `pmap`, `vmap`) to average over as well.
        empty: The result where the kept weights sum to zero.
        return_count: Return `(mean, sum(w))`.

    Examples:
        >>> print(jm.masked_mean([1.0, jnp.nan, 3.0], [True, False, True]))
        2.0
    """
    x, kept, axes = _kept(x, where, axis)
    if weights is None:
        totals = total_and_count(*vary_alike(x, kept), axes)
    else:
        weights = as_float("weights", weights, x.dtype)
        check_broadcasts("weights", weights, x.shape)
        totals = weighted_total_and_weight(*vary_alike(x, jnp.where(kept, weights, 0)), axes)
    totals = _gathered(totals, axes, keepdims, axis_name)
    return mean_of(*totals, empty=empty, return_count=return_count)


@jitted(*_REDUCTION)
def soft_count_nonzero(
    x: ArrayLike,
    *,
    eps: ArrayLike,
    where: ArrayLike | None = None,
    axis: Axis = None,
    keepdims: bool = False,
    axis_name: AxisName = None,
) -> Array:
    """A count of the nonzero entries that has a gradient: `sum(|x| / (|x| + eps))`.

    At `x = 0`, where the formula has a corner, the gradient is 0.

    Args:
        x: The values.
        eps: The size at which an entry counts for a half. It must be positive.
        where: True for the entries to keep.
        axis: The axes to count over; all of them by default.
        keepdims: Leave the counted axes in place, with size 1.
        axis_name: A mapped axis to count over as well.

    Examples:
        >>> print(jm.soft_count_nonzero([0.0, 1.0, -3.0], eps=1.0))
        1.25
    """
    _, (above, below, _) = _soft_parts(x, eps, where, axis, keepdims, axis_name)
    return above + below


@jitted(*_REDUCTION)
def soft_nonzero_mean(
    x: ArrayLike,
    *,
    eps: ArrayLike,
    where: ArrayLike | None = None,
    axis: Axis = None,
    keepdims: bool = False,
    axis_name: AxisName = None,
    empty: ArrayLike = 0.0,
) -> Array:
    """`sum(x) / soft_count_nonzero(x, eps=eps)`: a nonzero mean without jumps.

    Args:
        x: The values.
        eps: The size at which an entry counts for a half. It must be positive.
        where: True for the entries to keep.
        axis: The axes to average over; all of them by default.
        keepdims: Leave the averaged axes in place, with size 1.
        axis_name: A mapped axis to average over as well.
        empty: The result where every kept entry is zero.

    Examples:
        >>> print(jm.soft_nonzero_mean([0.0, 1.0, 3.0], eps=1.0))
        3.2
    """
    eps, (above, below, excess) = _soft_parts(x, eps, where, axis, keepdims, axis_name)
    # `sum(x)` is `eps * (above - below) + excess`. Far below `eps` the first term is nearly all of
    # it, and nearly `±eps * count`, so that constant comes out before it can swamp the gradient.
    side = jnp.where(above < below, -eps, eps)
    fewer = jnp.where(above < below, above, below)
    mean = side + mean_of(excess - 2 * side * fewer, above + below, empty=0.0)
    return jnp.where(above + below == 0, as_scalar("empty", empty, mean.dtype), mean)


def mean_of(total: Array, count: Array, *, empty: ArrayLike, return_count: bool = False) -> Any:
    """`total / count`, or `empty` with a zero gradient where the count is zero."""
    nothing = (count == 0) & ~jnp.isnan(total)
    mean = divide(total, jnp.where(count == 0, 1, count))
    mean = jnp.where(nothing, as_scalar("empty", empty, total.dtype), mean)
    return (mean, count) if return_count else mean


def _kept(
    x: ArrayLike, where: ArrayLike | None, axis: Axis
) -> tuple[Array, Array, tuple[int, ...]]:
    """`x` with zeros behind the mask, the mask at full size, and the axes to reduce."""
    x = as_float("x", x)
    mask = as_mask("where", where, x.shape)
    kept = jnp.broadcast_to(True if mask is None else mask, x.shape)
    return x if mask is None else jnp.where(kept, x, 0), kept, as_axes("axis", axis, x.ndim)


def _gathered(
    totals: Any, axes: tuple[int, ...], keepdims: bool, axis_name: AxisName
) -> tuple[Array, ...]:
    totals = psum(totals, axis_name)
    return jax.tree.map(functools.partial(jnp.expand_dims, axis=axes if keepdims else ()), totals)


def _soft_parts(
    x: ArrayLike,
    eps: ArrayLike,
    where: ArrayLike | None,
    axis: Axis,
    keepdims: bool,
    axis_name: AxisName,
) -> tuple[Array, tuple[Array, ...]]:
    x, _, axes = _kept(x, where, axis)
    eps = as_scalar("eps", eps, x.dtype)
    parts = soft_parts(*vary_alike(x, nan_unless(eps > 0, eps)), axes)
    return eps, _gathered(parts, axes, keepdims, axis_name)
