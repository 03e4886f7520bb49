"""The arguments that the two token losses share, checked: which tokens count, and for how much."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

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
from jaxmask._core.entry import from_host, jitted, labels_from_host, mask_from_host
from jaxmask._core.precision import divide, nan_unless
from jaxmask._core.sharding import AxisName
from jaxmask._losses.averaging import (
    AveragingOptions,
    Reduction,
    SegmentOptions,
    counted_mean,
    weighted_mean,
)
from jaxmask._losses.segments import as_segments
from jaxmask._losses.token_losses import Formula


class TokenOptions(AveragingOptions, SegmentOptions, total=False):
    where: ArrayLike | None
    weights: ArrayLike | None
    class_weights: ArrayLike | None
    ignore_index: int | None
    label_smoothing: ArrayLike
    z_loss: ArrayLike
    soft_cap: ArrayLike | None
    reduce_axis: Axis


def _is_off(value: Any) -> bool:
    return value is None or (isinstance(value, int | float) and value == 0)


def _none_if_off(name: str, value: Any) -> Any:
    """Traced, a zero would be computed with."""
    return None if _is_off(value) else from_host(name, value)


token_loss = jitted(
    "ignore_index",
    "reduce_axis",
    "num_segments",
    "axis_name",
    "return_count",
    labels=labels_from_host,
    segments=labels_from_host,
    where=mask_from_host,
    label_smoothing=_none_if_off,
    z_loss=_none_if_off,
)


class Tokens(NamedTuple):
    """A call's tokens, and the mean that it takes of them.

    Attributes:
        labels: Indices or probabilities, and 0 for a token that is not kept or not valid.
        valid: False for a kept token whose label or options are out of range.
        weights: 0 for a token that is not kept. `None` without weights.
        counts: What each token adds to the divisor, before its weight.
    """

    labels: Array
    kept: Array
    valid: Array
    weights: Array | None
    counts: Array
    formula: Formula
    reduction: Reduction

    def mean(self, losses: Array, empty: ArrayLike) -> tuple[Array, Array]:
        """The mean and the count, of losses that are 0 where a token is not kept."""
        losses = nan_unless(self.valid, losses)
        if self.weights is None:
            return counted_mean(lambda: losses, self.counts, self.reduction, empty)
        counts = self.counts.astype(losses.dtype)
        return weighted_mean(losses, self.weights, self.reduction, empty, counts)

    def shares(self, dtype: DTypeLike) -> tuple[Array, Array]:
        """Each token's factor in a mean over all of them, and the count."""
        weights, unit = self.kept.astype(dtype), 1
        if self.weights is not None:
            weights, unit = self.reduction.in_own_unit(self.weights)
        (count,) = self.reduction.finish(self.reduction.sums([weights * self.counts.astype(dtype)]))
        shares = jnp.where(count == 0, 0, divide(weights, jnp.where(count == 0, 1, count)))
        return nan_unless(self.valid, shares), count * unit


def read_tokens(
    labels: Array,
    classes: int,
    dtype: DTypeLike,
    *,
    where: ArrayLike | None,
    weights: ArrayLike | None,
    class_weights: ArrayLike | None,
    ignore_index: int | None,
    label_smoothing: ArrayLike,
    z_loss: ArrayLike,
    soft_cap: ArrayLike | None,
    reduce_axis: Axis,
    segments: ArrayLike | None,
    num_segments: int | None,
    axis_name: AxisName,
) -> Tokens:
    """Float `labels` are probabilities, with the classes last. `dtype` is the working one."""
    are_indices = jnp.issubdtype(labels.dtype, jnp.integer)
    shape = labels.shape if are_indices else labels.shape[:-1]
    mask = as_mask("where", where, shape)
    kept = jnp.broadcast_to(True if mask is None else mask, shape)
    if are_indices:
        kept &= ~_is_ignored(labels, ignore_index)
    pools, mask = as_segments(segments, num_segments, kept, shape)
    kept = kept if mask is None else mask
    formula, valid = _formula(classes, dtype, label_smoothing, class_weights, z_loss, soft_cap)

    counts = kept
    if are_indices:
        in_range = (labels >= 0) & (labels < classes)
        labels = jnp.where(kept & in_range, labels, 0).astype(jnp.int32)
        if (weight := formula.weight_of(labels)) is not None:
            counts = jnp.where(kept, weight, 0)
    else:
        in_range = labels.min(-1) >= 0
        labels = jnp.where(kept[..., None], as_float("labels", labels, dtype), 0)
    if weights is not None:
        weights = as_float("weights", weights, dtype)
        check_broadcasts("weights", weights, shape)
        weights = jnp.where(kept, weights, 0)
    reduction = Reduction(as_axes("reduce_axis", reduce_axis, len(shape)), False, axis_name, pools)
    return Tokens(labels, kept, ~kept | (in_range & valid), weights, counts, formula, reduction)


def per_class(name: str, value: ArrayLike | None, classes: int, dtype: DTypeLike) -> Array | None:
    if value is None:
        return None
    array = as_float(name, value, dtype)
    if array.shape != (classes,):
        raise ValueError(
            f"`{name}` has shape {array.shape}, but must have one entry per class: ({classes},)."
        )
    return array


def _formula(
    classes: int, dtype: DTypeLike, smoothing: Any, class_weights: Any, z_loss: Any, cap: Any
) -> tuple[Formula, Array]:
    """The options, and whether they are in range."""
    formula, valid = Formula(), jnp.array(True)
    if not _is_off(smoothing):
        smoothing = as_scalar("label_smoothing", smoothing, dtype)
        formula, valid = Formula(smoothing), (smoothing >= 0) & (smoothing <= 1)
    if not _is_off(z_loss):
        z_loss = as_scalar("z_loss", z_loss, dtype)
        formula, valid = formula._replace(z_loss=z_loss), valid & (z_loss >= 0)
    if cap is not None:
        cap = as_scalar("soft_cap", cap, dtype)
        formula, valid = formula._replace(soft_cap=cap), valid & (cap > 0)
    class_weights = per_class("class_weights", class_weights, classes, dtype)
    return formula._replace(class_weights=class_weights), valid


def _is_ignored(labels: Array, ignore_index: int | None) -> Array:
    # Cast to unsigned labels' dtype, -100 would wrap into a label that it is not.
    limits = jnp.iinfo(labels.dtype)
    if ignore_index is None or not limits.min <= as_int("ignore_index", ignore_index) <= limits.max:
        return jnp.zeros(labels.shape, bool)
    return labels == labels.dtype.type(ignore_index)
