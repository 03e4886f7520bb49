"""On a CPU, XLA writes the operand of a plain sum to memory, but not that of a variadic one."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmask._core.branching import only_if
from jaxmask._core.dispatch import at_most, is_symbolic
from jaxmask._core.precision import all_finite
from jaxmask._core.sharding import vary_alike
from jaxmask._core.trees import is_float
from jaxmask._ops.reduce import reference
from jaxmask._ops.reduce.reference import Arrays, Axes, lower, nothing_lower
from jaxmask._ops.tuning import CPU

Combine = Callable[[Arrays, Arrays], Arrays]


def suits_sums(terms: Arrays, axes: Axes, *, costly: bool = False) -> bool:
    return (costly or len(terms) > 1) and 0 < terms[0].size < 2**31


def sums(terms: Arrays, axes: Axes, *, costly: bool = False) -> Arrays:
    dtype, shape = terms[0].dtype, terms[0].shape
    kept_shape = [1 if axis in axes else size for axis, size in enumerate(shape)]
    # Flags are counted in int32, twice as fast as in floats.
    terms = tuple(term.astype(jnp.int32 if term.dtype == bool else dtype) for term in terms)
    if axes and not costly:  # the last stretch of neighbouring axes makes one long run
        stop = max(axes) + 1
        start = next(axis for axis in reversed(range(stop)) if axis - 1 not in axes)
        terms = tuple(lax.collapse(term, start, stop) for term in terms)
        axes = tuple(axis for axis in axes if axis <= start)
    zeros = [np.zeros((), term.dtype) for term in terms]
    long_runs = not costly and sum(map(is_float, terms)) <= 1
    for axis in sorted(axes, reverse=not costly):
        terms = _in_stages(_add, zeros, terms, axis, long_runs)
    return tuple(term.astype(dtype).reshape(kept_shape) for term in terms)


def suits_shrunk_sum(total: Array, terms: Callable[[], Array], axes: Axes) -> bool:
    return not at_most(jax.eval_shape(terms).size, CPU.TINY_REDUCTION)


def shrunk_sum(total: Array, terms: Callable[[], Array], axes: Axes) -> Array:
    """An accelerator adds this to the first pass for nothing. Here it would be a second one."""
    again = functools.partial(reference.shrunk_sum, total, terms, axes)
    return only_if(~all_finite(total), again, lambda: total * reference.SHRINK)


def lowest(arrays: Arrays, axes: Axes, *, break_ties: bool) -> Arrays:
    combine = functools.partial(lower, break_ties=break_ties)
    for axis in sorted(axes):
        arrays = _in_stages(combine, nothing_lower(arrays), arrays, axis, long_runs=False)
    return arrays


def _add(a: Arrays, b: Arrays) -> Arrays:
    return tuple(map(operator.add, a, b))


def _in_stages(
    combine: Combine, identity: Sequence[Any], arrays: Arrays, axis: int, long_runs: bool
) -> Arrays:
    """Reduce an axis to a fraction of itself, again and again, so that sums do not drift either.

    LLVM vectorises a cheap sum of one float along a contiguous run, and any other reduction only if
    it is short enough to unroll. That kind is folded onto lanes that lie side by side.
    """
    shape = arrays[0].shape
    before, size, after = shape[:axis], shape[axis], shape[axis + 1 :]
    contiguous = math.prod(after) == 1

    def reduce(arrays: Sequence[Array], axis: int) -> Arrays:
        return lax.reduce(tuple(arrays), tuple(identity), combine, (axis,))

    def part(start: int, stop: int) -> Arrays:
        return tuple(lax.slice_in_dim(x, start, stop, axis=axis) for x in arrays)

    if long_runs and contiguous:
        width, reduced, at_once = CPU.RUN, axis + 1, size <= CPU.RUN
    else:
        lanes = CPU.LANES if contiguous else 1
        width, reduced = lanes * math.ceil(size / (CPU.UNROLL * lanes)), axis
        is_tiny = size <= CPU.UNROLL**2 and arrays[0].size <= CPU.TINY_REDUCTION
        at_once = size <= CPU.UNROLL or size < 2 * width or is_tiny
    if at_once:
        return tuple(jnp.expand_dims(x, axis) for x in reduce(arrays, axis))
    again = functools.partial(_in_stages, combine, identity, axis=axis, long_runs=long_runs)
    whole = size - size % width
    stacked = [x.reshape(*before, whole // width, width, *after) for x in part(0, whole)]
    result = again(reduce(stacked, reduced))
    return result if whole == size else combine(result, again(part(whole, size)))


def suits_sum_over(term: Callable[..., Array], *operands: Array) -> bool:
    return not at_most(jax.eval_shape(jax.vmap(term), *operands).size, CPU.FEW_TERMS)


def sum_over(term: Callable[..., Array], *operands: Array) -> Array:
    """An accelerator fuses the terms into their sum. A CPU does so only in an unrolled loop."""
    length = operands[0].shape[0]
    like = jax.eval_shape(jax.vmap(term), *operands)
    zero, _ = vary_alike(jnp.zeros(like.shape[1:], like.dtype), operands)
    if is_symbolic(length):
        return lax.scan(lambda total, row: (total + term(*row), None), zero, operands)[0]
    if length <= CPU.UNROLL:
        terms = (term(*(each[k] for each in operands)) for k in range(length))
        return functools.reduce(operator.add, terms, zero)
    run = CPU.UNROLL if length <= 2 * CPU.RUN else CPU.RUN
    whole = length - length % run
    # A second derivative recomputes each run instead of storing all the terms.
    run_sum = jax.checkpoint(functools.partial(sum_over, term), prevent_cse=False)
    first = run_sum(*(each[whole:] for each in operands)) if whole < length else zero
    runs = [each[:whole].reshape(whole // run, run, *each.shape[1:]) for each in operands]

    # Each run waits a step in the carry. Sliced inside the sum, it would keep XLA from vectorising.
    def step(carry: tuple[Array, list[Array]], following: list[Array]) -> tuple[Any, None]:
        total, current = carry
        return (total + run_sum(*current), following), None

    return lax.scan(step, (first, [each[-1] for each in runs]), runs)[0][0]
