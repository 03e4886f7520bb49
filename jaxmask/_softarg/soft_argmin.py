"""`soft_argmin` and `soft_argmax`: their arguments, checked and brought into one form."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmask._core.checks import (
    ArrayLike,
    Axis,
    as_axes,
    as_float,
    as_int,
    as_mask,
    as_scalar,
    check_broadcasts,
)
from jaxmask._core.entry import from_host, jitted, mask_from_host
from jaxmask._core.precision import nan_unless
from jaxmask._ops.reduce import SHRINK
from jaxmask._softarg.bins import Bins
from jaxmask._softarg.mean_position import Positions, mean_position

PositionsLike = ArrayLike | Sequence[ArrayLike | None] | None


def _each_from_host(name: str, value: Any) -> Any:
    """The positions of several axes differ in length, so they cannot become one array."""
    if isinstance(value, list | tuple) and any(each is None or np.ndim(each) for each in value):
        return tuple(from_host(name, each) for each in value)
    return from_host(name, value)


@jitted("axis", "window", "top_k", positions=_each_from_host, where=mask_from_host)
def soft_argmin(
    costs: ArrayLike,
    *,
    axis: Axis = -1,
    temperature: ArrayLike = 1.0,
    positions: PositionsLike = None,
    where: ArrayLike | None = None,
    window: int | None = None,
    top_k: int | None = None,
    empty: ArrayLike = 0.0,
) -> Array:
    """A differentiable argmin: `sum(positions * softmax(-costs / temperature))` along `axis`.

    Args:
        costs: One cost per bin. `+inf` masks a bin.
        axis: The axis of the bins. With a tuple, or `None` for all axes, the softmax is joint, and
            the result gets a last axis with one coordinate per axis, in the order given.
        temperature: Positive; lower is sharper. A scalar, or an array with the rank of `costs`
            and size 1 along `axis`.
        positions: Where each bin lies; by default at 0, 1, ... A vector with one entry per bin, or
            an array with the rank of `costs`. With a tuple of axes, one of these (or `None`) each.
        where: Keeps the bins where it is true. It has the rank of `costs`.
        window: Keep only the bins within this many of the first best one, along each axis, so that
            a second mode does not pull the mean.
        top_k: Keep only the best k bins, of those in the window. Ties go to the first.
        empty: The result where no bin is kept.

    Returns:
        The mean position, with the shape of `costs` less `axis`.

    Examples:
        >>> costs = jnp.array([0.0, 9.0, 9.0, 9.0, 0.0])
        >>> print(jm.soft_argmin(costs, temperature=0.1))
        2.0
        >>> print(jm.soft_argmin(costs, temperature=0.1, window=1))
        0.0
    """
    bins = _as_bins(costs, axis, window, top_k, maximise=False)
    return _locate("costs", costs, bins, axis, temperature, positions, where, empty)


@jitted("axis", "window", "top_k", positions=_each_from_host, where=mask_from_host)
def soft_argmax(
    scores: ArrayLike,
    *,
    axis: Axis = -1,
    temperature: ArrayLike = 1.0,
    positions: PositionsLike = None,
    where: ArrayLike | None = None,
    window: int | None = None,
    top_k: int | None = None,
    empty: ArrayLike = 0.0,
) -> Array:
    """A differentiable argmax: `sum(positions * softmax(scores / temperature))` along `axis`.

    It is `soft_argmin(-scores)` and takes the same options. A score of `-inf` masks a bin.
    Scores are logits: of a heat map between 0 and 1, pass the logarithm.

    Examples:
        >>> heat_map = jnp.array([[0.0, 0.0, 0.0], [0.0, 1.0, 2.0]])
        >>> row, column = jm.soft_argmax(heat_map, axis=(0, 1))
        >>> print(f"{row:.4f} {column:.4f}")
        0.7873 1.4529
    """
    bins = _as_bins(scores, axis, window, top_k, maximise=True)
    return _locate("scores", scores, bins, axis, temperature, positions, where, empty)


def _as_bins(
    values: ArrayLike, axis: Axis, window: int | None, top_k: int | None, *, maximise: bool
) -> Bins:
    axes = as_axes("axis", axis, np.ndim(values))
    if not axes:
        raise ValueError(f"`axis={axis}` names no axis. Name the axis of the bins.")
    return Bins(
        axes=axes,
        maximise=maximise,
        window=None if window is None else as_int("window", window, minimum=0),
        top_k=None if top_k is None else as_int("top_k", top_k, minimum=1),
    )


def _locate(
    name: str,
    values: ArrayLike,
    bins: Bins,
    axis: Axis,
    temperature: ArrayLike,
    positions: PositionsLike,
    where: ArrayLike | None,
    empty: ArrayLike,
) -> Array:
    values, working = jnp.asarray(values), as_float(name, values)
    # Half precision is widened inside the rule, so that the backward pass keeps no wide copy.
    if not jnp.issubdtype(values.dtype, jnp.floating):
        values = working
    joint = axis is None or isinstance(axis, Sequence)
    temperature = _as_temperature(temperature, working, bins.axes)
    places = _as_positions(positions, working, bins.axes, joint)
    mask = as_mask("where", where, values.shape)
    units = [1.0 if each is None else _unit_of(each) for each in places]
    places = tuple(
        None if x is None else x * (1 / unit) for x, unit in zip(places, units, strict=True)
    )
    means, is_empty = mean_position(bins, values, temperature, places, mask)
    empty = as_scalar("empty", empty, working.dtype)
    coordinates = [
        nan_unless(temperature > 0, jnp.where(is_empty, empty, mean * unit)).squeeze(bins.axes)
        for mean, unit in zip(means, units, strict=True)
    ]
    return jnp.stack(coordinates, axis=-1) if joint else coordinates[0]


def _unit_of(positions: Array) -> Array:
    """1, unless the positions are so large that their sums would overflow."""
    is_large = jnp.abs(positions).max(initial=0) > jnp.finfo(positions.dtype).max * SHRINK
    return jnp.where(is_large, 1 / SHRINK, 1).astype(positions.dtype)


def _as_temperature(value: ArrayLike, costs: Array, axes: tuple[int, ...]) -> Array:
    temperature = as_float("temperature", value, costs.dtype)
    if temperature.ndim == 0:
        return temperature.reshape((1,) * costs.ndim)
    check_broadcasts("temperature", temperature, costs.shape)
    if any(temperature.shape[axis] != 1 for axis in axes):
        raise ValueError(
            f"`temperature` has shape {temperature.shape}, but there is only one per result. "
            "Give it size 1 along `axis`."
        )
    return temperature


def _as_positions(value: Any, costs: Array, axes: tuple[int, ...], joint: bool) -> Positions:
    def along(axis: int, value: ArrayLike | None) -> Array | None:
        if value is None:
            return None
        positions = as_float("positions", value, costs.dtype)
        if positions.ndim > 1:
            check_broadcasts("positions", positions, costs.shape)
            return positions
        if positions.shape != (costs.shape[axis],):
            raise ValueError(
                f"`positions` has shape {positions.shape} for axis {axis}, which has "
                f"{costs.shape[axis]} bins. Give one position per bin."
            )
        return jnp.expand_dims(positions, [each for each in range(costs.ndim) if each != axis])

    if value is None:
        return (None,) * len(axes)
    if not joint:
        return (along(axes[0], value),)
    if not isinstance(value, tuple) or len(value) != len(axes):
        got = len(value) if isinstance(value, tuple) else f"one array of shape {np.shape(value)}"
        raise ValueError(
            f"`positions` must hold one array for each of the {len(axes)} axes, got {got}. "
            "Pass a tuple, with `None` for an axis that counts 0, 1, ..."
        )
    return tuple(map(along, axes, value))
