"""Softmax cross-entropy over the tokens that count, from logits or from the layer before them."""

from __future__ import annotations

from typing import Literal, Unpack, overload

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmask._core.checks import ArrayLike, Axis, as_float, as_scalar
from jaxmask._core.sharding import AxisName, psum
from jaxmask._losses.head import Head, head_losses, head_total
from jaxmask._losses.labels import as_labels
from jaxmask._losses.token_arguments import TokenOptions, per_class, read_tokens, token_loss
from jaxmask._losses.token_losses import token_losses


@overload
def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    return_count: Literal[False] = False,
    **options: Unpack[TokenOptions],
) -> Array: ...
@overload
def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    return_count: Literal[True],
    **options: Unpack[TokenOptions],
) -> tuple[Array, Array]: ...
@overload
def cross_entropy(
    logits: ArrayLike, labels: ArrayLike, *, return_count: bool, **options: Unpack[TokenOptions]
) -> Array | tuple[Array, Array]: ...
@token_loss
def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    class_weights: ArrayLike | None = None,
    ignore_index: int | None = -100,
    label_smoothing: ArrayLike = 0.0,
    z_loss: ArrayLike = 0.0,
    soft_cap: ArrayLike | None = None,
    reduce_axis: Axis = None,
    segments: ArrayLike | None = None,
    num_segments: int | None = None,
    axis_name: AxisName = None,
    empty: ArrayLike = 0.0,
    return_count: bool = False,
) -> Array | tuple[Array, Array]:
    """The mean of `-log softmax(logits)[label]` over the kept tokens.

    With smoothing `s`, a token's loss is `-(1 - s) * log p[label] - s * mean(log p)`. A logit of
    `-inf` rules its class out. A kept label outside `[0, classes)` gives NaN.

    Args:
        logits: Shape `(..., classes)`. Those of a token that is not kept may be anything.
        labels: Integers of shape `(...)`, or probabilities: floats of the logits' shape.
        where: True for the tokens to keep. It has the tokens' rank, and axes of size 1 broadcast.
        weights: One weight per token, shaped like `where`. Weights are relative within each mean,
            so with `reduce_axis=()` they cancel.
        class_weights: One weight per class, as PyTorch's `weight`. A token with an integer label
            counts for its class's weight.
        ignore_index: Tokens with this integer label are not kept. `None` ignores none.
        label_smoothing: The share of the target that is spread over all classes, from 0 to 1.
        z_loss: Adds `z_loss * logsumexp(logits)**2` to each token, which keeps logits small.
        soft_cap: Replaces the logits by `soft_cap * tanh(logits / soft_cap)` before all else.
        reduce_axis: The axes of the tokens to average over; all of them by default.
        segments: An id per token, shaped like `where`. The averaged axes are pooled by id, and
            the result gains a last axis of segments. A negative id is padding.
        num_segments: The length of that axis. A kept id that is not below it gives NaN.
        axis_name: A mapped axis (`shard_map`, `pmap`, `vmap`) to average over as well.
        empty: The result where no token is kept.
        return_count: Return `(mean, count)`. The count is the sum of the kept weights.

    Examples:
        >>> logits = jnp.array([[0.0, 0.0], [jnp.nan, jnp.nan]])
        >>> print(f"{jm.cross_entropy(logits, [1, -100]):.4f}")
        0.6931
    """
    logits, labels = _real("logits", logits), jnp.asarray(labels)
    are_probabilities = jnp.issubdtype(labels.dtype, jnp.floating) and labels.shape == logits.shape
    labels = labels if are_probabilities else as_labels(labels)
    fits = are_probabilities or logits.shape[:-1] == labels.shape
    if logits.ndim == 0 or not fits or logits.shape[-1] == 0:
        raise ValueError(
            f"`logits` has shape {logits.shape}, but must have the shape of `labels`, "
            f"{labels.shape}, and then an axis of classes. Put the classes last with "
            "`jnp.moveaxis`, and give the labels as indices, or as floats if they are one-hot."
        )
    tokens = read_tokens(
        labels,
        logits.shape[-1],
        as_float("logits", logits).dtype,
        where=where,
        weights=weights,
        class_weights=class_weights,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        z_loss=z_loss,
        soft_cap=soft_cap,
        reduce_axis=reduce_axis,
        segments=segments,
        num_segments=num_segments,
        axis_name=axis_name,
    )
    losses = token_losses(logits, tokens.labels, tokens.kept, tokens.formula)
    mean, count = tokens.mean(losses, empty)
    return (mean, count) if return_count else mean


