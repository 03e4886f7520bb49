"""From terms to their mean: the sums over axes and devices, and a division that cannot overflow."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypedDict

import jax
import jax.numpy as jnp
from jax import Array

from jaxmask._core.checks import ArrayLike, as_scalar
from jaxmask._core.sharding import AxisName, psum
from jaxmask._ops.reduce import SHRINK


class AveragingOptions(TypedDict, total=False):
    """The options that every mean and loss takes. The signatures' overloads build on these."""

    axis_name: AxisName
    empty: ArrayLike


class Reduction(NamedTuple):
    axes: tuple[int, ...]
    keepdims: bool
    axis_name: AxisName

    def finish(self, totals: Sequence[Array]) -> Sequence[Array]:
        """Add up the devices' totals, which still have the reduced axes."""
        return [self.shaped(each) for each in psum(totals, self.axis_name)]

    def shaped(self, result: Array) -> Array:
        return result if self.keepdims else result.squeeze(self.axes)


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
