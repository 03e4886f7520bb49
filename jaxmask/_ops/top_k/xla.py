"""By `lax.top_k`, unless a few passes will do."""

import jax.numpy as jnp
from jax import Array, lax

from jaxmask._ops.top_k import one_by_one
from jaxmask._ops.top_k.reference import as_rows
from jaxmask._ops.tuning import Accelerator


def kth_lowest(costs: Array, axes: tuple[int, ...], k: int) -> tuple[Array, ...]:
    if k <= Accelerator.FEW_BEST:
        return one_by_one.kth_lowest(costs, axes, k)
    rows = as_rows(costs, axes)
    # `top_k` tells 0.0 from -0.0, and comparisons do not.
    scores, indices = lax.top_k(jnp.where(rows == 0, 0, -rows), k)
    return jnp.expand_dims(-scores[..., -1], axes), jnp.expand_dims(indices[..., -1], axes)
