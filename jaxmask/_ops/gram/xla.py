"""One batched matmul and a tree of sums. A single matmul's running sums may drift with length."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxmask._core.dispatch import is_symbolic
from jaxmask._ops.gram import reference
from jaxmask._ops.gram.reference import Normalisers

# Longer running sums lose more than 1e-5.
LONGEST_SUM = 2048


def gram(x: Array, scales: Array, normalisers: Normalisers) -> Array:
    count, features = x.shape
    if is_symbolic(count, features):
        return reference.gram(x, scales, normalisers)
    # With at least four rows per feature, the partial sums are small beside the rows.
    height = max(LONGEST_SUM, 4 * features)
    if count <= 2 * height:
        return reference.gram(x, scales, normalisers)

    def in_batches(rows: Array) -> Array:
        return jnp.pad(rows, ((0, -count % height), (0, 0))).reshape(-1, height, rows.shape[1])

    return jax.vmap(reference.gram)(*jax.tree.map(in_batches, (x, scales, normalisers))).sum(0)
