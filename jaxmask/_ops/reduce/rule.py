"""JAX would differentiate a variadic reduction as a tree of slices, which is slow to compile."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmask._core.derivatives import custom_vjp
from jaxmask._core.dispatch import Implementation, Operation, at_most
from jaxmask._ops.reduce import cpu, reference
from jaxmask._ops.reduce.reference import Arrays, Axes
from jaxmask._ops.tuning import CPU

SUMS = Operation("sums", reference.sums, cpu=Implementation(cpu.sums, "cpu", cpu.suits_sums))
LOWEST = Operation("lowest", reference.lowest, cpu=Implementation(cpu.lowest, "cpu"))
shrunk_sum = Operation(
    "shrunk_sum",
    reference.shrunk_sum,
    cpu=Implementation(cpu.shrunk_sum, "cpu", cpu.suits_shrunk_sum),
)
sum_over = Operation(
    "sum_over",
    reference.sum_over,
    cpu=Implementation(cpu.sum_over, "cpu", cpu.suits_sum_over, any_layout=True),
)


def sums(terms: Sequence[Array], axes: Axes, *, costly: bool = False) -> Arrays:
    """`reference.sums`, in one pass."""
    return _sums(axes, costly, tuple(map(jax.typeof, terms)), tuple(terms))


def _forward(axes: Axes, costly: bool, types: Any, terms: Arrays) -> tuple[Arrays, None]:
    return _sums(axes, costly, types, terms), None


def _backward(axes: Axes, costly: bool, types: Any, _: None, cotangents: Arrays) -> tuple[Any]:
    pairs = zip(cotangents, types, strict=True)
    return (tuple(None if to.dtype == bool else jnp.broadcast_to(g, to.shape) for g, to in pairs),)


_sums = custom_vjp(
    _forward,
    _backward,
    primal=lambda axes, costly, types, terms: SUMS(terms, axes, costly=costly),
    static=3,
)


def lowest(costs: Array, labels: Sequence[Array], axes: Axes, *, break_ties: bool) -> Arrays:
    """The lowest cost and that entry's labels, as constants to the gradient."""
    arrays = (costs, *(jnp.broadcast_to(label, costs.shape) for label in labels))
    return LOWEST(lax.stop_gradient(arrays), axes, break_ties=break_ties)


def any_of(*flags: Array) -> tuple[Array, ...]:
    """`any()` of each of two or more different matrices, which are never written to memory."""
    if at_most(flags[0].size, CPU.FEW_TERMS):
        # One reduction in all. A CPU charges for each one in a program, even in a branch not taken.
        return lax.reduce(
            flags, (np.False_,) * len(flags), lambda a, b: tuple(map(jnp.logical_or, a, b)), (0, 1)
        )
    return tuple(count.any() for count in count_by_row(*flags))


def count_by_row(*flags: Array) -> Arrays:
    """How many flags each row has, in int32, for each of two or more different matrices."""
    return tuple(each[:, 0] for each in SUMS(tuple(x.astype(jnp.int32) for x in flags), (1,)))
