"""A triplet (a, p, n) is active if `d[a, n]` is below the threshold of `p`."""

import jax.numpy as jnp
import numpy as np
from jax import Array


def threshold(distances: Array, margin: Array) -> Array:
    """`distances + margin`, rounded up, so that a large distance cannot swallow the margin."""
    total = distances + margin
    rounded_down = (total - distances < margin) | (total - margin < distances)
    return jnp.where(rounded_down, jnp.nextafter(total, np.array(np.inf, total.dtype)), total)
