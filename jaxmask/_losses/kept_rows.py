"""A loop over the rows that a traced mask keeps, whose length follows their number."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmask._core.branching import any_in_batch
from jaxmask._core.dispatch import at_most, is_symbolic
from jaxmask._core.sharding import vary_alike

Slab = Callable[[Any, Array, Any], tuple[Any, Any]]
# If few rows are left, the last step takes only this share of the others' height.
_TAIL = 3 / 8


def over_kept(fn: Slab, height: int, shared: Any, kept: Array, tall: Any) -> tuple[Any, Any]:
    """Call `fn(shared, live, slab)` on up to `height` kept rows of `tall` at a time, per device.

    Its first results are summed, and its second go back to their rows, with zeros in the others.
    A slab is filled up with zeros, which `live` marks as false, and which must add nothing.
    """
    if at_most(kept.shape[0], int(height * _TAIL)):
        return fn(shared, kept, _zeroed(tall, kept))
    # Rows move only within a group, and each group lies on one device however they are sharded.
    groups = _groups(kept.shape[0], (shared, kept, tall))
    grouped = jax.tree.map(lambda x: _split(x, groups), (kept, tall))
    total, rows = _loop(fn, height, *vary_alike(shared, *grouped))
    return total, jax.tree.map(_merged, rows)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _loop(fn: Slab, height: int, shared: Any, kept: Array, tall: Any) -> tuple[Any, Any]:
    tail, length = int(height * _TAIL), kept.shape[1]
    height = length if at_most(length, height) else height
    step, count, zeros = _prepare(fn, height, shared, kept, tall)

    def run(height: int, leave: int, state: Any) -> Any:
        # Under `vmap` the batch goes on together. A step past one's last row adds nothing to it.
        return lax.while_loop(
            lambda state: any_in_batch(count - state[0] > leave),
            lambda state: (state[0] + height, step(height, *state)),
            state,
        )

    state = vary_alike((jnp.int32(0), zeros), count)[0]
    if height > tail:
        state = run(height, tail, state)
    return run(min(tail, height), 0, state)[1]


@_loop.defjvp
def _(fn: Slab, height: int, primals: Any, tangents: Any) -> Any:
    """A loop whose length is traced has no reverse mode. This one is fixed, and skips steps."""

    def fixed_loop(shared: Any, tall: Any) -> tuple[Any, Any]:
        step, count, zeros = _prepare(fn, height, shared, kept, tall)

        @jax.checkpoint
        def maybe(so_far: Any, first: Array) -> tuple[Any, None]:
            visit = functools.partial(step, height, first)
            return lax.cond(any_in_batch(first < count), visit, lambda x: x, so_far), None

        steps = (kept.shape[1] + height - 1) // height
        return lax.scan(maybe, zeros, lax.iota(jnp.int32, steps) * height)[0]

    shared, kept, tall = primals
    height = kept.shape[1] if at_most(kept.shape[1], height) else height
    return jax.jvp(fixed_loop, (shared, tall), tangents[::2])


def _prepare(fn: Slab, height: int, shared: Any, kept: Array, tall: Any) -> tuple[Any, Array, Any]:
    """`step(height, first, so_far)`, the most rows that any group keeps, and the zeros to add to."""
    groups, length = kept.shape
    places = jnp.cumsum(kept, 1, jnp.int32)

    @jax.vmap
    def kept_first(kept: Array, places: Array) -> Array:
        order = jnp.full(length + height, length, jnp.int32)
        places = jnp.where(kept, places - 1, length + height)
        return order.at[places].set(lax.iota(jnp.int32, length), mode="drop")

    order = kept_first(kept, places)
    read = jax.vmap(lambda x, rows: x.at[rows].get(mode="fill", fill_value=0))
    # Added and not set, since the derivative of a scatter that overwrites is costly.
    write = jax.vmap(lambda x, rows, new: x.at[rows].add(new, mode="drop"))

    def visit(rows: Array) -> tuple[Any, Any]:
        slab = jax.tree.map(lambda x: _merged(read(x, rows)), tall)
        total, new = fn(shared, _merged(rows < length), slab)
        return total, jax.tree.map(lambda x: _split(x, groups), new)

    def step(height: int, first: Array, so_far: Any) -> Any:
        rows = lax.dynamic_slice_in_dim(order, first, height, 1)
        total, new = visit(rows)
        written = jax.tree.map(lambda x, new: write(x, rows, new), so_far[1], new)
        return jax.tree.map(jnp.add, so_far[0], total), written

    total, new = jax.eval_shape(visit, order[:, :height])
    zeros = (
        jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), total),
        jax.tree.map(lambda x: jnp.zeros((groups, length, *x.shape[2:]), x.dtype), new),
    )
    return step, places[:, -1].max(), vary_alike(zeros, kept)[0]


def _groups(rows: int, arrays: Any) -> int:
    """One for each device that the compiler may spread the rows over."""
    meshes = [jax.typeof(each).sharding.mesh for each in jax.tree.leaves(arrays)]
    devices = max(math.prod(mesh.shape[axis] for axis in mesh.auto_axes) for mesh in meshes)
    return 1 if is_symbolic(rows) else math.gcd(rows, devices)


def _zeroed(tall: Any, kept: Array) -> Any:
    return jax.tree.map(lambda x: jnp.where(jnp.expand_dims(kept, range(1, x.ndim)), x, 0), tall)


def _split(x: Array, groups: int) -> Array:
    return x.reshape(groups, x.shape[0] // groups, *x.shape[1:])


def _merged(x: Array) -> Array:
    return lax.collapse(x, 0, 2)
