"""A triplet (a, p, n) is active if `d[a, n]` is below the threshold of `p`."""

import jax.numpy as jnp
import numpy as np
from jax import Array


def threshold(distances: Array, margin: Array) -> Array:
    """`distances + margin`, rounded up, so that a large distance cannot swallow the margin."""
    total = distances + margin
    rounded_down = (total - distances < margin) | (total - margin < distances)
    return jnp.where(rounded_down, jnp.nextafter(total, np.array(np.inf, total.dtype)), total)


def reaches(distances: Array, margin: Array, is_positive: Array) -> Array:
    """The positives' thresholds, and `-inf` for the others.

    After any cheaper last step than a division, XLA would compute them again for every negative.
    """
    return jnp.where(is_positive, threshold(distances, margin), -1) / is_positive.astype(
        margin.dtype
    )