@overload
def linear_cross_entropy(
    hidden: ArrayLike,
    table: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    return_count: Literal[False] = False,
    **options: Unpack[TokenOptions],
) -> Array: ...
@overload
def linear_cross_entropy(
    hidden: ArrayLike,
    table: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    return_count: Literal[True],
    **options: Unpack[TokenOptions],
) -> tuple[Array, Array]: ...
@overload
def linear_cross_entropy(
    hidden: ArrayLike,
    table: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    return_count: bool,
    **options: Unpack[TokenOptions],
) -> Array | tuple[Array, Array]: ...
@token_loss
def linear_cross_entropy(
    hidden: ArrayLike,
    table: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    class_weights: ArrayLike | None = None,
    ignore_index: int | None = -100,
    label_smoothing: ArrayLike = 0.0,
    z_loss: ArrayLike = 0.0,
    soft_cap: ArrayLike | None = None,
    reduce_axis: Axis = None,
    segments: ArrayLike | None = None,
    num_segments: int | None = None,
    axis_name: AxisName = None,
    empty: ArrayLike = 0.0,
    return_count: bool = False,
) -> Array | tuple[Array, Array]:
    """`cross_entropy(hidden @ table.T + bias, labels)`, without ever holding all the logits.

    Only the kept tokens are multiplied, whatever the mask, and a new mask does not recompile. The
    matmuls follow `jnp.matmul` in dtype and precision, and accumulate in float32. The options that
    are not listed here are those of `cross_entropy`.

    Args:
        hidden: Shape `(..., features)`. That of a token that is not kept may be anything.
        table: Shape `(classes, features)`, as an embedding table has. If its gradient is not asked
            for, that matmul is skipped.
        labels: Integers of shape `(...)`.
        bias: Shape `(classes,)`. An entry of `-inf` rules its class out.

    Examples:
        >>> hidden = jnp.array([[1.0, 0.0], [jnp.nan, jnp.nan]])
        >>> print(f"{jm.linear_cross_entropy(hidden, jnp.ones((3, 2)), [1, -100]):.4f}")
        1.0986
    """
    hidden, table, labels = _read_head(hidden, table, labels)
    classes, dtype = table.shape[0], as_float("table", table).dtype
    tokens = read_tokens(
        labels,
        classes,
        dtype,
        where=where,
        weights=weights,
        class_weights=class_weights,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        z_loss=z_loss,
        soft_cap=soft_cap,
        reduce_axis=reduce_axis,
        segments=segments,
        num_segments=num_segments,
        axis_name=axis_name,
    )
    rows = lax.collapse(hidden[None], 0, -1)
    head = Head(rows, table, per_class("bias", bias, classes, dtype), tokens.formula)
    flat = tokens.labels.ravel(), tokens.kept.ravel()
    if segments is None and len(tokens.reduction.axes) == labels.ndim:
        shares, count = tokens.shares(dtype)
        mean = psum(head_total(head, *flat, shares.ravel()), axis_name)
        # Added and not selected, so that a cotangent of 1 stays a constant, and costs no pass.
        mean += jnp.where(count == 0, as_scalar("empty", empty, dtype), 0)
    else:
        mean, count = tokens.mean(head_losses(head, *flat).reshape(labels.shape), empty)
    return (mean, count) if return_count else mean


def _read_head(
    hidden: ArrayLike, table: ArrayLike, labels: ArrayLike
) -> tuple[Array, Array, Array]:
    """The operands in the dtype of their product, and the labels."""
    hidden, table, labels = _real("hidden", hidden), _real("table", table), as_labels(labels)
    if hidden.ndim == 0 or hidden.shape[:-1] != labels.shape:
        raise ValueError(
            f"`hidden` has shape {hidden.shape}, but must have the shape of `labels`, "
            f"{labels.shape}, and then an axis of features. Give each label as an index."
        )
    if table.ndim != 2 or table.shape[1] != hidden.shape[-1] or table.shape[0] == 0:
        raise ValueError(
            f"`table` has shape {table.shape}, but must have a row of {hidden.shape[-1]} features "
            "for each class. Pass `kernel.T` for a dense layer's `(features, classes)` kernel."
        )
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.promote_types(hidden.dtype, table.dtype)
    return hidden.astype(dtype), table.astype(dtype), labels


def _real(name: str, value: ArrayLike) -> Array:
    """Half precision stays as it is, or the backward pass would keep a float32 copy."""
    array = jnp.asarray(value)
    return array if jnp.issubdtype(array.dtype, jnp.floating) else as_float(name, array)
