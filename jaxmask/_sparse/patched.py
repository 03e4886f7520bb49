"""A frozen table and its trainable rows, kept apart, and what `sparsify` does with them.

JAX builds the gradient of a whole table before it takes rows from it. Looking up each part alone
leaves no such array to build.
"""

from __future__ import annotations

import operator
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmask._core.primitives import Equation
from jaxmask._core.sharding import on_any_mesh


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PatchedTable:
    """`table`, with `values` in place of the sorted `rows` along `axis`."""

    table: Array
    values: Array
    rows: Array
    axis: int = field(default=0, metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return self.table.shape

    def __getitem__(self, index: Any) -> Array:
        from jaxmask._sparse.sparsify import sparsify

        return sparsify(operator.getitem)(self, index)

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(
            "A table from `combine(..., lazy=True)` is not an array. Index it, or wrap code that "
            "expects an array in `sparsify`."
        )


def as_array(value: Any) -> Any:
    if not isinstance(value, PatchedTable):
        return value
    return _set(value.table, value.rows, value.values, value.axis)


def apply(equation: Equation, operands: list[Any]) -> Any:
    """The result, or `NotImplemented` for an operation that needs the table whole."""
    name, params, first = equation.name, equation.params, operands[0]
    if name in ("convert_element_type", "stop_gradient", "transpose"):
        (table,), (values,) = equation.run(first.table), equation.run(first.values)
        axis = params["permutation"].index(first.axis) if name == "transpose" else first.axis
        return replace(first, table=table, values=values, axis=axis)
    if name in ("copy", "sharding_constraint"):
        return replace(first, table=equation.run(first.table)[0])
    if name == "gather":
        return _gather(equation, *operands)
    if name == "dynamic_slice" and params["slice_sizes"][first.axis] == 1:
        starts = operands[1:]
        slot, is_patched = _find(
            first, jnp.clip(starts[first.axis], 0, first.shape[first.axis] - 1)
        )
        moved = *starts[: first.axis], slot, *starts[first.axis + 1 :]
        (old,), (new,) = equation.run(first.table, *starts), equation.run(first.values, *moved)
        return jnp.where(is_patched, new, old)
    if name == "dot_general" and sum(isinstance(each, PatchedTable) for each in operands) == 1:
        return _dot(equation, operands)
    return NotImplemented


def _gather(equation: Equation, source: PatchedTable, indices: Array) -> Any:
    params, axis = equation.params, source.axis
    numbers = params["dimension_numbers"]
    if axis not in numbers.start_index_map or params["slice_sizes"][axis] != 1:
        return NotImplemented
    (old,) = equation.run(source.table, indices)

    @on_any_mesh
    def patch(old: Array, source: PatchedTable, indices: Array) -> Array:
        at = numbers.start_index_map.index(axis)
        rows = indices[..., at].astype(source.rows.dtype)
        if params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
            rows = jnp.clip(rows, 0, source.shape[axis] - 1)
        slots, is_patched = _find(source, rows)
        options = {name: params[name] for name in ("slice_sizes", "mode", "fill_value")}
        moved = indices.at[..., at].set(slots.astype(indices.dtype))
        new = lax.gather(source.values, moved, numbers, **options)
        return jnp.where(jnp.expand_dims(is_patched, numbers.offset_dims), new, old)

    return patch(old, source, indices)


def _dot(equation: Equation, operands: list[Any]) -> Any:
    """A head that is tied to the table: each of its rows makes one logit."""
    side = int(isinstance(operands[1], PatchedTable))
    source = operands[side]
    summed, batch = equation.params["dimension_numbers"]
    free = [
        [axis for axis in range(len(each.shape)) if axis not in (*summed[at], *batch[at])]
        for at, each in enumerate(operands)
    ]
    if source.axis not in free[side]:
        return NotImplemented
    old, new = (
        equation.run(*operands[:side], part, *operands[side + 1 :])[0]
        for part in (source.table, source.values)
    )
    axis = len(batch[0]) + side * len(free[0]) + free[side].index(source.axis)
    return _set(old, source.rows, new, axis)


def _find(source: PatchedTable, rows: Array) -> tuple[Array, Array]:
    """For each row, a slot of `values`, and whether that slot is the row's."""
    slots = jnp.searchsorted(source.rows, rows, method="scan_unrolled")
    slots = jnp.minimum(slots, len(source.rows) - 1)
    return slots.astype(rows.dtype), source.rows[slots] == rows


@on_any_mesh
def _set(array: Array, rows: Array, values: Array, axis: int) -> Array:
    return array.at[(slice(None),) * axis + (rows,)].set(values, unique_indices=True)
