"""The loop over slabs of rows, for work that should stay in cache or not be held whole."""

import functools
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
    read_ahead: bool = False,
) -> tuple[Total, Rows]:
    """Call `fn(fresh, *slabs)` on `height` rows at a time. Sum its first results; join its second.

    The last slab overlaps the one before, so nothing is padded. `fresh` marks the rows that no
    earlier slab has. Only those may count in the sum, and only theirs are joined. With `order`,
    slabs follow that permutation of the rows. `add` may be any associative and commutative
    operation that zeros leave alone.

    With `read_ahead`, each slab waits a step in the carry. A CPU does not vectorise a fusion that
    contains the slice, which matters where `fn` broadcasts a slab's entries over long rows.
    """
    count = len(jax.tree.leaves(tall)[0])
    if count <= height:
        return fn(jnp.ones(count, bool), *tall)

    def top_of(first: Array) -> Array:
        return jnp.clip(first, 0, count - height)

    def read(first: Array) -> tuple[Any, ...]:
        top = top_of(first)
        fresh = top + lax.iota(top.dtype, height) >= first
        if order is None:
            return fresh, *jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, top, height), tall)
        rows = lax.dynamic_slice_in_dim(order, top, height)
        return fresh, *jax.tree.map(lambda x: x[rows], tall)

    def write(first: Array, joined: Array, new: Array) -> Array:
        if order is None:
            return lax.dynamic_update_slice_in_dim(joined, new, top_of(first), 0)
        rows = lax.dynamic_slice_in_dim(order, top_of(first), height)
        return joined.at[rows].set(new, unique_indices=True)

    def step(carry: Any, first: Array) -> tuple[Any, None]:
        so_far, joined, waiting = carry
        total, rows = fn(*(waiting if read_ahead else read(first)))
        joined = jax.tree.map(functools.partial(write, first), joined, rows)
        following = vary_alike(read(first - height), tall)[0] if read_ahead else ()
        return (jax.tree.map(add, so_far, total), joined, following), None

    firsts = jnp.arange(0, count, height, dtype=jnp.int32)
    total, rows = jax.eval_shape(lambda: fn(*read(firsts[0])))
    start = (
        jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), total),
        jax.tree.map(lambda x: jnp.zeros((count, *x.shape[1:]), x.dtype), rows),
        read(firsts[-1]) if read_ahead else (),
    )
    # The last slab goes first, so that the one before overwrites its rows that are not fresh.
    return lax.scan(step, vary_alike(start, tall)[0], firsts, reverse=True)[0][:2]


def in_one_piece(loop: Callable[..., Rows]) -> Callable[..., Rows]:
    """`loop`, which must close over no array, hidden from `grad` while it splits the program.

    There, `scan` moves whatever does not change out of its body, even a scalar that is broadcast to
    a slab's size, which is then written to memory and read at every step.
    """
    hidden = jax.custom_jvp(loop)
    hidden.defjvp(functools.partial(jax.jvp, loop))
    return hidden
