"""Rows of a kernel matrix on demand, for algorithms that never form all of it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxmask._core.checks import ArrayLike
from jaxmask._core.directions import inverse_lengths
from jaxmask._core.precision import matmul
from jaxmask._core.primitives import Program, trace
from jaxmask._diversity.greedy import Rows, Similarity
from jaxmask._diversity.kernels import DistanceKernel, Kernel
from jaxmask._diversity.sources import call_kernel
from jaxmask._ops.distances import distances_to
from jaxmask._ops.gram import map_rows


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class OwnKernel:
    """The user's function as it is now, traced on two samples: neither stale nor compiled twice."""

    program: Program = field(metadata={"static": True})
    constants: Any

    @classmethod
    def of(cls, kernel: Callable[[Array, Array], ArrayLike], x: Array) -> OwnKernel:
        def of_two(a: Array, b: Array) -> Array:
            return call_kernel(kernel, a[None], b[None])[0, 0]

        sample = x.sum(0)
        return cls(*trace(of_two, sample, sample))

    def of_pair(self, a: Array, b: Array) -> Array:
        return self.program(self.constants, a, b)[0]


def similarity_of(
    kernel: Kernel | OwnKernel | None, x: Array, dtype: DTypeLike
) -> tuple[Similarity, Array]:
    """A way to get rows of the kernel matrix in `dtype`, and its diagonal."""
    if kernel is None:
        index = jnp.arange(len(x))
        return _rows_of(lambda a, b: x[a[:, None], b[None, :]], index), jnp.diagonal(x)
    if isinstance(kernel, OwnKernel):
        matrix = jax.vmap(jax.vmap(kernel.of_pair, (None, 0)), (0, None))
        diagonal = jax.vmap(kernel.of_pair)(x, x).astype(dtype)
        return _rows_of(lambda a, b: matrix(a, b).astype(dtype), x), diagonal
    if not isinstance(kernel, DistanceKernel):
        return _cosines(x, dtype)
    scale, weights = kernel.parameters(x)

    def similarity(samples: Array | slice) -> Rows:
        measure = distances_to(x[samples], kernel.metric, weights)

        def rows_of(rows: Array) -> tuple[Array, Array]:
            distances = measure(rows)
            return kernel.profile(distances / scale), distances

        return rows_of

    return similarity, jnp.ones(len(x), dtype)


def _cosines(x: Array, dtype: DTypeLike) -> tuple[Similarity, Array]:
    """The samples are scaled, and widened, a slab at a time. No second copy of them is held."""
    factors = map_rows(lambda rows: inverse_lengths(rows.astype(dtype)), x)

    def directions(rows: Array, inverse: Array, shrink: Array) -> Array:
        return rows.astype(dtype) * inverse * shrink

    def similarity(samples: Array | slice) -> Rows:
        points = tuple(each[samples] for each in (x, *factors))
        units = directions(*points) if len(points[0]) < len(x) or x.dtype == dtype else None

        def rows_of(rows: Array) -> tuple[Array, Array]:
            if units is not None:
                cosines = matmul(units[rows], units.T)
            else:
                picks = directions(*(each[rows] for each in points)).T
                cosines = map_rows(lambda *slab: matmul(directions(*slab), picks), *points).T
            return cosines, 1 / jnp.abs(cosines)

        return rows_of

    return similarity, jnp.sign(factors[0][:, 0])


def _rows_of(kernel: Callable[[Array, Array], Array], x: Array) -> Similarity:
    def similarity(samples: Array | slice) -> Rows:
        points = x[samples]

        def rows_of(rows: Array) -> tuple[Array, Array]:
            similarities = kernel(points[rows], points)
            return similarities, 1 / jnp.abs(similarities)

        return rows_of

    return similarity
