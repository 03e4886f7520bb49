"""Which bins take part: the caller's mask, then a window around the best bin or the best k."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from jaxmask._core.checks import as_float
from jaxmask._ops.top_k import first_lowest, flat_index, kth_lowest, ranks_after

# The flat index of the window's centre, and the cost and flat index of the last of the best k.
Cut = tuple[Array | None, tuple[Array, ...] | None]


@dataclass(frozen=True)
class Bins:
    """The static options of a soft argmin. `maximise` says that the values are scores."""

    axes: tuple[int, ...]
    maximise: bool
    window: int | None
    top_k: int | None

    def cut(self, values: Array, where: Array | None) -> Cut:
        """Find what `costs` needs to apply `window` and `top_k`. It is as small as the result."""
        values, centre, last = lax.stop_gradient(values), None, None
        if self.window is not None:
            _, centre = first_lowest(self.costs(values, where, (None, None)), self.axes)
        if self.top_k is not None and self.top_k < flat_index(values, self.axes).size:
            last = kth_lowest(self.costs(values, where, (centre, None)), self.axes, self.top_k)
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
            costs = jnp.where(ranks_after(costs, self.axes, last), jnp.inf, costs)
        return costs

    def _within(self, radius: int, centre: Array, costs: Array) -> Array:
        inside = jnp.array(True)
        for axis in sorted(self.axes, reverse=True):
            centre, coordinate = jnp.divmod(centre, max(costs.shape[axis], 1))
            inside &= jnp.abs(index_along(costs, axis) - coordinate) <= radius
        return inside


def index_along(values: Array, axis: int) -> Array:
    """0, 1, ... along `axis`, ready to broadcast against `values`."""
    shape = [size if each == axis else 1 for each, size in enumerate(values.shape)]
    return lax.broadcasted_iota(jnp.int32, shape, axis)
