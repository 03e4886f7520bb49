"""Pooling the averaged axes by an id, as for the documents that are packed into a row."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmask._core.branching import only_if
from jaxmask._core.checks import ArrayLike, as_int, check_broadcasts
from jaxmask._core.derivatives import custom_vjp
from jaxmask._core.dispatch import at_most
from jaxmask._ops.tuning import CPU

Axes = tuple[int, ...]
# A scatter adds one entry at a time, and drifts, so each bin takes about this many.
_RUN = 256
# Above this many, the drift has to be taken out.
_LONGEST_RUN = 1024


class Segments(NamedTuple):
    """An id per entry: -1 for one that is not kept, and `number` for one that is too large.

    What is pooled has size 1 along the pooled axes, and a last axis of `number`.
    """

    ids: Array
    number: int

    def sums(self, terms: Sequence[Array], axes: Axes) -> list[Array]:
        """As `Reduction.sums`."""
        adds = next((each for each in terms if each.dtype == bool), self.ids >= 0)
        counts = self._each_mean(functools.partial(_count, self.number), axes, adds)
        add_up = functools.partial(_sum, self.number, counts.max(initial=0) > _LONGEST_RUN)
        dtype = terms[0].dtype
        return [
            counts.astype(dtype)
            if each is adds
            else self._each_mean(add_up, axes, each.astype(dtype))
            for each in terms
        ]

    def max(self, term: Array, axes: Axes) -> Array:
        return self._each_mean(lambda ids, x: jax.ops.segment_max(x, ids, self.number), axes, term)

    def per_entry(self, pooled: Array) -> Array:
        """Each entry's own one of `pooled`. An entry outside the segments gets any."""
        return jnp.take_along_axis(pooled, self.ids[..., None].clip(0), -1, mode="clip")[..., 0]

    def in_range(self, axes: Axes) -> Array:
        return self.ids.max(axes, keepdims=True, initial=-1)[..., None] < self.number

    def _each_mean(self, pool: Callable[[Array, Array], Array], axes: Axes, term: Array) -> Array:
        def mapped(ids: Array, term: Array) -> Array:
            return pool(ids.ravel(), term.ravel())

        others = [axis for axis in range(self.ids.ndim) if axis not in axes]
        for depth, axis in reversed(list(enumerate(others))):
            mapped = jax.vmap(mapped, axis - depth)
        return jnp.expand_dims(mapped(self.ids, jnp.broadcast_to(term, self.ids.shape)), axes)


def _scatter(number: int, ids: Array, term: Array, *, may_drift: bool) -> Array:
    """Neighbours go to different bins, so they do not wait for each other either."""
    lanes = ids.size // max(_RUN, number) + 1  # so the bins are no more than the entries
    lanes = lanes if may_drift or at_most(lanes, CPU.SCATTER_LANES) else CPU.SCATTER_LANES
    bins = jnp.where(ids < 0, -1, ids * lanes + lax.iota(ids.dtype, ids.size) % lanes)
    return jax.ops.segment_sum(term, bins, number * lanes).reshape(number, lanes).sum(1)


def _count(number: int, ids: Array, flags: Array) -> Array:
    return _scatter(number, ids, flags.astype(jnp.int32), may_drift=False)


def _add(number: int, any_long: Array, ids: Array, term: Array) -> Array:
    """The sums of a vector by id, without the drift of adding one entry at a time."""
    add = functools.partial(_scatter, number, ids, may_drift=True)
    if number <= _LONGEST_RUN:
        return add(term)

    def refined() -> Array:
        """What is left after a rough mean is small, and so is its drift."""
        sizes = _count(number, ids, ids >= 0).astype(term.dtype)
        rough = add(term) / sizes.clip(1)
        rough = jnp.where(jnp.isfinite(rough), rough, 0)
        return rough * sizes + add(term - rough.at[ids].get(mode="clip"))

    # Many segments are usually short ones.
    return only_if(any_long, refined, lambda: add(term, may_drift=False))


def _forward(number: int, any_long: Array, ids: Array, term: Array) -> tuple[Array, Array]:
    return _sum(number, any_long, ids, term), ids


def _backward(number: int, ids: Array, cotangent: Array) -> tuple[None, None, Array]:
    """Autodiff would go back through every bin, and through the refinement."""
    return None, None, jnp.where(ids < 0, 0, cotangent.at[ids].get(mode="clip"))


_sum = custom_vjp(_forward, _backward, primal=_add, static=1)


def as_segments(
    segments: ArrayLike | None, number: int | None, mask: Array | None, shape: tuple[int, ...]
) -> tuple[Segments | None, Array | None]:
    """The segments of an array of `shape`, and its mask with their padding masked too."""
    if segments is None and number is None:
        return None, mask
    if segments is None or number is None:
        raise TypeError(
            "`segments` and `num_segments` go together. Pass an id for each entry, and a Python "
            "integer above the largest id, which sets the result's shape."
        )
    number, ids = as_int("num_segments", number, minimum=1), jnp.asarray(segments)
    if jnp.issubdtype(ids.dtype, jnp.inexact) and ids.size:
        raise TypeError(
            f"`segments` must be integers, got {ids.dtype}. Pass `segments.astype(int)`."
        )
    check_broadcasts("segments", ids, shape)
    ids = ids if ids.dtype.itemsize >= 4 and ids.size else ids.astype(jnp.int32)
    mask = ids >= 0 if mask is None else mask & (ids >= 0)
    ids = jnp.where(mask, ids.clip(0, number).astype(jnp.int32), -1)
    return Segments(jnp.broadcast_to(ids, shape), number), mask
