"""From terms to their mean: the sums over axes and devices, and a division that cannot overflow."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypedDict

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmask._core.branching import only_if
from jaxmask._core.checks import ArrayLike, as_scalar
from jaxmask._core.precision import all_finite, nan_unless, power_of_two_below
from jaxmask._core.sharding import AxisName, pmax, psum
from jaxmask._losses.segments import Segments
from jaxmask._ops.reduce import SHRINK, shrunk_sum, sums


class AveragingOptions(TypedDict, total=False):
    """The options that every mean and loss takes. The signatures' overloads build on these."""

    axis_name: AxisName
    empty: ArrayLike


class SegmentOptions(TypedDict, total=False):
    segments: ArrayLike | None
    num_segments: int | None


class Reduction(NamedTuple):
    """Which entries share a mean. Its totals keep the reduced axes until `finish`."""

    axes: tuple[int, ...]
    keepdims: bool
    axis_name: AxisName
    segments: Segments | None = None

    def sums(self, terms: Sequence[Array]) -> Sequence[Array]:
        """This device's totals, in the first term's dtype.

        A boolean term is counted. Where it is false, the others must be zero.
        """
        if self.segments is None:
            return sums(terms, self.axes)
        total, *rest = self.segments.sums(terms, self.axes)
        return nan_unless(self.segments.in_range(self.axes), total), *rest

    def shrunk_sum(self, total: Array, terms: Callable[[], Array]) -> Array:
        """The sum of `terms() * SHRINK`, for where their plain sum `total` has overflowed."""
        if self.segments is None:
            return shrunk_sum(total, terms, self.axes)
        overflowed = ~all_finite(total)
        return only_if(overflowed, lambda: self.sums([terms() * SHRINK])[0], lambda: total * SHRINK)

    def in_own_unit(self, weights: Array) -> tuple[Array, Array]:
        """`weights / unit`, and the unit: a power of two near the largest weight of each mean.

        Only the weights' ratios matter, so their size must not over- or underflow the products.
        """
        sizes = jnp.abs(lax.stop_gradient(weights))
        if self.segments is None:
            largest = sizes.max(self.axes, keepdims=True, initial=0)
        else:
            largest = self.segments.max(sizes, self.axes)
        unit = power_of_two_below(pmax(largest, self.axis_name))
        inverse = 1 / unit if self.segments is None else self.segments.per_entry(1 / unit)
        return weights * inverse, self.shaped(unit)

    def finish(self, totals: Sequence[Array]) -> Sequence[Array]:
        """Add up the devices' totals."""
        return [self.shaped(each) for each in psum(totals, self.axis_name)]

    def shaped(self, result: Array) -> Array:
        return result if self.keepdims else result.squeeze(self.axes)


def counted_mean(
    terms: Callable[[], Array], counts: Array, reduction: Reduction, empty: ArrayLike
) -> tuple[Array, Array]:
    """`sum(terms()) / sum(counts)`, and the divisor. A branch makes its own terms, unstored."""
    total, count = reduction.sums([terms(), counts])
    shrunk = reduction.shrunk_sum(lax.stop_gradient(total), lambda: lax.stop_gradient(terms()))
    total, count, shrunk = reduction.finish([total, count, shrunk])
    return mean_of(total, count, empty=empty, shrunk=shrunk), count


def weighted_mean(
    x: Array, weights: Array, reduction: Reduction, empty: ArrayLike, counts: Array | None = None
) -> tuple[Array, Array]:
    """`sum(weights * x) / sum(weights * counts)`, and the divisor. An entry counts 1 by default."""
    weights, unit = reduction.in_own_unit(weights)
    counts = jnp.broadcast_to(weights if counts is None else weights * counts, x.shape)
    terms = weights * x, counts, lax.stop_gradient(weights * (x * SHRINK))
    total, count, shrunk = reduction.finish(reduction.sums(terms))
    return mean_of(total, count, empty=empty, shrunk=shrunk), count * unit


def mean_of(total: Array, count: Array, *, empty: ArrayLike, shrunk: Array | None = None) -> Array:
    """`total / count`, or `empty` with a zero gradient where the count is zero.

    `shrunk` is the sum of the terms times `SHRINK`, and stands in where `total` has overflowed.
    """
    nothing = (count == 0) & ~jnp.isnan(total)
    mean = _ratio(total, jnp.where(count == 0, 1, count), shrunk)
    return jnp.where(nothing, as_scalar("empty", empty, total.dtype), mean)


@jax.custom_jvp
def _ratio(total: Array, count: Array, shrunk: Array | None) -> Array:
    if shrunk is None:
        return total / count
    return jnp.where(jnp.isfinite(total), total / count, shrunk / count * (1 / SHRINK))


@_ratio.defjvp
def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """The quotient rule would square the count, and use the total that has overflowed."""
    mean = _ratio(*primals)
    return mean, (tangents[0] - mean * tangents[1]) / primals[1]
