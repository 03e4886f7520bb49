"""Determinants of distance kernels that stay accurate as the points draw together.

Two close points give two nearly equal rows, and rounding has already erased their difference.
Subtracting from each such row and column those of its *parent*, the nearest earlier point, keeps
the determinant and removes the ill-conditioning, provided the differences come from the points.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from jaxmask._core.branching import only_if
from jaxmask._core.metrics import Metric, unit_rows, weighted, working_unit
from jaxmask._core.precision import divide, safe_divide
from jaxmask._core.sums import any_of, sum_over
from jaxmask._diversity.factor import Factored
from jaxmask._diversity.kernels import DistanceKernel

# Nearer than this, in units of the scale, a plain float32 determinant starts to lose digits.
_CLOSE = 2.0**-4


def assemble(similarity: Array, gain: Array, ridge: Array) -> Array:
    """`outer(gain, gain) * similarity + diag(ridge)`."""
    on_diagonal = jnp.eye(len(gain), dtype=bool)
    return gain[:, None] * similarity * gain[None, :] + jnp.where(on_diagonal, ridge[None, :], 0)


class Geometry(NamedTuple):
    """Where a distance kernel's matrix comes from."""

    kernel: DistanceKernel
    x: Float[Array, "n d"]
    unscaled: Float[Array, "n n"]
    gain: Float[Array, " n"]
    ridge: Float[Array, " n"]

    @property
    def distance(self) -> Float[Array, "n n"]:
        """In units of the scale."""
        return divide(self.unscaled, self.kernel.parameters(self.x)[0])

    def matrix(self) -> Float[Array, "n n"]:
        return assemble(self.kernel.profile(self.distance), self.gain, self.ridge)


class Family(NamedTuple):
    """Each point's parent. A point with no close one has ratio 0 and an infinite gap."""

    parent: Int[Array, " n"]
    gap: Float[Array, " n"]
    ratio: Float[Array, " n"]
    is_copy: Bool[Array, " n"]

    def subtract(self, rows: Array) -> Array:
        return rows - self.ratio[:, None] * rows[self.parent]

    def subtract_transposed(self, rows: Array) -> Array:
        return rows.at[self.parent].add(-self.ratio[:, None] * rows)


def any_close(geometry: Geometry) -> Array:
    """Whether any rows are close, or any points equal though jitter keeps their rows apart."""
    gaps = _gaps(geometry)
    return jnp.logical_or(*any_of(gaps < _CLOSE, (gaps < jnp.inf) & (geometry.unscaled == 0)))


def conditioned(geometry: Geometry) -> Float[Array, "n n"]:
    """The matrix with each parent subtracted from its child's row and column."""
    (kernel, _, _, gain, ridge), distance = geometry, geometry.distance
    family = find_parents(geometry)
    similarity, of_parent = kernel.profile(distance), kernel.profile(distance[family.parent])
    change = kernel.change(similarity, of_parent, _steps(geometry, family.parent))
    rows = jnp.where((family.ratio != 0)[:, None], change, similarity)
    rows = gain[:, None] * rows * gain[None, :] + family.subtract(jnp.diag(ridge))
    both = rows - family.ratio[None, :] * rows[:, family.parent]
    # The second subtraction errs in proportion to the first's gap, so the smaller gap goes first.
    both = jnp.where(family.gap[:, None] <= family.gap[None, :], both, both.T)
    # The row of an exact copy has vanished. A 1 stands in, and `restored` counts it as null.
    return both + jnp.diag((family.gap == 0).astype(both.dtype))


def restored(factored: Factored, family: Family) -> Factored:
    """The factorisation of the matrix itself, from that of the conditioned one."""
    vanished = (family.gap == 0).astype(family.gap.dtype)
    null_vector = jnp.where(vanished.any(), vanished, factored.null_vector)
    return Factored(
        log_det=factored.log_det,
        inverse=family.subtract_transposed(family.subtract_transposed(factored.inverse).T),
        nullity=factored.nullity + vanished.sum(),
        null_vector=family.subtract_transposed(null_vector[:, None])[:, 0],
    )


