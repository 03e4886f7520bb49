"""The token losses and their gradients in closed form, in NumPy's float64."""

import numpy as np
from scipy.special import logsumexp


def token_mean(
    logits,
    labels,
    *,
    where=True,
    weights=1.0,
    class_weights=1.0,
    label_smoothing=0.0,
    z_loss=0.0,
    soft_cap=None,
):
    """The mean, and its gradient in the logits."""
    scores, slope = np.asarray(logits, np.float64), 1.0
    if soft_cap:
        scores, slope = soft_cap * np.tanh(scores / soft_cap), np.cosh(scores / soft_cap) ** -2.0
    classes, target, counts = scores.shape[-1], labels, np.ones(1)
    if labels.ndim < scores.ndim:
        where, target = where & (labels != -100), labels[..., None] == np.arange(classes)
        counts = (target * class_weights).sum(-1, keepdims=True)
    target = ((1 - label_smoothing) * target + label_smoothing / classes) * class_weights
    share = (where * weights * np.ones(scores.shape[:-1]))[..., None]
    share /= (share * counts).sum() or np.inf
    normalizer = logsumexp(scores, -1, keepdims=True)
    losses = (target * (normalizer - scores)).sum(-1, keepdims=True)
    losses += counts * z_loss * normalizer**2
    mass = target.sum(-1, keepdims=True) + 2 * counts * z_loss * normalizer
    return (share * losses).sum(), share * slope * (mass * np.exp(scores - normalizer) - target)


def head_mean(hidden, table, bias, labels, **options):
    """The mean, and its gradients in the three arrays of the head."""
    hidden, table, bias = (np.asarray(each, np.float64) for each in (hidden, table, bias))
    mean, gradient = token_mean(hidden @ table.T + bias, labels, **options)
    rows = gradient.reshape(-1, len(table))
    return mean, (gradient @ table, rows.T @ hidden.reshape(len(rows), -1), rows.sum(0))


def head(dtype=np.float32, kept=330, seed=0):
    """A head large enough that a CPU takes it in steps of 256 tokens, and a short one of 96."""
    rng = np.random.default_rng(seed)
    floats = (rng.normal(size=shape).astype(dtype) for shape in ((600, 6), (2100, 6), 2100))
    return *floats, np.where(rng.permutation(600) < kept, rng.integers(2100, size=600), -100)
