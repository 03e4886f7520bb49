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
from jaxmask._core.distances import Metric, prepared, unit_rows
from jaxmask._core.precision import safe_divide
from jaxmask._core.sums import sum_over
from jaxmask._diversity.factor import Factored, factor
from jaxmask._diversity.kernels import DistanceKernel

# Nearer than this, in units of the scale, a plain float32 determinant starts to lose digits.
_CLOSE = 2.0**-4


class Geometry(NamedTuple):
    """Where the matrix `outer(gain, gain) * kernel.profile(distance) + diag(ridge)` came from."""

    kernel: DistanceKernel
    x: Float[Array, "n d"]
    distance: Float[Array, "n n"]
    gain: Float[Array, " n"]
    ridge: Float[Array, " n"]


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


def factor_points(matrix: Array, geometry: Geometry) -> tuple[Factored, Family]:
    """`factor(matrix)`, through the differences if any two points are close."""
    gaps = _gaps(geometry)
    any_close = (gaps < _CLOSE).any()
    zeros = jnp.zeros_like(geometry.gain)
    strangers = Family(zeros.astype(jnp.int32), zeros + jnp.inf, zeros, zeros.astype(bool))

    def conditioned() -> tuple[Array, Family]:
        family = _find_parents(geometry)
        return _differences(geometry, family), family

    matrix, family = only_if(any_close, conditioned, lambda: (matrix, strangers))
    factored = factor(matrix, slack=None)

    def restored() -> Factored:
        vanished = (family.gap == 0).astype(matrix.dtype)
        null_vector = jnp.where(vanished.any(), vanished, factored.null_vector)
        return Factored(
            log_det=factored.log_det,
            inverse=family.subtract_transposed(family.subtract_transposed(factored.inverse).T),
            nullity=factored.nullity + vanished.sum(),
            null_vector=family.subtract_transposed(null_vector[:, None])[:, 0],
        )

    return only_if(any_close, restored, lambda: factored), family


def push_apart(geometry: Geometry, family: Family, cotangent: Array) -> Float[Array, "n d"]:
    """The gradient at exact copies, where the distance has a corner and would give none.

    It is the slope that each copy would have if it had moved off its parent, in a direction and
    to a degree that its index decides.
    """
    x = geometry.x

    def push() -> Array:
        index = jnp.arange(len(x))
        scale, _ = geometry.kernel.parameters(x)
        gains = geometry.gain * geometry.gain[family.parent]
        slope = jnp.where(family.is_copy, -cotangent[index, family.parent] * gains / scale, 0)
        # Unequal lengths separate the copies even on a line, which has only two directions.
        length = jnp.linspace(0.75, 1.25, len(x), dtype=x.dtype)
        direction = unit_rows(jax.random.normal(jax.random.key(0), x.shape, x.dtype))
        away = (slope * length)[:, None] * direction
        return away.at[family.parent].add(-away)

    return only_if(family.is_copy.any(), push, lambda: jnp.zeros_like(x))


def _gaps(geometry: Geometry) -> Float[Array, "n n"]:
    """How far each row of the matrix is from each earlier one."""
    ridge, index = geometry.ridge, jnp.arange(len(geometry.x))
    gaps = geometry.distance + (ridge[:, None] + ridge[None, :]) / 2
    usable = (index[None, :] < index[:, None]) & (geometry.gain != 0)[None, :]
    return jnp.where(usable & (geometry.gain != 0)[:, None], gaps, jnp.inf)


def _find_parents(geometry: Geometry) -> Family:
    gaps = _gaps(geometry)
    parent = gaps.argmin(1).astype(jnp.int32)
    index = jnp.arange(len(parent))
    close = gaps[index, parent] < _CLOSE
    return Family(
        parent=parent,
        gap=jnp.where(close, gaps[index, parent], jnp.inf),
        ratio=jnp.where(close, safe_divide(geometry.gain, geometry.gain[parent]), 0),
        is_copy=close & (geometry.distance[index, parent] == 0),
    )


def _differences(geometry: Geometry, family: Family) -> Float[Array, "n n"]:
    """The matrix with each parent subtracted from its child's row and column."""
    kernel, _, distance, gain, ridge = geometry
    similarity = kernel.profile(distance)
    change = kernel.change(
        similarity, kernel.profile(distance[family.parent]), _steps(geometry, family.parent)
    )
    rows = jnp.where((family.ratio != 0)[:, None], change, similarity)
    rows = gain[:, None] * rows * gain[None, :] + family.subtract(jnp.diag(ridge))
    both = family.subtract(rows.T)
    # The second subtraction errs in proportion to the first's gap, so the smaller gap goes first.
    both = jnp.where(family.gap[None, :] <= family.gap[:, None], both, both.T)
    # The row of an exact copy has vanished; a 1 stands in, and the caller counts it as null.
    return both + jnp.diag((family.gap == 0).astype(both.dtype))


def _steps(geometry: Geometry, parent: Array) -> Float[Array, "n n"]:
    """`distance - distance[parent]`, to the precision of each point's offset from its parent."""
    kernel, x, distance, _, _ = geometry
    scale, weights = kernel.parameters(x)
    (x, _), unit = prepared(kernel.metric, weights, x)
    steps = _summed_steps(kernel.metric, x, x[parent], weights) * unit / scale
    if kernel.metric == "manhattan":
        return steps
    if kernel.metric == "euclidean":
        return safe_divide(steps, (distance + distance[parent]) * (scale / unit))
    if kernel.metric == "sqeuclidean":
        return steps * unit
    # A row of zeros has no chord to the others, and is at distance 1 from all of them.
    zero = (x == 0).all(1)
    return jnp.where(zero[:, None] | zero[parent][:, None], distance - distance[parent], steps / 2)


def _summed_steps(metric: Metric, x: Array, parents: Array, weights: Array | None) -> Array:
    """The change in the sum of absolute or squared differences, factored so as not to cancel."""

    def term(child: Array, parent: Array, factor: Array) -> Array:
        other, child, parent = child[None, :], child[:, None], parent[:, None]
        if metric == "manhattan":
            other = jnp.clip(other, jnp.minimum(child, parent), jnp.maximum(child, parent))
        return factor[:, None] * ((child - other) + (parent - other))

    factors = jnp.sign(x - parents) if metric == "manhattan" else x - parents
    factors = factors if weights is None else factors * weights[None, :]
    return sum_over(term, x.T, parents.T, factors.T)
