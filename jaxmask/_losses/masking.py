"""Making any per-example loss safe against what lies behind a mask."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmask._core.checks import ArrayLike, as_mask
from jaxmask._core.entry import from_host, jitted
from jaxmask._core.sharding import AxisName
from jaxmask._losses.means import masked_mean


def masked_loss(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Turn a per-example loss into its masked mean, with the mask applied before `fn` runs.

    A mask applied afterwards leaves `0 * NaN` in the gradient, and zeros put in beforehand fail
    for a logarithm or a division. Here `fn` sees a copy of a kept example in place of each masked
    one, so it is evaluated only where it had to be anyway.

    Args:
        fn: Maps arrays to one loss per example, each from that example alone. It may reduce
            trailing axes, take integers and close over parameters. As with `jax.jit`, the
            returned function traces it once per shape.

    Returns:
        `loss(*arrays, where, **options)`, with the options of `masked_mean`. `where` has the rank
        of `fn`'s result, and so covers the leading axes of each array. Scalars pass unchanged.

    Examples:
        >>> log_ratio = jm.masked_loss(lambda x, y: jnp.log(x / y))
        >>> x, y = jnp.array([2.0, 0.0]), jnp.array([2.0, jnp.nan])
        >>> value, gradient = jax.value_and_grad(log_ratio)(x, y, where=[True, False])
        >>> print(value, gradient)
        0.0 [0.5 0. ]
    """
    if not callable(fn):
        raise TypeError(f"`fn` must be a function such as `optax.huber_loss`, got {fn!r:.60}.")

    # Traces are cached by function, and `fn` may be a module that is mutable or has no hash.
    return functools.partial(_masked_loss, functools.partial(fn))


def _masked_loss(
    fn: Callable[..., Any], /, *arrays: ArrayLike, where: ArrayLike | None, **options: Any
) -> Any:
    filled, anything_kept = _fill(arrays, where, options.get("axis_name"))
    # `fn` is left unjitted, or each new lambda or `functools.partial` would be compiled anew.
    pure, parameters = jax.closure_convert(fn, *filled)
    losses = pure(*filled, *(_trainable_if(anything_kept, each) for each in parameters))
    if where is not None and jnp.ndim(losses) < np.ndim(where):
        raise ValueError(
            f"`where` has shape {np.shape(where)}, but `fn` gave shape {jnp.shape(losses)}. "
            "It must give one loss per example, and leave the averaging to `masked_loss`."
        )
    return masked_mean(losses, where, **options)


@jitted("axis_name", arrays=lambda name, arrays: [from_host(name, each) for each in arrays])
def _fill(
    arrays: Sequence[ArrayLike], where: ArrayLike | None, axis_name: AxisName
) -> tuple[list[Array], Array]:
    """The arrays with a stand-in for each masked example, and whether any example is kept."""
    widened = [_at_least_float32(jnp.asarray(each)) for each in arrays]
    if where is None:
        return widened, jnp.array(True)
    mask = _as_example_mask(where, widened)
    if not mask.size:
        return widened, jnp.array(False)
    examples, anything_kept = _first_kept(lax.stop_gradient(widened), mask)
    if axis_name is not None:
        examples, anything_kept = _from_first_device(examples, anything_kept, axis_name)

    def fill(index: int, array: Array) -> Array:
        if array.ndim < mask.ndim:
            return _trainable_if(anything_kept, array)
        # With no example to copy, unequal numbers between 0 and 1 suit the most formulas.
        fallback = jnp.array(1 / (2 + index)).astype(array.dtype)
        kept = jnp.expand_dims(mask, range(mask.ndim, array.ndim))
        return jnp.where(kept, array, jnp.where(anything_kept, examples[index], fallback))

    return [fill(*each) for each in enumerate(widened)], anything_kept


def _first_kept(arrays: list[Array], mask: Array) -> tuple[list[Array], Array]:
    """Each array's first kept example, whole along any axis that the mask broadcasts over."""
    first = jnp.where(mask.ravel(), jnp.arange(mask.size), mask.size).min()

    def example(array: Array) -> Array:
        for axis, index in enumerate(jnp.unravel_index(first, mask.shape)[: array.ndim]):
            if mask.shape[axis] > 1:
                array = jnp.take(array, index[None], axis, mode="clip")
        return array

    return [example(array) for array in arrays], first < mask.size


def _from_first_device(
    examples: list[Array], anything_kept: Array, axis_name: AxisName
) -> tuple[list[Array], Array]:
    """One device's examples for all, since another may hold nothing but padding."""
    device, devices = lax.axis_index(axis_name), lax.axis_size(axis_name)
    donor = lax.pmin(jnp.where(anything_kept, device, devices), axis_name)
    offered = [jnp.where(device == donor, each, jnp.zeros_like(each)) for each in examples]
    return [lax.psum(each, axis_name).astype(each.dtype) for each in offered], donor < devices


def _at_least_float32(array: Array) -> Array:
    is_half = jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize < 4
    return array.astype(jnp.float32) if is_half else array


def _as_example_mask(where: ArrayLike, arrays: Sequence[Array]) -> Array:
    mask = cast(Array, as_mask("where", where, np.shape(where)))
    for array in arrays:
        sizes = zip(mask.shape, array.shape, strict=False)
        if 0 < array.ndim < mask.ndim or any(a != b and 1 not in (a, b) for a, b in sizes):
            raise ValueError(
                f"`where` has shape {mask.shape}, but must match the leading axes of an array of "
                f"shape {array.shape}. Give either one an axis of size 1 where it should broadcast."
            )
    return mask


def _trainable_if(anything_kept: Array, parameter: Array) -> Array:
    """`parameter`, cut off from the gradient if `fn` has seen no real example."""
    # Devices that share the parameter must share the decision, or its type would change.
    deciding, holding = (
        jax.typeof(each).manual_axis_type.varying for each in (anything_kept, parameter)
    )
    anything_kept = lax.psum(anything_kept.astype(jnp.int32), tuple(deciding - holding)) > 0
    return jnp.where(anything_kept, parameter, lax.stop_gradient(parameter))
