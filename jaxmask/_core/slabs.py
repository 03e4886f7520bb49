"""The loop over slabs of rows, for work that should stay in cache or not be held whole."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmask._core.sharding import vary_alike

Total = TypeVar("Total")
Rows = TypeVar("Rows")


def over_slabs(
    fn: Callable[..., tuple[Total, Rows]],
    height: int,
    *tall: Any,
    order: Array | None = None,
    add: Callable[[Array, Array], Array] = jnp.add,
) -> tuple[Total, Rows]:
    """Call `fn(fresh, *slabs)` on `height` rows at a time. Sum its first results; join its second.

    The last slab overlaps the one before, so nothing is padded. `fresh` marks the rows that no
    earlier slab had, and only those may count in the sum. With `order`, slabs follow that
    permutation of the rows. `add` may be any associative operation that zeros leave alone.
    """
    count = len(jax.tree.leaves(tall)[0])
    if count <= height:
        return fn(jnp.ones(count, bool), *tall)

    def visit(first: Array) -> tuple[Any, Callable[[Array, Array], Array]]:
        top = jnp.minimum(first, count - height)
        fresh = top + lax.iota(top.dtype, height) >= first
        if order is None:
            slabs = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, top, height), tall)
            return fn(fresh, *slabs), lambda x, new: lax.dynamic_update_slice_in_dim(x, new, top, 0)
        rows = lax.dynamic_slice_in_dim(order, top, height)
        slabs = jax.tree.map(lambda x: x[rows], tall)
        return fn(fresh, *slabs), lambda x, new: x.at[rows].set(new, unique_indices=True)

    def step(so_far: tuple[Total, Rows], first: Array) -> tuple[tuple[Total, Rows], None]:
        (total, rows), write = visit(first)
        return (jax.tree.map(add, so_far[0], total), jax.tree.map(write, so_far[1], rows)), None

    firsts = jnp.arange(0, count, height, dtype=jnp.int32)
    total, rows = jax.eval_shape(lambda: visit(firsts[0])[0])
    zeros = (
        jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), total),
        jax.tree.map(lambda x: jnp.zeros((count, *x.shape[1:]), x.dtype), rows),
    )
    return lax.scan(step, vary_alike(zeros, tall)[0], firsts)[0]
