"""One batched matmul and a tree of sums. A single matmul's running sums may drift with length."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from jaxmask._core.dispatch import is_symbolic
from jaxmask._ops.gram import reference
from jaxmask._ops.gram.reference import Normalisers

# Longer running sums lose more than 1e-5.
LONGEST_SUM = 2048


def gram(x: Array, scales: Array, *, normalise: bool) -> tuple[Array, Normalisers]:
    count, features = x.shape
    at_once = functools.partial(reference.gram, normalise=normalise)
    if is_symbolic(count, features):
        return at_once(x, scales)
    # With at least four rows per feature, the partial sums are small beside the rows.
    height = max(LONGEST_SUM, 4 * features)
    if count <= 2 * height:
        return at_once(x, scales)

    def in_batches(rows: Array) -> Array:
        return jnp.pad(rows, ((0, -count % height), (0, 0))).reshape(-1, height, rows.shape[1])

    sums, normalisers = jax.vmap(at_once)(in_batches(x), in_batches(scales))
    return sums.sum(0), tuple(each.reshape(-1, 1)[:count] for each in normalisers)
