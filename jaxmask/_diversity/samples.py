"""Reading a set of samples, and the arguments that have one entry per sample or per feature."""

import math

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from jaxmask._core.checks import (
    ArrayLike,
    as_axes,
    as_float,
    as_int,
    as_mask,
    check_broadcasts,
    in_widest_dtype,
)
from jaxmask._core.entry import jitted, mask_from_host
from jaxmask._core.precision import nan_unless, unfolded
from jaxmask._core.stand_ins import with_stand_ins


@jitted("sample_axis", where=mask_from_host)
def as_samples(
    x: ArrayLike, sample_axis: int | None, where: ArrayLike | None
) -> tuple[Float[Array, "n d"], Bool[Array, " n"] | None]:
    """One row per sample, and which rows are kept.

    A masked row becomes a copy of a kept one, which is valid input to any kernel.
    """
    x = as_float("x", x)
    if x.ndim == 0:
        raise ValueError("`x` must hold a set of samples, got a scalar. Pass a vector or a matrix.")
    if sample_axis is None and x.ndim > 2:
        raise ValueError(
            f"`x` has shape {x.shape}, so it is not clear which axis counts the samples. "
            "Name it with `sample_axis`, or use `jax.vmap` for a batch of sets."
        )
    axis = 0 if sample_axis is None else as_int("sample_axis", sample_axis)
    x = jnp.moveaxis(x, as_axes("sample_axis", axis, x.ndim)[0], 0)
    x = x.reshape(len(x), math.prod(x.shape[1:]))
    kept = as_kept(where, len(x))
    return unfolded(x if kept is None else with_stand_ins(x, kept)), kept


def as_kept(where: ArrayLike | None, count: int) -> Bool[Array, " n"] | None:
    kept = as_mask("where", where, (count,))
    return None if kept is None or not count else jnp.broadcast_to(kept, count)


def as_given(
    given: ArrayLike, x: Float[Array, "n d"], sample_axis: int | None
) -> tuple[int, Array]:
    """How many samples are given, and their rows followed by those of `x`."""
    given = as_float("given", given)
    if given.shape == (0,):
        return 0, x
    if given.ndim == 0 or (sample_axis is None and given.ndim > 2):
        raise ValueError(f"`given` must be a set of samples like `x`, got shape {given.shape}.")
    rows, _ = as_samples(given, sample_axis, None)
    if rows.shape[1] != x.shape[1]:
        raise ValueError(
            f"`given` has shape {given.shape}, but a sample of `x` has {x.shape[1]} features. Pass "
            "the samples themselves, such as `x[indices]`, with a sample axis even for one."
        )
    return len(rows), jnp.concatenate(in_widest_dtype(rows, x))


def per_sample(name: str, values: ArrayLike | None, like: Array, kept: Array | None) -> Array:
    """One float for each row of `like`: 1 by default, 0 for a masked row, NaN if negative."""
    values = scores_per_sample(name, jnp.ones(1) if values is None else values, like, kept)
    return nan_unless(values >= 0, values)


def scores_per_sample(name: str, values: ArrayLike, like: Array, kept: Array | None) -> Array:
    """One float for each row of `like`, and 0 for a masked row."""
    values = as_float(name, values, like.dtype)
    check_broadcasts(name, values, like.shape[:1])
    values = jnp.broadcast_to(values, len(like))
    return values if kept is None else jnp.where(kept, values, 0)


def as_point_sets(x: ArrayLike, y: ArrayLike | None) -> tuple[Array, Array | None]:
    """Two matrices with the same features and dtype. A vector is a set of scalars."""

    def as_points(name: str, points: ArrayLike) -> Array:
        points = as_float(name, points)
        if points.ndim not in (1, 2):
            raise ValueError(
                f"`{name}` must be a vector or a matrix with one point per row, got shape "
                f"{points.shape}. Flatten its features, or use `jax.vmap` for a batch of sets."
            )
        return unfolded(points if points.ndim == 2 else points[:, None])

    x = as_points("x", x)
    if y is None:
        return x, None
    y = as_points("y", y)
    if x.shape[1] != y.shape[1]:
        raise ValueError(
            f"`x` has {x.shape[1]} features and `y` has {y.shape[1]}; they must have the same."
        )
    x, y = in_widest_dtype(x, y)
    return x, y


def as_feature_weights(weights: ArrayLike | None, x: Array) -> Float[Array, " d"] | None:
    if weights is None:
        return None
    weights = as_float("feature_weights", weights, x.dtype)
    if weights.shape != x.shape[1:]:
        raise ValueError(
            f"`feature_weights` has shape {weights.shape}, but the points have {x.shape[1]} "
            "features. Pass a vector with one weight for each."
        )
    return nan_unless(weights >= 0, weights)
