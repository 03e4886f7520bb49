"""Several sums in one pass over the data."""

import functools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmask._core.sharding import by_platform

Axes = tuple[int, ...]

# A running sum drifts with its length, so long axes are summed in runs of this many entries.
_CONTIGUOUS_RUN = 1024
# Across rows, each entry of a run lies on its own cache line, and only a few stay cached.
_STRIDED_RUN = 16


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
        return _separate_sums(_variadic_sum(runs, start + 1), remaining)

    whole = length - length % run
    totals = sum_runs(0, whole, run)
    if whole < length:
        totals = tuple(map(operator.add, totals, sum_runs(whole, length, length - whole)))
    return totals


def _variadic_sum(terms: list[Array], axis: int) -> tuple[Array, ...]:
    # Counting in integers is twice as fast as in floats.
    terms = [term.astype(jnp.int32) if term.dtype == bool else term for term in terms]
    zeros = [np.zeros((), term.dtype) for term in terms]
    return tuple(lax.reduce(terms, zeros, lambda a, b: list(map(operator.add, a, b)), (axis,)))
