"""Trace-time checks. Each error names the argument, what it got and what to do."""

import operator
from collections.abc import Collection, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax import Array
from jax.typing import DTypeLike

ArrayLike = Array | npt.ArrayLike
Axis = int | Sequence[int] | None


def as_float(name: str, value: ArrayLike, dtype: DTypeLike | None = None) -> Array:
    """`value` in `dtype`, by default the working one: float64 if it has that, else float32."""
    array = jnp.asarray(value)
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        raise TypeError(f"`{name}` must be real, got {array.dtype}. Pass its real part or modulus.")
    if dtype is None:
        dtype = jnp.float64 if array.dtype == jnp.float64 else jnp.float32
    return array.astype(dtype)


def in_widest_dtype(*arrays: Array) -> list[Array]:
    """Float arrays in one dtype, without the implicit promotion that strict mode forbids."""
    dtype = max((each.dtype for each in arrays), key=lambda dtype: dtype.itemsize)
    return [each.astype(dtype) for each in arrays]


def as_scalar(name: str, value: ArrayLike, dtype: DTypeLike) -> Array:
    scalar = as_float(name, value, dtype)
    if scalar.ndim:
        raise ValueError(
            f"`{name}` must be a scalar, got shape {scalar.shape}. Use `jax.vmap` for several."
        )
    return scalar


def as_mask(name: str, value: ArrayLike | None, shape: tuple[int, ...]) -> Array | None:
    """A boolean mask for an array of `shape`. Its axes of size 1 are left to broadcast."""
    if value is None:
        return None
    mask = jnp.asarray(value)
    # An empty list has no dtype of its own, and NumPy calls it float.
    if jnp.issubdtype(mask.dtype, jnp.inexact) and mask.size:
        raise TypeError(
            f"`{name}` must be boolean or integer, got {mask.dtype}, which could mean weights. "
            f"Pass `{name} != 0` to keep its nonzero entries."
        )
    check_broadcasts(name, mask, shape)
    return mask.astype(bool)


def check_broadcasts(name: str, array: Array | np.ndarray, shape: tuple[int, ...]) -> None:
    """Broadcasting may stretch axes but not add them: a missing axis could be any of them."""
    if array.ndim != len(shape):
        raise ValueError(
            f"`{name}` has shape {array.shape}, but applies to shape {shape} and must have its "
            f"rank. Add an axis of size 1 wherever it should broadcast, as in `{name}[:, None]`."
        )
    if any(size not in (1, full) for size, full in zip(array.shape, shape, strict=True)):
        raise ValueError(
            f"`{name}` has shape {array.shape}, but applies to shape {shape}. "
            "Each axis must match or have size 1."
        )


def as_axes(name: str, axis: Axis, ndim: int) -> tuple[int, ...]:
    """Distinct axes counted from the front, in the order given. `None` means all."""
    if axis is None:
        return tuple(range(ndim))
    given = [as_int(name, each) for each in (axis if isinstance(axis, Sequence) else [axis])]
    if any(not -ndim <= each < ndim for each in given):
        raise ValueError(f"`{name}={axis}` is out of range for an array with {ndim} axes.")
    axes = tuple(each % ndim for each in given)
    if len(set(axes)) < len(axes):
        raise ValueError(f"`{name}={axis}` repeats an axis. Name each one once.")
    return axes


def as_int(name: str, value: Any, *, minimum: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"`{name}` must be an integer, got {value!r}.")
    if minimum is not None and value < minimum:
        raise ValueError(f"`{name}` must be at least {minimum}, got {value}.")
    return operator.index(value)


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"`{name}` must be one of {', '.join(map(repr, choices))}; got {value!r}.")