def push_apart(geometry: Geometry, family: Family, slope: Array) -> Float[Array, "n d"]:
    """The gradient at exact copies, where the distance has a corner and would give none.

    It is the slope that each copy would have if it had moved off its parent, in a direction and
    to a degree that its index decides.
    """
    x = geometry.x

    def push() -> Array:
        index = jnp.arange(len(x))
        scale, _ = geometry.kernel.parameters(x)
        gains = geometry.gain * geometry.gain[family.parent]
        size = jnp.where(family.is_copy, -slope[index, family.parent] * gains / scale, 0)
        # Unequal lengths separate the copies even on a line, which has only two directions.
        length = jnp.linspace(0.75, 1.25, len(x), dtype=x.dtype)
        direction = unit_rows(jax.random.normal(jax.random.key(0), x.shape, x.dtype))
        away = (size * length)[:, None] * direction
        return away.at[family.parent].add(-away)

    return only_if(family.is_copy.any(), push, lambda: jnp.zeros_like(x))


def _gaps(geometry: Geometry) -> Float[Array, "n n"]:
    """How far each row of the matrix is from each earlier one."""
    ridge, index = geometry.ridge, jnp.arange(len(geometry.x))
    gaps = geometry.distance + (ridge[:, None] + ridge[None, :]) / 2
    usable = (index[None, :] < index[:, None]) & (geometry.gain != 0)[None, :]
    return jnp.where(usable & (geometry.gain != 0)[:, None], gaps, jnp.inf)


def find_parents(geometry: Geometry) -> Family:
    gaps = _gaps(geometry)
    index, parent = jnp.arange(len(gaps)), gaps.argmin(1)
    gap = gaps[index, parent]
    close = gap < _CLOSE
    return Family(
        parent=parent,
        gap=jnp.where(close, gap, jnp.inf),
        ratio=jnp.where(close, safe_divide(geometry.gain, geometry.gain[parent]), 0),
        is_copy=(gap < jnp.inf) & (geometry.unscaled[index, parent] == 0),
    )


def _steps(geometry: Geometry, parent: Array) -> Float[Array, "n n"]:
    """`distance - distance[parent]`, to the precision of each point's offset from its parent."""
    kernel, x, distance = geometry.kernel, geometry.x, geometry.distance
    scale, weights = kernel.parameters(x)
    x = unit_rows(x, weights) if kernel.metric == "cosine" else x
    unit = working_unit(x)
    x = x * (1 / unit)
    steps = _summed_steps(kernel.metric, x, x[parent], weights) * unit / scale
    if kernel.metric == "manhattan":
        return steps
    if kernel.metric == "euclidean":
        return safe_divide(steps, (distance + distance[parent]) * (scale / unit))
    if kernel.metric == "sqeuclidean":
        return steps * unit
    # A row of zeros has no chord to the others, and is at distance 1 from all of them.
    zero = (x == 0).all(1)
    return jnp.where((zero | zero[parent])[:, None], distance - distance[parent], steps * unit / 2)


def _summed_steps(metric: Metric, x: Array, parents: Array, weights: Array | None) -> Array:
    """The change in the sum of absolute or squared differences, factored so as not to cancel."""

    def term(child: Array, parent: Array, factor: Array) -> Array:
        other, child, parent = child[None, :], child[:, None], parent[:, None]
        if metric == "manhattan":
            other = jnp.clip(other, jnp.minimum(child, parent), jnp.maximum(child, parent))
        return factor[:, None] * ((child - other) + (parent - other))

    factors = jnp.sign(x - parents) if metric == "manhattan" else x - parents
    return sum_over(term, x.T, parents.T, weighted(factors, weights).T)
