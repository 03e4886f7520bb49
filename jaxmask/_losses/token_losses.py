"""Each token's cross-entropy. The backward pass keeps the logits, and not the probabilities."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmask._core.checks import as_float
from jaxmask._core.derivatives import custom_vjp
from jaxmask._ops.softmax import exp_of_nonpositive, log_weights, softmax
from jaxmask._ops.tuning import CPU


def _forward(
    logits: Array, smoothing: Array, targets: Array, kept: Array, for_backward: bool = True
) -> tuple[Array, Any]:
    scores, classes = _scores(logits, kept), logits.shape[-1]
    # Spelt as in the backward pass, the exponentials are computed once when the two passes are
    # compiled together, in the buffer that becomes the gradient.
    exp = exp_of_nonpositive if for_backward and classes >= CPU.WIDE_SOFTMAX else jnp.exp
    peak, total, *_ = softmax(scores, (scores.ndim - 1,), exp=exp)
    # Each gap is divided first, since a logit that is masked with the lowest float is common.
    mean_gap = jnp.where(kept, ((peak - scores) * (1 / classes)).sum(-1), 0)
    at_target = jnp.take_along_axis(scores, targets[..., None], -1, mode="clip")
    target_gap = jnp.where(kept, (peak - at_target)[..., 0], 0)
    total = jnp.where(kept, total[..., 0], 1)
    losses = jnp.log(total) + _share(1 - smoothing, target_gap) + _share(smoothing, mean_gap)
    per_smoothing = _finite(mean_gap) - _finite(target_gap)
    return losses, (logits, smoothing, targets, kept, peak, total, per_smoothing)


def _backward(saved: Any, cotangent: Array) -> tuple[Array, Array, None, None]:
    logits, smoothing, targets, kept, peak, total, per_smoothing = saved
    weights = exp_of_nonpositive(log_weights(_scores(logits, kept), peak))
    probabilities = weights * (1 / total)[..., None]
    is_target = lax.broadcasted_iota(jnp.int32, logits.shape, targets.ndim) == targets[..., None]
    wanted = jnp.where(is_target, 1 - smoothing, 0) + smoothing / logits.shape[-1]
    grad_logits = jnp.where(kept[..., None], cotangent[..., None] * (probabilities - wanted), 0)
    return grad_logits.astype(logits.dtype), jnp.sum(cotangent * per_smoothing), None, None


token_losses = custom_vjp(
    _forward, _backward, primal=lambda *operands: _forward(*operands, for_backward=False)[0]
)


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
