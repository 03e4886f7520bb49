"""The cosine distance: `1 - cos` for rows far apart, and half the squared chord for close ones.

The first keeps the ties and the exact zeros of the rows' products. The second keeps its digits.
"""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxmask._core.directions import shrink_rows, weighted
from jaxmask._core.precision import matmul, safe_divide, safe_sqrt

# Below this, `1 - cos` has lost five bits to cancellation.
CLOSE = 2.0**-5
# Unit rows are off by up to this many roundings.
_NOISE = 4


def from_products(x: Array, y: Array, weights: Array | None) -> Float[Array, "n m"]:
    x, y = (points * shrink_rows(points) for points in (x, y))
    x_norms, y_norms = ((weighted(points, weights) * points).sum(1) for points in (x, y))
    lengths = safe_sqrt(x_norms[:, None] * y_norms[None, :])
    return 1 - safe_divide(matmul(weighted(x, weights), y.T), lengths)


def from_chords(squared_chords: Array) -> Array:
    """Parallel rows get exactly 0, since a contrastive loss counts any pair above that."""
    noise = _NOISE * jnp.finfo(squared_chords.dtype).eps
    return jnp.where(squared_chords <= noise**2, 0, squared_chords / 2)
