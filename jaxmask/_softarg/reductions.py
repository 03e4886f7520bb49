"""Reductions over the bins, several arrays in one pass. The reduced axes stay, with size 1."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmask._core.sharding import by_platform

Arrays = tuple[Array, ...]
Combine = Callable[[Arrays, Arrays], Arrays]

# The longest loop that LLVM still unrolls when it holds a softmax weight.
_GROUP = 8
# The floats in one vector register.
_LANES = 8
# So few entries are reduced sooner than another loop starts.
_TINY = 1024


def lowest(
    costs: Array, labels: Sequence[Array], axes: tuple[int, ...], *, break_ties: bool
) -> Arrays:
    """The lowest cost and that bin's labels. `break_ties` prefers the lowest first label."""

    def lower(a: Arrays, b: Arrays) -> Arrays:
        wins = b[0] < a[0]
        if break_ties:
            wins |= (b[0] == a[0]) & (b[1] < a[1])
        return tuple(jnp.where(wins, new, old) for old, new in zip(a, b, strict=True))

    arrays = (costs, *(jnp.broadcast_to(label, costs.shape) for label in labels))
    return _reduce(lower, (np.inf, *[0] * len(labels)), lax.stop_gradient(arrays), axes)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def totals(arrays: Arrays, axes: tuple[int, ...]) -> Arrays:
    """The sum of each array."""
    return _reduce(lambda a, b: tuple(map(jnp.add, a, b)), (0,) * len(arrays), arrays, axes)


@totals.defjvp
def _totals_jvp(axes: tuple[int, ...], primals: tuple[Arrays], tangents: tuple[Arrays]):
    """JAX would differentiate a joint reduction as a tree of slices, which is slow to compile."""
    return totals(*primals, axes), tuple(each.sum(axes, keepdims=True) for each in tangents[0])


def _reduce(
    combine: Combine, identity: tuple[float, ...], arrays: Arrays, axes: tuple[int, ...]
) -> Arrays:
    start = tuple(np.array(value, each.dtype) for value, each in zip(identity, arrays, strict=True))

    def at_once(arrays: Arrays, axes: tuple[int, ...] = axes) -> Arrays:
        return tuple(jnp.expand_dims(x, axes) for x in lax.reduce(arrays, start, combine, axes))

    def in_groups(arrays: Arrays, axis: int) -> Arrays:
        """XLA on CPU vectorises a reduction only if it is short enough to unroll.

        So fold the axis onto a fraction of itself, again and again. Sums then do not drift either.
        """
        shape = arrays[0].shape
        before, size, after = shape[:axis], shape[axis], shape[axis + 1 :]
        lanes = _LANES if math.prod(after) == 1 else 1
        width = lanes * math.ceil(size / (_GROUP * lanes))
        is_tiny = size <= _GROUP**2 and arrays[0].size <= _TINY
        if size <= _GROUP or size < 2 * width or is_tiny:
            return at_once(arrays, (axis,))
        group, left = divmod(size, width)
        stacked = tuple(
            lax.slice_in_dim(x, 0, size - left, axis=axis).reshape(*before, group, width, *after)
            for x in arrays
        )
        result = in_groups(lax.reduce(stacked, start, combine, (axis,)), axis)
        if not left:
            return result
        rest = tuple(lax.slice_in_dim(x, size - left, size, axis=axis) for x in arrays)
        return combine(result, in_groups(rest, axis))

    return by_platform(
        arrays, cpu=lambda x: functools.reduce(in_groups, sorted(axes), x), default=at_once
    )
