"""Sums that neither write their terms to memory nor drift with length."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmask._core.sharding import by_platform, vary_alike

Axes = tuple[int, ...]

# A running sum drifts with its length, so long axes are summed in runs of this many entries.
_CONTIGUOUS_RUN = 1024
# Across rows, each entry of a run lies on its own cache line, and only a few stay cached.
_STRIDED_RUN = 16
# Terms added per pass over a running total.
_UNROLL = 8
# So few terms stay in cache, and are summed sooner than a loop starts.
_FEW_TERMS = 2**15


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def sums(terms: tuple[Array, ...], axes: Axes) -> tuple[Array, ...]:
    """Sum arrays of one shape over `axes`.

    The first term is a float, and every sum has its dtype. A boolean term is counted.
    """
    return by_platform(
        terms,
        cpu=functools.partial(_fused_sums, axes=axes),
        default=functools.partial(_separate_sums, axes=axes),
    )


@sums.defjvp
def _sums_jvp(axes: Axes, primals: Any, tangents: Any) -> tuple[Any, Any]:
    """A variadic reduction has no cheap derivative of its own, and a sum is its own."""
    totals = sums(*primals, axes)
    return totals, tuple(
        jnp.zeros_like(total) if tangent.dtype == jax.dtypes.float0 else tangent.sum(axes)
        for total, tangent in zip(totals, tangents[0], strict=True)
    )


def any_of(*flags: Array) -> tuple[Array, ...]:
    """`any()` of each of two or more different matrices, which are never written to memory."""
    if flags[0].size > _FEW_TERMS:
        flags = tuple(count > 0 for count in variadic_sum(list(flags), 1))
    return tuple(each.any() for each in flags)


def _separate_sums(terms: tuple[Array, ...], axes: Axes) -> tuple[Array, ...]:
    return tuple(term.astype(terms[0].dtype).sum(axes) for term in terms)


def _fused_sums(terms: tuple[Array, ...], axes: Axes) -> tuple[Array, ...]:
    """On a CPU, XLA writes the operand of a plain sum to memory, but not of a variadic one."""
    shape = terms[0].shape
    if not axes or not terms[0].size:
        return _separate_sums(terms, axes)

    # The last stretch of neighbouring axes is merged and summed in runs; the rest is small.
    stop = max(axes) + 1
    start = next(axis for axis in reversed(range(stop)) if axis - 1 not in axes)
    before, length, after = shape[:start], math.prod(shape[start:stop]), shape[stop:]
    run = min(length, _CONTIGUOUS_RUN if math.prod(after) == 1 else _STRIDED_RUN)
    merged = [term.reshape(*before, length, *after) for term in terms]
    remaining = tuple(axis for axis in axes if axis <= start)

    def sum_runs(first: int, last: int, run: int) -> tuple[Array, ...]:
        runs = [
            lax.slice_in_dim(term, first, last, axis=start).reshape(
                *before, (last - first) // run, run, *after
            )
            for term in merged
        ]
        partial = variadic_sum(runs, start + 1)
        if remaining == (start,) and partial[0].size <= _CONTIGUOUS_RUN:  # they make one more run
            return tuple(each.astype(terms[0].dtype) for each in variadic_sum(list(partial), start))
        return _separate_sums(partial, remaining)

    whole = length - length % run
    totals = sum_runs(0, whole, run)
    if whole < length:
        totals = tuple(map(operator.add, totals, sum_runs(whole, length, length - whole)))
    return totals


def variadic_sum(terms: list[Array], axis: int) -> tuple[Array, ...]:
    """One reduction of two or more terms. Flags are counted in int32, twice as fast as floats."""
    terms = [term.astype(jnp.int32) if term.dtype == bool else term for term in terms]
    zeros = [np.zeros((), term.dtype) for term in terms]
    return tuple(lax.reduce(terms, zeros, lambda a, b: list(map(operator.add, a, b)), (axis,)))


def sum_over(term: Callable[..., Array], *operands: Array) -> Array:
    """The sum over `k` of `term(*(operand[k] for operand in operands))`, never stacked."""

    def at_once(*operands: Array) -> Array:
        return jax.vmap(term)(*operands).sum(0)

    if jax.eval_shape(jax.vmap(term), *operands).size <= _FEW_TERMS:
        return at_once(*operands)
    return lax.platform_dependent(
        *operands, cpu=functools.partial(_running_sum, term), default=at_once
    )


def _running_sum(term: Callable[..., Array], *operands: Array) -> Array:
    """An accelerator fuses the terms into their sum. A CPU does so only in an unrolled loop."""
    length = len(operands[0])
    if length <= _UNROLL:
        terms = (term(*(each[k] for each in operands)) for k in range(length))
        return functools.reduce(operator.add, terms)
    run = _UNROLL if length <= 2 * _CONTIGUOUS_RUN else _CONTIGUOUS_RUN
    whole = length - length % run
    # A second derivative recomputes each run instead of storing all the terms.
    run_sum = jax.checkpoint(functools.partial(_running_sum, term), prevent_cse=False)
    if whole < length:
        first = run_sum(*(each[whole:] for each in operands))
    else:
        like = jax.eval_shape(term, *(each[0] for each in operands))
        first, _ = vary_alike(jnp.zeros(like.shape, like.dtype), operands)
    runs = [each[:whole].reshape(-1, run, *each.shape[1:]) for each in operands]

    # Each run waits a step in the carry. Sliced inside the sum, it would keep XLA from vectorising.
    def step(carry: tuple[Array, list[Array]], following: list[Array]) -> tuple[Any, None]:
        total, current = carry
        return (total + run_sum(*current), following), None

    return lax.scan(step, (first, [each[-1] for each in runs]), runs)[0][0]
