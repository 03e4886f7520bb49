"""Each token's cross-entropy, with its options."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmask._losses.surprisals import share, surprisals


class Formula(NamedTuple):
    """The options of a token's loss. One that is `None` is off, and is not computed."""

    smoothing: Array | None = None
    class_weights: Array | None = None
    z_loss: Array | None = None
    soft_cap: Array | None = None

    def weight_of(self, labels: Array) -> Array | None:
        """What a token with each of these integer labels counts for, if not 1."""
        return None if self.class_weights is None else self.class_weights[labels]


def token_losses(logits: Array, labels: Array, kept: Array, formula: Formula) -> Array:
    """0 for a token that is not kept. `labels` are probabilities, or indices that are in range."""
    if labels.ndim == logits.ndim:
        return _of_probabilities(logits, labels, kept, formula)
    smoothing, class_weights, z_loss, cap = formula
    classes, weight, even = logits.shape[-1], formula.weight_of(labels), None
    if smoothing is not None:
        even = jnp.ones(1, smoothing.dtype) if class_weights is None else class_weights
        even = jnp.expand_dims(even / classes, range(labels.ndim))
    losses, spread, normalizer = surprisals(logits, kept, labels=labels, q=even, cap=cap)
    if smoothing is not None:
        losses = share(1 - smoothing, losses)
    if z_loss is not None:
        losses += share(z_loss, normalizer**2)
    if weight is not None:
        losses = share(weight, losses)
    return losses if smoothing is None else losses + share(smoothing, spread)


def _of_probabilities(logits: Array, q: Array, kept: Array, formula: Formula) -> Array:
    smoothing, class_weights, z_loss, cap = formula
    if smoothing is not None:
        q = (1 - smoothing) * q + smoothing / logits.shape[-1]
    if class_weights is not None:
        q *= jnp.expand_dims(class_weights, range(kept.ndim))
    _, losses, normalizer = surprisals(logits, kept, labels=None, q=q, cap=cap)
    return losses if z_loss is None else losses + share(z_loss, normalizer**2)
