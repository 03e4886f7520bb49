"""Which bins take part: the caller's mask, then a window around the best bin or the best k."""

import math
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from jaxmask._core.checks import as_float
from jaxmask._core.sharding import by_platform
from jaxmask._softarg.reductions import Arrays, lowest

# Up to this k, the best bins are found one by one. `lax.top_k` needs the bins transposed to the
# last axis, is slow on a CPU, and gathers a sharded batch.
_FEW, _FEW_ON_CPU = 8, 32

# The flat index of the window's centre, and the cost and flat index of the last of the best k.
Cut = tuple[Array | None, Arrays | None]


@dataclass(frozen=True)
class Bins:
    """The static options of a soft argmin. `maximise` says that the values are scores."""

    axes: tuple[int, ...]
    maximise: bool
    window: int | None
    top_k: int | None

    def cut(self, values: Array, where: Array | None) -> Cut:
        """Find what `costs` needs to apply `window` and `top_k`. It is as small as the result."""
        centre = last = None
        if self.window is not None:
            _, centre = self._first_best(self.costs(values, where, (None, None)))
        if self.top_k is not None and self.top_k < self._flat_index(values).size:
            last = self._kth_best(self.costs(values, where, (centre, None)), self.top_k)
        return centre, last

    def costs(self, values: Array, where: Array | None, cut: Cut) -> Array:
        """The values as costs in the working dtype, `+inf` in each bin that takes no part."""
        costs = as_float("costs", values)
        costs = -costs if self.maximise else costs
        if where is not None:
            costs = jnp.where(where, costs, jnp.inf)
        centre, last = cut
        if centre is not None and self.window is not None:
            # A NaN might have been the best bin, so it shows wherever it lies.
            kept = self._within(self.window, centre, costs) | jnp.isnan(costs)
            costs = jnp.where(kept, costs, jnp.inf)
        if last is not None:
            costs = jnp.where(self._ranks_after(costs, last), jnp.inf, costs)
        return costs

    def _within(self, radius: int, centre: Array, costs: Array) -> Array:
        inside = jnp.array(True)
        for axis in sorted(self.axes, reverse=True):
            centre, coordinate = jnp.divmod(centre, max(costs.shape[axis], 1))
            inside &= jnp.abs(index_along(costs, axis) - coordinate) <= radius
        return inside

    def _ranks_after(self, costs: Array, bin: Arrays) -> Array:
        cost, index = bin
        return (costs > cost) | ((costs == cost) & (self._flat_index(costs) > index))

    def _first_best(self, costs: Array) -> Arrays:
        """The cost and flat index of the best bin. Ties go to the first."""
        return lowest(costs, [self._flat_index(costs)], self.axes, break_ties=True)

    def _kth_best(self, costs: Array, k: int) -> Arrays:
        """The same for the k-th best bin."""

        def one_by_one(costs: Array) -> Arrays:
            def next_best(_: int, bin: Arrays) -> Arrays:
                return self._first_best(jnp.where(self._ranks_after(costs, bin), costs, jnp.inf))

            return lax.fori_loop(1, k, next_best, self._first_best(costs))

        def by_top_k(costs: Array) -> Arrays:
            axes = sorted(self.axes)
            rows = jnp.moveaxis(costs, axes, range(-len(axes), 0))
            rows = lax.collapse(rows, costs.ndim - len(axes))
            # `top_k` tells 0.0 from -0.0, and the comparisons above do not.
            scores, indices = lax.top_k(jnp.where(rows == 0, 0, -rows), k)
            return jnp.expand_dims(-scores[..., -1], axes), jnp.expand_dims(indices[..., -1], axes)

        return by_platform(
            lax.stop_gradient(costs),
            cpu=one_by_one if k <= _FEW_ON_CPU else by_top_k,
            default=one_by_one if k <= _FEW else by_top_k,
        )

    def _flat_index(self, values: Array) -> Array:
        """The bins numbered in the array's own order."""
        shape = [size if axis in self.axes else 1 for axis, size in enumerate(values.shape)]
        return jnp.arange(math.prod(shape), dtype=jnp.int32).reshape(shape)


def index_along(values: Array, axis: int) -> Array:
    """0, 1, ... along `axis`, ready to broadcast against `values`."""
    shape = [size if each == axis else 1 for each, size in enumerate(values.shape)]
    return lax.broadcasted_iota(jnp.int32, shape, axis)
