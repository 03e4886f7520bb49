"""Making any per-example loss safe against what lies behind a mask."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmask._core.checks import ArrayLike, as_mask
from jaxmask._core.entry import from_host, jitted
from jaxmask._losses.means import masked_mean


def masked_loss(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Turn a per-example loss into its masked mean, with the mask applied before `fn` runs.

    A mask applied afterwards leaves `0 * NaN` in the gradient, and zeros put in beforehand fail
    for a logarithm or a division. Here `fn` sees a copy of a kept example in place of each masked
    one, so it is evaluated only where it had to be anyway.

    Args:
        fn: Maps arrays to one loss per example, each from that example alone. It may reduce
            trailing axes, take integers and close over parameters. It must be traceable.

    Returns:
        `loss(*arrays, where, **options)`, with the options of `masked_mean`. `where` has the rank
        of `fn`'s result, and so covers the leading axes of each array. Scalars pass unchanged.

    Example:
        >>> log_ratio = jm.masked_loss(lambda x, y: jnp.log(x / y))
        >>> x, y = jnp.array([2.0, 0.0]), jnp.array([2.0, jnp.nan])
        >>> value, gradient = jax.value_and_grad(log_ratio)(x, y, where=[True, False])
        >>> print(value, gradient)
        0.0 [0.5 0. ]
    """
    if not callable(fn):
        raise TypeError(f"`fn` must be a function such as `optax.huber_loss`, got {fn!r:.60}.")

    def loss(*arrays: ArrayLike, where: ArrayLike | None, **options: Any) -> Any:
        filled, anything_kept = _fill(arrays, where)
        # `fn` is left unjitted, or each new lambda or `functools.partial` would be compiled anew.
        pure, parameters = jax.closure_convert(fn, *filled)
        parameters = [_only_if(anything_kept, each) for each in parameters]
        return masked_mean(pure(*filled, *parameters), where, **options)

    return loss


@jitted(arrays=lambda name, arrays: [from_host(name, each) for each in arrays])
def _fill(arrays: Sequence[ArrayLike], where: ArrayLike | None) -> tuple[list[Array], Array]:
    """The arrays with a stand-in for each masked example, and whether any example is kept."""
    widened = [_at_least_float32(jnp.asarray(each)) for each in arrays]
    if where is None:
        return widened, jnp.array(True)
    mask = _as_example_mask(where, widened)
    if not mask.size:
        return widened, jnp.array(False)
    first = jnp.where(mask.ravel(), jnp.arange(mask.size), mask.size).min()
    anything_kept = first < mask.size
    place = jnp.unravel_index(first, mask.shape)

    def fill(array: Array, fallback: float) -> Array:
        if not array.size:
            return array
        if not array.ndim and mask.ndim:
            return jnp.where(anything_kept, array, lax.stop_gradient(array))
        # Along an axis that the mask broadcasts over, the stand-in is the whole axis.
        corner = [*place, *[jnp.zeros_like(first)] * (array.ndim - mask.ndim)]
        sizes = [1 if own > 1 else size for own, size in zip(mask.shape, array.shape, strict=False)]
        example = lax.dynamic_slice(array, corner, (*sizes, *array.shape[mask.ndim :]))
        example = jnp.where(anything_kept, example, jnp.array(fallback).astype(array.dtype))
        kept = jnp.expand_dims(mask, range(mask.ndim, array.ndim))
        return jnp.where(kept, array, lax.stop_gradient(example))

    # With no example to copy, unequal numbers between 0 and 1 suit the most formulas.
    return [fill(array, 1 / (2 + index)) for index, array in enumerate(widened)], anything_kept


def _at_least_float32(array: Array) -> Array:
    is_half = jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize < 4
    return array.astype(jnp.float32) if is_half else array


def _as_example_mask(where: ArrayLike, arrays: Sequence[Array]) -> Array:
    mask = as_mask("where", where, jnp.shape(where))
    for array in arrays:
        sizes = zip(mask.shape, array.shape, strict=False)
        if 0 < array.ndim < mask.ndim or any(a != b and 1 not in (a, b) for a, b in sizes):
            raise ValueError(
                f"`where` has shape {mask.shape}, but must match the leading axes of an array of "
                f"shape {array.shape}. Give either one an axis of size 1 where it should broadcast."
            )
    return mask


def _only_if(anything_kept: Array, parameter: Array) -> Array:
    """`parameter`, cut off from the gradient if `fn` has seen no real example."""
    # `fn` was traced for a parameter that the devices share, so they must share the answer too.
    devices = tuple(jax.typeof(anything_kept).manual_axis_type.varying)
    anything_kept = lax.psum(anything_kept.astype(jnp.int32), devices) > 0
    return jnp.where(anything_kept, parameter, lax.stop_gradient(parameter))
