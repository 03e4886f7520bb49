"""What `sparsify` does with each operation on a sparse matrix."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmask._core.primitives import Equation
from jaxmask._core.sharding import on_any_mesh
from jaxmask._sparse.base import each_layer, sparse_matmul, unwrapped
from jaxmask._sparse.moving import move_matrix, target_of

Axes = tuple[int, ...]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class View:
    """A sparse matrix as the array that the traced code takes it for. No block has moved.

    Attributes:
        rows: The axes that the rows are split into, as attention splits them into heads.
        cols: The same for the columns.
        order: The order in which the array has the axes `rows + cols`, after those of the layers.
    """

    matrix: Any
    rows: Axes = field(metadata={"static": True})
    cols: Axes = field(metadata={"static": True})
    order: Axes = field(metadata={"static": True})

    @classmethod
    def of(cls, matrix: Any) -> View:
        matrix = unwrapped(matrix)
        matrix._check()
        return cls(matrix, matrix.shape[-2:-1], matrix.shape[-1:], (0, 1))

    @property
    def layers(self) -> Axes:
        return self.matrix.shape[:-2]

    @property
    def shape(self) -> Axes:
        return *self.layers, *((self.rows + self.cols)[axis] for axis in self.order)

    def as_matrix(self, operation: str) -> Any:
        if len(self.order) != 2:
            refuse(operation, self)
        return self.in_order(operation).matrix

    def in_order(self, operation: str) -> View:
        """The same array, with its axes in the matrix's own order."""
        axes, split = tuple(range(len(self.order))), len(self.rows)
        if self.order == axes:
            return self
        if self.order != axes[split:] + axes[:split]:
            refuse(operation, self)
        return View(self.matrix.T, self.cols, self.rows, axes)

    def stacked(self, operation: str) -> View:
        return self if self.layers else refuse(operation, self)

    def with_layers(self, fn: Callable[[Array, Axes], Array]) -> View:
        """`fn(leaf, the shape of one layer of it)` for each leaf, indices too."""
        rank = len(self.layers)
        return jax.tree.map(lambda leaf: fn(leaf, leaf.shape[rank:]), self)


def refuse(operation: str, view: View) -> NoReturn:
    raise TypeError(
        f"`{operation}` would need all of {view.matrix} as an array, and `sparsify` never builds "
        "that. Keep this parameter dense, or pass its `todense()`. Gradients and updates belong "
        "outside `sparsify`."
    )


def apply(equation: Equation, operands: list[Any], implementation: Any) -> Any:
    name, params = equation.name, equation.params
    view = next(each for each in operands if isinstance(each, View))
    if name in _CHANGE_NOTHING:
        return view
    if name in _KEEP_ZEROS or (name == "integer_pow" and params["y"] > 0):
        return replace(view, matrix=view.matrix._map(lambda stack: equation.run(stack)[0]))
    if name == "dot_general":
        return _dot(*operands, implementation=implementation, **params)
    if name == "mul" or (name == "div" and not isinstance(operands[1], View)):
        other = operands[1] if operands[0] is view else operands[0]
        by = jnp.multiply if name == "mul" else jnp.divide
        return _scale(name, view, other, by, equation.types[0].shape)
    if name in ("squeeze", "broadcast_in_dim") or (name == "reshape" and not params["dimensions"]):
        return _reshape(name, view, equation.types[0].shape)
    if name in _RULES:
        return _RULES[name](*operands, **params)
    return refuse(name, view)


def _cast(view: View, *, new_dtype: Any, **_: Any) -> View:
    if not jnp.issubdtype(new_dtype, jnp.inexact):
        refuse(f"astype({new_dtype})", view)
    return replace(view, matrix=view.matrix.astype(new_dtype))


def _scale(
    operation: str, view: View, other: Any, by: Callable[[Any, Any], Array], shape: Axes
) -> View:
    """A product or quotient entry by entry, which leaves the blocks that are not stored at zero."""
    rank = len(view.layers)
    if shape[rank:] != view.shape[rank:]:
        refuse(operation, view)
    w = view.with_layers(lambda leaf, own: jnp.broadcast_to(leaf, shape[:rank] + own)).matrix
    if isinstance(other, View):
        if other is not view:
            refuse(operation, other)
        factors = w._stacks
    elif np.ndim(other):
        back = *range(rank), *(rank + np.argsort(view.order))
        dense = jnp.broadcast_to(other, shape).transpose(back).reshape(w.shape)
        factors = on_any_mesh(each_layer(move_matrix, w.ndim))(dense, target_of(w))._stacks
    else:
        factors = [other] * len(w._stacks)
    return replace(view, matrix=w._with_stacks(map(by, w._stacks, factors)))


def _reshape(operation: str, view: View, shape: Axes) -> View:
    """Axes may be split, joined and added, but layers, rows and columns must stay apart."""
    view = view.in_order(operation)
    layers, rows = math.prod(view.layers), math.prod(view.rows)
    before = [math.prod(shape[:end]) for end in range(len(shape))]
    firsts = [at for at, size in enumerate(before[:-1]) if size == layers]
    seconds = [at for at, size in enumerate(before) if size == layers * rows]
    if math.prod(shape) != math.prod(view.shape) or not firsts or not seconds:
        refuse(operation, view)
    first = firsts[-1] if rows > 1 else min(firsts[-1], len(view.layers))
    second = next((at for at in seconds if at > first), seconds[-1])
    matrix = view.with_layers(lambda leaf, own: leaf.reshape(*shape[:first], *own)).matrix
    return View(matrix, shape[first:second], shape[second:], tuple(range(len(shape) - first)))


