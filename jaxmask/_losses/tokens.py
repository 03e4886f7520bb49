"""Softmax cross-entropy over the tokens that count."""

from __future__ import annotations

from typing import Literal, Unpack, overload

import jax.numpy as jnp
from jax import Array

from jaxmask._core.checks import ArrayLike, Axis, as_axes, as_float, as_int, as_mask, as_scalar
from jaxmask._core.entry import jitted, labels_from_host, mask_from_host
from jaxmask._core.precision import nan_unless
from jaxmask._core.sharding import AxisName
from jaxmask._losses.averaging import AveragingOptions
from jaxmask._losses.labels import as_labels
from jaxmask._losses.means import masked_mean
from jaxmask._losses.token_losses import token_losses


class _Options(AveragingOptions, total=False):
    where: ArrayLike | None
    weights: ArrayLike | None
    ignore_index: int | None
    label_smoothing: ArrayLike
    reduce_axis: Axis


@overload
def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    return_count: Literal[False] = False,
    **options: Unpack[_Options],
) -> Array: ...
@overload
def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    return_count: Literal[True],
    **options: Unpack[_Options],
) -> tuple[Array, Array]: ...
@overload
def cross_entropy(
    logits: ArrayLike, labels: ArrayLike, *, return_count: bool, **options: Unpack[_Options]
) -> Array | tuple[Array, Array]: ...
@jitted(
    "ignore_index",
    "reduce_axis",
    "axis_name",
    "return_count",
    labels=labels_from_host,
    where=mask_from_host,
)
def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    ignore_index: int | None = -100,
    label_smoothing: ArrayLike = 0.0,
    reduce_axis: Axis = None,
    axis_name: AxisName = None,
    empty: ArrayLike = 0.0,
    return_count: bool = False,
) -> Array | tuple[Array, Array]:
    """The mean of `-log softmax(logits)[label]` over the kept tokens.

    With smoothing `s`, a token's loss is `-(1 - s) * log p[label] - s * mean(log p)`. A logit of
    `-inf` rules its class out. A kept label outside `[0, classes)` gives NaN.

    Args:
        logits: Shape `(..., classes)`. Those of a token that is not kept may be anything.
        labels: Integers of shape `(...)`.
        where: True for the tokens to keep. It has the rank of `labels`, and axes of size 1
            broadcast.
        weights: One weight per token, shaped like `where`. For class weights, pass
            `jnp.take(class_weights, labels, mode="clip")`. Weights are relative within each mean,
            so with `reduce_axis=()` they cancel.
        ignore_index: Tokens with this label are not kept. `None` ignores none.
        label_smoothing: The share of the target that is spread over all classes, from 0 to 1.
        reduce_axis: The axes of `labels` to average over; all of them by default.
        axis_name: A mapped axis (`shard_map`, `pmap`, `vmap`) to average over as well.
        empty: The result where no token is kept.
        return_count: Return `(mean, count)`. The count is the sum of the kept weights.

    Examples:
        >>> logits = jnp.array([[0.0, 0.0], [jnp.nan, jnp.nan]])
        >>> print(f"{jm.cross_entropy(logits, [1, -100]):.4f}")
        0.6931
    """
    logits, labels = jnp.asarray(logits), as_labels(labels)
    working = as_float("logits", logits)
    if logits.ndim == 0 or logits.shape[:-1] != labels.shape or logits.shape[-1] == 0:
        raise ValueError(
            f"`logits` has shape {logits.shape}, but must have the shape of `labels`, "
            f"{labels.shape}, and then an axis of classes. Put the classes last with "
            "`jnp.moveaxis`, and give each label as an index."
        )
    # Half-precision logits stay as they are, or the backward pass would keep a float32 copy.
    logits = logits if jnp.issubdtype(logits.dtype, jnp.floating) else working
    smoothing = as_scalar("label_smoothing", label_smoothing, working.dtype)
    axes = as_axes("reduce_axis", reduce_axis, labels.ndim)
    kept = _kept_tokens(labels, where, ignore_index)

    in_range = (labels >= 0) & (labels < logits.shape[-1])
    valid = ~kept | (in_range & (smoothing >= 0) & (smoothing <= 1))
    targets = jnp.where(in_range, labels, 0).astype(jnp.int32)
    losses = token_losses(logits, smoothing, targets, kept)
    return masked_mean(
        nan_unless(valid, losses),
        kept,
        weights=weights,
        axis=axes,
        axis_name=axis_name,
        empty=empty,
        return_count=return_count,
    )


def _kept_tokens(labels: Array, where: ArrayLike | None, ignore_index: int | None) -> Array:
    mask = as_mask("where", where, labels.shape)
    kept = jnp.broadcast_to(True if mask is None else mask, labels.shape)
    if ignore_index is None:
        return kept
    # Cast to unsigned labels' dtype, -100 would wrap into a label that it is not.
    limits = jnp.iinfo(labels.dtype)
    if not limits.min <= as_int("ignore_index", ignore_index) <= limits.max:
        return kept
    return kept & (labels != labels.dtype.type(ignore_index))
