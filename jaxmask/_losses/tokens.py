"""Softmax cross-entropy over the tokens that count."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmask._core.checks import ArrayLike, Axis, as_axes, as_float, as_int, as_mask, as_scalar
from jaxmask._core.entry import jitted
from jaxmask._core.exponential import exp_of_nonpositive
from jaxmask._core.precision import nan_unless
from jaxmask._core.sharding import AxisName, by_platform, vary_alike
from jaxmask._losses.labels import as_labels
from jaxmask._losses.means import masked_mean

# Rows of fewer classes vectorise too poorly to be worth writing out.
_WIDE_ROW = 32


@jitted("ignore_index", "reduce_axis", "axis_name", "return_count")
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
) -> Any:
    """The mean of `-log softmax(logits)[label]` over the kept tokens.

    With smoothing `s`, a token's loss is `-(1 - s) * log p[label] - s * mean(log p)`. A logit of
    `-inf` rules its class out. A kept label outside `[0, classes)` gives NaN.

    Args:
        logits: Shape `(..., classes)`. Those of a token that is not kept may be anything.
        labels: Integers of shape `(...)`.
        where: True for the tokens to keep. It has the rank of `labels`, and axes of size 1
            broadcast.
        weights: One weight per token, shaped like `where`. For class weights, pass
            `class_weights[labels]`.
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
    losses = _token_losses(*vary_alike(logits, smoothing, targets, kept))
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


@jax.custom_vjp
def _token_losses(logits: Array, smoothing: Array, targets: Array, kept: Array) -> Array:
    """Each token's loss. The backward pass keeps the logits, and not the probabilities."""
    return _forward(logits, smoothing, targets, kept, for_backward=False)[0]


def _forward(
    logits: Array, smoothing: Array, targets: Array, kept: Array, for_backward: bool = True
) -> tuple[Array, Any]:
    scores = _scores(logits, kept)
    # The peak stays apart from the log of the sum: added to it, a large one would round it away.
    peak = lax.stop_gradient(scores).max(-1)
    mean_gap = jnp.where(kept, (peak[..., None] - scores).mean(-1), 0)
    peak = jnp.where(kept, peak, 0)

    def fused(scores: Array) -> Array:
        return jnp.exp(scores - peak[..., None]).sum(-1)

    def shared(scores: Array) -> Array:
        # A CPU is bound by the exponentials. Spelt as in the backward pass, they are computed once
        # when the two passes are compiled together, in the buffer that becomes the gradient.
        return exp_of_nonpositive(scores - peak[..., None]).sum(-1)

    sharing = for_backward and scores.shape[-1] >= _WIDE_ROW
    partition = by_platform(scores, cpu=shared if sharing else fused, default=fused)
    partition = jnp.where(kept, partition, 1)
    at_target = jnp.take_along_axis(scores, targets[..., None], -1, mode="clip")[..., 0]
    target_gap = jnp.where(kept, peak - at_target, 0)
    losses = jnp.log(partition) + _share(1 - smoothing, target_gap) + _share(smoothing, mean_gap)
    per_smoothing = _finite(mean_gap) - _finite(target_gap)
    return losses, (logits, smoothing, targets, kept, peak, partition, per_smoothing)


def _backward(saved: Any, cotangent: Array) -> tuple[Array, Array, None, None]:
    logits, smoothing, targets, kept, peak, partition, per_smoothing = saved
    exponentials = exp_of_nonpositive(_scores(logits, kept) - peak[..., None])
    probabilities = exponentials * (1 / partition)[..., None]
    is_target = lax.broadcasted_iota(jnp.int32, logits.shape, targets.ndim) == targets[..., None]
    wanted = jnp.where(is_target, 1 - smoothing, 0) + smoothing / logits.shape[-1]
    of_logits = jnp.where(kept[..., None], cotangent[..., None] * (probabilities - wanted), 0)
    return of_logits.astype(logits.dtype), jnp.sum(cotangent * per_smoothing), None, None


_token_losses.defvjp(_forward, _backward)


def _scores(logits: Array, kept: Array) -> Array:
    """The logits, with the masked ones kept out of second derivatives. A fill would cost a pass."""
    return as_float("logits", jnp.where(kept[..., None], logits, lax.stop_gradient(logits)))


@jax.custom_jvp
def _share(share: Array, gap: Array) -> Array:
    """`share * gap`, but 0 for no share of the infinite gap to a class that is ruled out."""
    return jnp.where(share == 0, 0, share * gap)


# The `where` alone would lose the slope at a share of 0.
_share.defjvps(
    lambda tangent, _, share, gap: tangent * _finite(gap),
    lambda tangent, _, share, gap: share * tangent,
)


def _finite(gap: Array) -> Array:
    return jnp.where(jnp.isinf(gap), 0, gap)
