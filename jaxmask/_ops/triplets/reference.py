"""The triplets in plain `jax.numpy`, every one of them formed."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxmask._core.pairs import Pairs

Matrix = Float[Array, "anchors samples"]


def total_and_active(distances: Matrix, margin: Array, pairs: Pairs) -> tuple[Array, Array]:
    hinges, active = _hinges(distances, margin, pairs)
    return jnp.where(active, hinges, 0).sum(), active.sum(dtype=distances.dtype)


def counts(distances: Matrix, margin: Array, pairs: Pairs) -> Matrix:
    """In how many active triplets each pair is (a, p), or minus in how many it is (a, n)."""
    active = _hinges(distances, margin, pairs)[1].astype(distances.dtype)
    return active.sum(2) - active.sum(1)


def _hinges(distances: Matrix, margin: Array, pairs: Pairs) -> tuple[Array, Array]:
    hinges = distances[:, :, None] - distances[:, None, :] + margin
    return hinges, pairs.positive()[:, :, None] & pairs.negative()[:, None, :] & (hinges > 0)