def _transpose(view: View, *, permutation: Axes) -> View:
    rank = len(view.layers)
    if any(axis >= rank for axis in permutation[:rank]):
        refuse("transpose", view)
    view = view.with_layers(lambda leaf, _: jnp.moveaxis(leaf, permutation[:rank], range(rank)))
    return replace(view, order=tuple(view.order[axis - rank] for axis in permutation[rank:]))


def _slice(view: View, *, start_indices: Axes, limit_indices: Axes, strides: Axes | None) -> View:
    index = tuple(map(slice, start_indices, limit_indices, strides or [1] * len(view.shape)))
    rank = len(view.layers)
    if index[rank:] != tuple(slice(0, size, 1) for size in view.shape[rank:]):
        refuse("slice", view)
    return view.with_layers(lambda leaf, _: leaf[index[:rank]])


def _dynamic_slice(view: View, *starts: Array, slice_sizes: Axes) -> View:
    rank = len(view.layers)
    if slice_sizes[rank:] != view.shape[rank:]:
        refuse("dynamic_slice", view)

    def of(leaf: Array, own: Axes) -> Array:
        corner = *starts[:rank], *[jnp.zeros_like(starts[0])] * len(own)
        return lax.dynamic_slice(leaf, corner, slice_sizes[:rank] + own)

    return view.with_layers(of)


def _sum(view: View, *, axes: Axes, **_: Any) -> Array:
    """Over whole matrices, as a penalty on the weights takes it."""
    rank = len(view.layers)
    over_layers = [axis for axis in axes if axis < rank]
    if len(axes) - len(over_layers) < len(view.order):
        refuse("reduce_sum", view)
    sums = (stack.sum((*over_layers, -3, -2, -1)) for stack in view.matrix._stacks)
    return functools.reduce(jnp.add, sums)


def _dot(
    a: Any,
    b: Any,
    *,
    dimension_numbers: Any,
    precision: Any,
    preferred_element_type: Any,
    implementation: Any,
    **_: Any,
) -> Any:
    """`lax.dot_general`. Each axis gets a label, which the axes that are paired share."""
    (a_summed, b_summed), (a_batch, b_batch) = dimension_numbers
    paired = dict(zip((*b_summed, *b_batch), (*a_summed, *a_batch), strict=True))
    a_labels = list(range(len(a.shape)))
    b_labels = [paired.get(axis, len(a.shape) + axis) for axis in range(len(b.shape))]
    wanted = [*a_batch, *(at for at in a_labels + b_labels if at not in paired.values())]

    def multiply(a: Any, b: Any) -> Any:
        dtype = jnp.result_type(a.dtype, b.dtype)
        result = dtype if preferred_element_type is None else preferred_element_type
        wide = jnp.promote_types(dtype, result)
        operands = a.astype(wide), b.astype(wide)
        product = sparse_matmul(*operands, precision=precision, implementation=implementation)
        return product.astype(result)

    if isinstance(a, View) and isinstance(b, View):
        if len(a_summed) != 1 or a_batch or len(wanted) != 2:
            refuse("dot_general", b)
        left, right = a.as_matrix("dot_general"), b.as_matrix("dot_general")
        return View.of(multiply(left if a_summed[0] else left.T, right.T if b_summed[0] else right))
    pairs = (a, a_labels), (b, b_labels)
    (view, own), (x, given) = pairs if isinstance(a, View) else pairs[::-1]
    return _contract(multiply, view, own, jnp.asarray(x), given, wanted)


def _contract(
    multiply: Callable[[Any, Any], Array],
    view: View,
    own: Sequence[int],
    x: Array,
    given: Sequence[int],
    wanted: Sequence[int],
) -> Array:
    """The einsum of `view` and `x`, whose axes are labelled `own` and `given`, into `wanted`."""
    if view.layers:
        layer = own[0]
        rest = [[label for label in each if label != layer] for each in (own, given, wanted)]
        mapped = jax.vmap(
            lambda view, x: _contract(multiply, view, rest[0], x, *rest[1:]),
            in_axes=(0, given.index(layer) if layer in given else None),
            out_axes=wanted.index(layer) if layer in wanted else 0,
        )(view, x)
        return mapped if layer in wanted else mapped.sum(0)

    labels = [own[view.order.index(axis)] for axis in range(len(own))]
    rows, cols = labels[: len(view.rows)], labels[len(view.rows) :]
    shared = set(own) & set(given)
    if shared & set(wanted) or shared not in (set(rows), set(cols)):
        refuse("dot_general", view)
    over_rows = shared == set(rows)
    inner, outer, sizes = (rows, cols, view.cols) if over_rows else (cols, rows, view.rows)
    free = [label for label in given if label not in shared]
    x = lax.collapse(x.transpose([given.index(label) for label in free + inner]), len(free))
    y = multiply(x, view.matrix) if over_rows else multiply(view.matrix, x[..., None])[..., 0]
    y = y.reshape(*y.shape[:-1], *sizes)
    return y.transpose([(free + outer).index(label) for label in wanted])


# A constraint on the dense matrix's sharding says nothing of its blocks.
_CHANGE_NOTHING = {"copy", "sharding_constraint", "reshard", "mesh_cast", "pvary"}
_KEEP_ZEROS = {"abs", "name", "neg", "reduce_precision", "sign", "square", "stop_gradient", "tanh"}
_RULES: dict[str, Callable[..., Any]] = {
    "convert_element_type": _cast,
    "dynamic_slice": _dynamic_slice,
    "reduce_sum": _sum,
    "slice": _slice,
    "transpose": _transpose,
}
