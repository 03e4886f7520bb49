"""What the token losses need of a softmax. The backward pass keeps logits, not probabilities."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxmask._core.checks import as_float
from jaxmask._core.derivatives import custom_vjp
from jaxmask._core.dispatch import by_platform
from jaxmask._ops.reduce import sums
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

    `q` has the logits' rank, and its axes of size 1 broadcast.
    """
    return _surprisals(logits, kept, labels, q, cap)


def _forward(
    logits: Array, kept: Array, labels: Any, q: Any, cap: Any, for_backward: bool = True
) -> tuple[Surprisals, Any]:
    scores = _scores(logits, kept, cap)
    # Spelt as in the backward pass, the exponentials are computed once when the two passes are
    # compiled together, in the buffer that becomes the gradient.
    is_shared = for_backward and logits.shape[-1] >= CPU.WIDE_SOFTMAX
    exp, peak = exp_of_nonpositive if is_shared else jnp.exp, None
    if cap is not None:  # so that a CPU writes only the tanh to memory
        peak = lax.stop_gradient(cap * _tanh(logits, kept, cap).max(-1, keepdims=True))
    peak, total = peak_and_total(scores, peak, exp=exp)
    total = jnp.where(kept, total[..., 0], 1)
    log_total, of_label, expected = jnp.log(total), None, None
    if labels is not None:
        at_label = jnp.take_along_axis(logits, labels[..., None], -1, mode="clip")
        at_label = _scores(at_label, kept, cap)
        of_label = log_total + jnp.where(kept, (peak - at_label)[..., 0], 0)
    normalizer = jnp.where(kept, peak[..., 0], 0) + log_total
    if q is not None and cap is None:
        expected = _mass(q, logits) * log_total + _weighted_gaps(q, peak - scores, kept)
    elif q is not None:  # capped scores are finite, and have no offset to lose digits to
        weighted = cap * (q * _tanh(logits, kept, cap)).sum(-1)
        expected = _mass(q, logits) * normalizer - weighted
    return Surprisals(of_label, expected, normalizer), (logits, kept, labels, q, cap, peak, total)


def _backward(saved: Any, cotangents: Surprisals) -> tuple[Any, ...]:
    logits, kept, labels, q, cap, peak, total = saved
    scores, keep = _scores(logits, kept, cap), kept[..., None]
    of_label, expected, mass = jax.tree.map(lambda x: jnp.where(kept, x, 0)[..., None], cotangents)
    mass += 0 if labels is None else of_label
    mass += 0 if q is None else expected * _mass(q, logits)[..., None]
    weights = exp_of_nonpositive(log_weights(scores, peak))
    grad_scores = jnp.where(keep, weights * jnp.where(keep, mass / total[..., None], 0), 0)
    grad_q = grad_cap = None
    if q is not None:
        grad_scores -= expected * q
        surprisal = _finite(jnp.where(keep, peak - scores, 0)) + jnp.log(total)[..., None]
        shared = tuple(axis for axis in range(q.ndim) if q.shape[axis] != logits.shape[axis])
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
    return _uncapped(logits, kept, cap) if cap is None else cap * _tanh(logits, kept, cap)


def _tanh(logits: Array, kept: Array, cap: Any) -> Array:
    return jnp.tanh(_uncapped(logits, kept, cap) / cap)


def _mass(q: Array, logits: Array) -> Array:
    return q.sum(-1) * (logits.shape[-1] // q.shape[-1])


def _weighted_gaps(q: Array, gaps: Array, kept: Array) -> Array:
    """Each is weighted before the sum, since a logit masked with the lowest float is common."""
    is_even = q.shape[-1] == 1  # then no class has a weight of 0, and the guards would cost a pass
    terms = q * gaps if is_even else share(q, jnp.where(kept[..., None], gaps, 0))
    return jnp.where(kept, sums([terms], (kept.ndim,), costly=True)[0][..., 0], 0)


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
