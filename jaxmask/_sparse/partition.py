"""Taking the trainable entries out of a pytree, and putting them back."""

import functools
import math
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmask._core.sharding import on_any_mesh
from jaxmask._sparse.patched import PatchedTable
from jaxmask._sparse.trainable import Mask, masks_for


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Remainder:
    """An array, and where in it the trainable entries go.

    Each axis has a range in `spans` or, if no range describes it, an array in `indices`.
    """

    array: Array
    indices: tuple[Array | None, ...]
    spans: tuple[tuple[int, int] | None, ...] = field(metadata={"static": True})

    @property
    def index(self) -> tuple[Any, ...]:
        pairs = zip(self.indices, self.spans, strict=True)
        return tuple(indices if span is None else slice(*span) for indices, span in pairs)


@jax.tree_util.register_static
@dataclass(frozen=True)
class Constant:
    """A leaf that `jit` could not take, such as a module's activation function."""

    value: Any


def partition(params: Any, trainable: Any) -> tuple[Any, Any]:
    """Split `params` into the values to train and the rest, which `combine` joins again.

    Give only `values` to `jax.grad` and the optimizer. Then no weight decay, momentum or clipping
    can see a frozen entry, and the gradient and the state are as small as what trains.

    Args:
        params: Any pytree. Leaves that are not floats are always frozen.
        trainable: A pytree prefix of `params`, whose leaves are bools or element masks. It must be
            concrete, since it decides the shapes of `values`.

    Returns:
        `values` has the structure of `params`, with `None` for a frozen array. Where a mask picks
        whole rows, columns or a rectangle, the entries keep the array's rank; otherwise they are a
        vector, in row-major order. `frozen` is a pytree, to pass to `jit` as an argument.

    Examples:
        >>> params = {"table": jnp.arange(6.0).reshape(3, 2), "bias": jnp.zeros(2)}
        >>> last_row = jnp.array([[False], [False], [True]])
        >>> values, frozen = jm.partition(params, {"table": last_row, "bias": False})
        >>> values
        {'bias': None, 'table': Array([[4., 5.]], dtype=float32)}
    """
    leaves, structure = jax.tree.flatten(params)
    pairs = list(map(_split, leaves, jax.tree.leaves(masks_for(params, trainable))))
    values, frozen = (structure.unflatten(pair[side] for pair in pairs) for side in (0, 1))
    return values, frozen


def combine(values: Any, frozen: Any, *, lazy: bool = False) -> Any:
    """The parameters that `partition` split, with `values` in their places.

    Args:
        values: The trainable half.
        frozen: The other half.
        lazy: Keep a table apart from its trainable rows, so that no gradient of the whole table is
            built. Such a table can be indexed, or passed to a function under `sparsify`.

    Examples:
        >>> values, frozen = jm.partition(jnp.zeros(3), [True, False, True])
        >>> print(jm.combine(values + 1, frozen))
        [1. 0. 1.]
    """
    return jax.tree.map_with_path(
        functools.partial(_join, lazy),
        values,
        frozen,
        is_leaf=lambda node: node is None or isinstance(node, Remainder),
    )


def _split(leaf: Any, mask: Mask) -> tuple[Any, Any]:
    if isinstance(mask, np.ndarray):
        remainder = _locate(jnp.asarray(leaf), mask)
        return _get(remainder), remainder
    if mask:
        return leaf, None
    return None, leaf if isinstance(leaf, float) or hasattr(leaf, "dtype") else Constant(leaf)


def _locate(array: Array, mask: np.ndarray) -> Remainder:
    axes = range(mask.ndim)
    used = [mask.any(tuple(other for other in axes if other != axis)) for axis in axes]
    if mask.sum() < math.prod(map(np.count_nonzero, used)):
        entries = np.nonzero(np.broadcast_to(mask, array.shape))
        return Remainder(array, tuple(map(jnp.asarray, entries)), (None,) * array.ndim)
    lines = [np.flatnonzero(np.resize(used[axis], array.shape[axis])) for axis in axes]
    spans = [
        (int(line[0]), int(line[-1]) + 1) if np.ptp(line) < len(line) else None for line in lines
    ]
    if spans.count(None) > 1:
        return Remainder(array, tuple(map(jnp.asarray, np.ix_(*lines))), (None,) * array.ndim)
    indices = [None if span else jnp.asarray(line) for line, span in zip(lines, spans, strict=True)]
    return Remainder(array, tuple(indices), tuple(spans))


def _join(lazy: bool, path: Any, values: Any, frozen: Any) -> Any:
    name = f"values{jax.tree_util.keystr(path)}"
    if isinstance(values, Remainder):
        raise TypeError(f"`{name}` is a frozen part. The order is `combine(values, frozen)`.")
    if isinstance(frozen, Remainder):
        wanted = jax.eval_shape(_get, frozen).shape
        if values is None or np.shape(values) != wanted:
            raise ValueError(
                f"`{name}` must have shape {wanted}, got {getattr(values, 'shape', values)}. "
                "Pass the `values` and the `frozen` of one call to `partition`."
            )
        is_rows = np.ndim(values) > 1 and np.shape(values)[1:] == frozen.array.shape[1:]
        return _patch(frozen, values) if lazy and is_rows else _set(frozen, values)
    if values is not None and frozen is not None:
        raise ValueError(
            f"`{name}` is in `frozen` too. "
            "Pass the `values` and the `frozen` of one call to `partition`."
        )
    if isinstance(frozen, Constant):
        return frozen.value
    return frozen if values is None else values


@jax.jit
@on_any_mesh
def _get(frozen: Remainder) -> Array:
    return frozen.array.at[frozen.index].get(unique_indices=True)


@jax.jit
@on_any_mesh
def _set(frozen: Remainder, values: Array) -> Array:
    array = frozen.array.astype(jnp.result_type(frozen.array, values))
    return _overwrite(replace(frozen, array=array), values.astype(array.dtype))


def _patch(frozen: Remainder, values: Array) -> PatchedTable:
    dtype, rows = jnp.result_type(frozen.array, values), frozen.index[0]
    rows = jnp.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows.ravel()
    return PatchedTable(jnp.asarray(frozen.array, dtype), jnp.asarray(values, dtype), rows)


def _scatter(frozen: Remainder, values: Array) -> Array:
    return frozen.array.at[frozen.index].set(values, unique_indices=True)


@jax.custom_jvp
def _overwrite(frozen: Remainder, values: Array) -> Array:
    """A scatter, written as a select where that is possible.

    XLA fuses a select into what reads it, so a lookup in a large table does not copy the table.
    The derivative stays that of the scatter, whose transpose reads only the trainable entries.
    """
    if values.ndim < frozen.array.ndim:
        return _scatter(frozen, values)
    inside = jnp.ones(frozen.array.shape, bool)
    for axis, (index, size) in enumerate(zip(frozen.index, frozen.array.shape, strict=True)):
        if values.shape[axis] < size:
            lines = index if isinstance(index, slice) else index.ravel()
            source = jnp.full(size, -1).at[lines].set(jnp.arange(values.shape[axis]))
            values = values.take(source, axis, mode="clip")
            inside &= lax.broadcast_in_dim(source >= 0, frozen.array.shape, [axis])
    return jnp.where(inside, values, frozen.array)


@_overwrite.defjvp
def _(primals: tuple[Remainder, Array], tangents: tuple[Remainder, Array]) -> tuple[Array, Array]:
    moved = replace(primals[0], array=tangents[0].array)
    return _overwrite(*primals), _scatter(moved, tangents[1])
