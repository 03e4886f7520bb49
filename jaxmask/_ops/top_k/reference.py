"""By a stable sort, in plain `jax.numpy`. The reduced axes stay, with size 1."""

import jax.numpy as jnp
from jax import Array, lax


def kth_lowest(costs: Array, axes: tuple[int, ...], k: int) -> tuple[Array, ...]:
    rows = as_rows(costs, axes)
    results = jnp.sort(rows)[..., k - 1], jnp.argsort(rows)[..., k - 1].astype(jnp.int32)
    return tuple(jnp.expand_dims(each, axes) for each in results)


def as_rows(costs: Array, axes: tuple[int, ...]) -> Array:
    """`axes` flattened into the last one, in the array's own order."""
    rows = jnp.moveaxis(costs, sorted(axes), range(-len(axes), 0))
    return lax.collapse(rows, costs.ndim - len(axes))
