"""The peak and the total in one read of the scores: an online softmax."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Pair = tuple[Array, Array]
# Left to itself, XLA cuts a long row into about 128 pieces, and stores a pair for each.
_PIECES = 32


def peak_and_total(scores: Array) -> Pair:
    """The largest score of the last axis, and the sum of `exp(scores - peak)`."""
    nothing = np.array(-np.inf, scores.dtype), np.zeros((), scores.dtype)
    *tokens, classes = scores.shape
    pieces = scores.reshape(
        *tokens, math.gcd(classes, _PIECES), classes // math.gcd(classes, _PIECES)
    )
    partial = lax.reduce((pieces, jnp.ones_like(pieces)), nothing, _merge, (scores.ndim,))
    peak, total = lax.reduce(partial, nothing, _merge, (scores.ndim - 1,))
    return peak[..., None], total[..., None]


def _merge(a: Pair, b: Pair) -> Pair:
    """The total with the lower peak is rescaled to the higher, by one exponential."""
    # Two peaks of `-inf` are level, though their difference is NaN.
    decay = jnp.where(a[0] == b[0], 1, jnp.exp(-jnp.abs(a[0] - b[0])))
    total = jnp.where(a[0] < b[0], a[1] * decay + b[1], a[1] + b[1] * decay)
    return jnp.maximum(a[0], b[0]), total
