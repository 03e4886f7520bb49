"""The cosine distance: half the squared chord between unit rows, which keeps its digits.

Making unit rows rounds them. Where the rows' own products are exact, `1 - cos` serves the pairs
that are far apart, and keeps their ties and zeros.
"""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from jaxmask._core.directions import shrink_rows, weighted
from jaxmask._core.precision import matmul, safe_divide, safe_sqrt

# Below this, `1 - cos` has lost five bits to cancellation.
CLOSE = 2.0**-5
# Unit rows are off by up to this many roundings.
_NOISE = 4


def may_tie(x: Array, weights: Array | None) -> Bool[Array, " n"]:
    """The rows whose products may be exact: small integers in some unit, or at least half zeros.

    Of two rows that share no nonzero feature, one is at least half zeros.
    """
    steps = x * shrink_rows(x) * 2.0 ** (jnp.finfo(x.dtype).nmant // 2)
    is_coarse = jnp.abs(steps - jnp.round(steps)).sum(1) == 0
    nonzero = jnp.abs(jnp.sign(weighted(x, weights))).sum(1)
    return is_coarse | (2 * nonzero <= x.shape[1])


def from_products(x: Array, y: Array, weights: Array | None) -> Float[Array, "n m"]:
    x, y = (points * shrink_rows(points) for points in (x, y))
    x_norms, y_norms = ((weighted(points, weights) * points).sum(1) for points in (x, y))
    lengths = safe_sqrt(x_norms[:, None] * y_norms[None, :])
    return 1 - safe_divide(matmul(weighted(x, weights), y.T), lengths)


def from_chords(squared_chords: Array) -> Array:
    """Parallel rows get exactly 0, since a contrastive loss counts any pair above that."""
    noise = _NOISE * jnp.finfo(squared_chords.dtype).eps
    return jnp.where(squared_chords <= noise**2, 0, squared_chords / 2)
