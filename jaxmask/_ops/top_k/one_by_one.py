"""One pass for each of the k, with no transpose."""

import math

import jax.numpy as jnp
from jax import Array, lax

from jaxmask._ops.reduce import lowest

# A cost and its flat index.
Entry = tuple[Array, ...]


def kth_lowest(costs: Array, axes: tuple[int, ...], k: int) -> Entry:
    def following(_: int, entry: Entry) -> Entry:
        return first_lowest(jnp.where(ranks_after(costs, axes, entry), costs, jnp.inf), axes)

    return lax.fori_loop(1, k, following, first_lowest(costs, axes))


def first_lowest(costs: Array, axes: tuple[int, ...]) -> Entry:
    return lowest(costs, [flat_index(costs, axes)], axes, break_ties=True)


def ranks_after(costs: Array, axes: tuple[int, ...], entry: Entry) -> Array:
    cost, index = entry
    return (costs > cost) | ((costs == cost) & (flat_index(costs, axes) > index))


def flat_index(costs: Array, axes: tuple[int, ...]) -> Array:
    """The entries along `axes`, numbered in the array's own order."""
    shape = [size if axis in axes else 1 for axis, size in enumerate(costs.shape)]
    return jnp.arange(math.prod(shape), dtype=jnp.int32).reshape(shape)
