"""What the token losses need of a softmax. The backward pass keeps logits, not probabilities."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxmask._core.checks import as_float
from jaxmask._core.derivatives import custom_vjp
from jaxmask._core.dispatch import by_platform
from jaxmask._ops.softmax import exp_of_nonpositive, log_weights, peak_and_total
from jaxmask._ops.tuning import CPU


class Surprisals(NamedTuple):
    """Per token, and 0 where it is not kept: `-log p[label]`, `-sum(q * log p)` and `logsumexp`."""

    of_label: Any
    expected: Any
    normalizer: Array


def surprisals(
    logits: Array, kept: Array, *, labels: Array | None, q: Array | None, cap: Array | None
) -> Surprisals:
    """With `p = softmax(cap * tanh(logits / cap))`. Whatever is `None` is left out.

    `q` has the logits' rank and classes, and may broadcast along the tokens.
    """
    return _surprisals(logits, kept, labels, q, cap)


def _forward(
    logits: Array, kept: Array, labels: Any, q: Any, cap: Any, for_backward: bool = True
) -> tuple[Surprisals, Any]:
    scores = _scores(logits, kept, cap)
    # Spelt as in the backward pass, the exponentials are computed once when the two passes are
    # compiled together, in the buffer that becomes the gradient.
    is_shared = for_backward and logits.shape[-1] >= CPU.WIDE_SOFTMAX
    peak, total = peak_and_total(scores, exp=exp_of_nonpositive if is_shared else jnp.exp)
    total = jnp.where(kept, total[..., 0], 1)
    log_total, of_label, expected = jnp.log(total), None, None
    if labels is not None:
        at_label = jnp.take_along_axis(logits, labels[..., None], -1, mode="clip")
        at_label = _scores(at_label, kept, cap)
        of_label = log_total + jnp.where(kept, (peak - at_label)[..., 0], 0)
    if q is not None:
        # Each gap is weighted first, since a logit that is masked with the lowest float is common.
        gaps = jnp.where(kept[..., None], peak - scores, 0)
        expected = q.sum(-1) * log_total + share(q, gaps).sum(-1)
    normalizer = jnp.where(kept, peak[..., 0], 0) + log_total
    return Surprisals(of_label, expected, normalizer), (logits, kept, labels, q, cap, peak, total)


def _backward(saved: Any, cotangents: Surprisals) -> tuple[Any, ...]:
    logits, kept, labels, q, cap, peak, total = saved
    scores, keep = _scores(logits, kept, cap), kept[..., None]
    of_label, expected, mass = jax.tree.map(lambda x: jnp.where(kept, x, 0)[..., None], cotangents)
    mass += 0 if labels is None else of_label
    mass += 0 if q is None else expected * q.sum(-1, keepdims=True)
    weights = exp_of_nonpositive(log_weights(scores, peak))
    grad_scores = jnp.where(keep, weights * jnp.where(keep, mass / total[..., None], 0), 0)
    grad_q = grad_cap = None
    if q is not None:
        grad_scores -= expected * q
        surprisal = _finite(jnp.where(keep, peak - scores, 0)) + jnp.log(total)[..., None]
        shared = tuple(axis for axis in range(kept.ndim) if q.shape[axis] != kept.shape[axis])
        grad_q = (expected * surprisal).sum(shared, keepdims=True)
    if labels is not None:
        grad_scores = _subtract_at(grad_scores, labels, of_label, logits.dtype)
    if cap is not None:
        ratio = _uncapped(logits, kept, cap) / cap
        slope = 1 - jnp.tanh(ratio) ** 2
        grad_cap = jnp.sum(grad_scores * (jnp.tanh(ratio) - _finite(ratio) * slope))
        grad_scores *= slope
    return grad_scores.astype(logits.dtype), None, None, grad_q, grad_cap


_surprisals = custom_vjp(
    _forward, _backward, primal=lambda *operands: _forward(*operands, for_backward=False)[0]
)


def _uncapped(logits: Array, kept: Array, cap: Array | None) -> Array:
    """The logits, with the masked ones kept out of second derivatives.

    A fill would cost a pass. Only a cap needs one, since all tokens share its derivative.
    """
    masked = lax.stop_gradient(logits) if cap is None else 0
    return as_float("logits", jnp.where(kept[..., None], logits, masked))


def _scores(logits: Array, kept: Array, cap: Array | None) -> Array:
    uncapped = _uncapped(logits, kept, cap)
    return uncapped if cap is None else cap * jnp.tanh(uncapped / cap)


def _subtract_at(x: Array, labels: Array, amounts: Array, dtype: DTypeLike) -> Array:
    """`x` less `amounts` at the labels, on its way to a gradient of `dtype`."""

    def select() -> Array:
        is_label = lax.broadcasted_iota(labels.dtype, x.shape, labels.ndim) == labels[..., None]
        return x - jnp.where(is_label, amounts, 0)

    def scatter() -> Array:
        # Mapped, so that the partitioner sees that each row stays where it is.
        subtract = jnp.vectorize(
            lambda row, at, by: row.at[at].add(-by), signature="(c),(),()->(c)"
        )
        return subtract(x, labels, amounts[..., 0])

    # Behind a reshape, a CPU fuses the select into a copy for each matmul of the head, and holds
    # both. A scatter is not fused, and is as fast where it works in place on long rows.
    is_copied = x.ndim > 2 and x.dtype == dtype and x.shape[-1] >= CPU.WIDE_SOFTMAX
    return by_platform({"cpu": scatter} if is_copied else {}, select)


@jax.custom_jvp
def share(weight: Array, surprisal: Array) -> Array:
    """`weight * surprisal`, but 0 for no weight on a class that is ruled out."""
    return jnp.where(weight == 0, 0, weight * surprisal)


# The `where` alone would lose the slope at a weight of 0.
share.defjvps(
    lambda tangent, _, weight, surprisal: tangent * _finite(surprisal),
    lambda tangent, _, weight, surprisal: weight * tangent,
)


def _finite(x: Array) -> Array:
    return jnp.where(jnp.isinf(x), 0, x)
