"""Making any per-example loss safe against what lies behind a mask."""

from __future__ import annotations

import functools
import inspect
import numbers
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmask._core.checks import ArrayLike, as_mask, check_broadcasts
from jaxmask._core.entry import from_host, jitted, labels_from_host, mask_from_host
from jaxmask._core.primitives import is_traced
from jaxmask._core.sharding import AxisName, varying_axes
from jaxmask._core.stand_ins import fill, first_kept
from jaxmask._core.trees import is_float, split_leaves
from jaxmask._losses.means import masked_mean

_MEAN_OPTIONS = inspect.signature(masked_mean).parameters.keys() - {"x"}


def masked_loss(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Turn a per-example loss into its masked mean, with the mask applied before `fn` runs.

    A mask applied afterwards leaves `0 * NaN` in the gradient, and zeros put in beforehand fail
    for a logarithm or a division. Here `fn` sees a copy of a kept example in place of each masked
    one, so it is evaluated only where it had to be anyway.

    Args:
        fn: Gives one loss per example, each from that example alone, or a pair `(losses, aux)`.
            It may reduce trailing axes and close over parameters.

    Returns:
        `loss(*batch, where, **keywords)`. The batch holds arrays of any dtype, or pytrees of them.
        `where` has the rank of the losses, and so covers the leading axes of each array. Scalars
        pass unchanged. The options of `masked_mean` go to it, and other keywords go to `fn` as they
        are. The result is the mean, `(mean, aux)`, or with `return_count` `(mean, (count, aux))`.

    Examples:
        >>> log_ratio = jm.masked_loss(lambda x, y: jnp.log(x / y))
        >>> x, y = jnp.array([2.0, 0.0]), jnp.array([2.0, jnp.nan])
        >>> value, gradient = jax.value_and_grad(log_ratio)(x, y, where=[True, False])
        >>> print(value, gradient)
        0.0 [0.5 0. ]
    """
    if not callable(fn):
        raise TypeError(f"`fn` must be a function such as `optax.huber_loss`, got {fn!r:.60}.")
    return functools.partial(_masked_loss, fn)


def _masked_loss(
    fn: Callable[..., Any], /, *batch: Any, where: ArrayLike | None, **keywords: Any
) -> Any:
    options = {name: keywords.pop(name) for name in _MEAN_OPTIONS & keywords.keys()}
    arrays, with_arrays = split_leaves(tuple(map(_as_tree, batch)), _is_batched)
    if options.get("segments") is not None:
        where = _without_padding(where, options["segments"])
    filled, anything_kept = _fill(arrays, where, options.get("axis_name"))
    result = _call(lambda: fn(*with_arrays(filled), **keywords), anything_kept)

    has_aux = isinstance(result, tuple) and len(result) == 2
    losses: Any = result[0] if has_aux else result
    if where is not None and jnp.ndim(losses) < np.ndim(where):
        raise ValueError(
            f"`where` has shape {np.shape(where)}, but `fn` gave shape {jnp.shape(losses)}. "
            "It must give one loss per example, and leave the averaging to `masked_loss`."
        )
    mean = masked_mean(losses, where, **options)
    if not has_aux:
        return mean
    return (mean[0], (mean[1], result[1])) if options.get("return_count") else (mean, result[1])


@jitted(where=mask_from_host, segments=labels_from_host)
def _without_padding(where: ArrayLike | None, segments: Array) -> Array:
    """The examples that `segments` marks as padding need stand-ins too."""
    if where is None:
        return segments >= 0
    mask = cast(Array, as_mask("where", where, np.shape(where)))
    stretched = (b if a == 1 else a for a, b in zip(mask.shape, segments.shape, strict=False))
    check_broadcasts("segments", segments, (*stretched, *mask.shape[segments.ndim :]))
    return mask & (segments >= 0)


def _as_tree(argument: Any) -> Any:
    """`argument`, with each list or tuple of numbers in it as one array."""

    def is_literal(node: Any) -> bool:
        if type(node) not in (list, tuple) or (isinstance(node, tuple) and not node):
            return False
        # A list of equal rows is an array too, but a tuple of arrays is a batch with several parts.
        is_numeric = all(
            isinstance(each, numbers.Number | np.generic)
            or (hasattr(each, "shape") and (isinstance(node, list) or not each.shape))
            or is_literal(each)
            for each in node
        )
        return is_numeric and len(set(map(np.shape, node))) <= 1

    def convert(node: Any) -> Any:
        return from_host("batch", node) if is_literal(node) else node

    return jax.tree.map(convert, argument, is_leaf=is_literal)


def _is_batched(leaf: Any) -> bool:
    return np.ndim(leaf) > 0


@jitted(
    "axis_name",
    arrays=lambda _, arrays: [from_host("batch", each) for each in arrays],
    where=mask_from_host,
)
def _fill(
    arrays: list[Array], where: ArrayLike | None, axis_name: AxisName
) -> tuple[list[Array], Array]:
    """The arrays with a stand-in for each masked example, and whether there was one to copy."""
    arrays = [_at_least_float32(each) for each in arrays]
    if where is None:
        return arrays, jnp.array(True)
    mask = _as_example_mask(where, arrays)
    if not mask.size:
        return arrays, jnp.array(False)
    numeric = [jax.random.key_data(each) if _is_key(each) else each for each in arrays]
    examples, anything_kept = first_kept(numeric, mask)
    # The devices of a `shard_map` share parameters, whether or not they share the mean.
    if devices := axis_name or tuple(sorted(varying_axes(mask), key=str)):
        examples, anything_kept = _borrow_if_none(examples, anything_kept, devices)

    def filled(index: int, array: Array) -> Array:
        # With no example to copy, unequal numbers between 0 and 1 suit the most formulas.
        fallback = jnp.array(1 / (2 + index)).astype(numeric[index].dtype)
        result = fill(numeric[index], mask, jnp.where(anything_kept, examples[index], fallback))
        if _is_key(array):
            return jax.random.wrap_key_data(result, impl=jax.random.key_impl(array))
        return result

    return [filled(*each) for each in enumerate(arrays)], anything_kept


def _borrow_if_none(
    examples: list[Array], anything_kept: Array, axis_name: AxisName
) -> tuple[list[Array], Array]:
    """A device that holds nothing but padding takes the examples of the first that has some."""
    device, devices = lax.axis_index(axis_name), lax.axis_size(axis_name)
    donor = lax.pmin(jnp.where(anything_kept, device, devices), axis_name)

    def borrow(own: Array) -> Array:
        offered = jnp.where(device == donor, own, jnp.zeros_like(own))
        return jnp.where(anything_kept, own, lax.psum(offered, axis_name).astype(own.dtype))

    return [borrow(each) for each in examples], donor < devices


def _call(fn: Callable[[], Any], anything_kept: Array) -> Any:
    """`fn()`, with all that it closes over cut off from the gradient if it sees no real example.

    `fn` is neither jitted nor kept, so a change in what it closes over always shows.
    """
    if not is_traced(anything_kept) and anything_kept:
        return fn()
    pure, parameters = jax.closure_convert(fn)
    return pure(*(_trainable_if(anything_kept, each) for each in parameters))


def _trainable_if(anything_kept: Array, parameter: Array) -> Array:
    if not is_float(parameter):
        return parameter
    # Devices that share the parameter must share the decision, or its type would change.
    deciding = tuple(varying_axes(anything_kept) - varying_axes(parameter))
    anything_kept = lax.psum(anything_kept.astype(jnp.int32), deciding) > 0
    return jnp.where(anything_kept, parameter, lax.stop_gradient(parameter))


def _is_key(array: Array) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def _at_least_float32(array: Array) -> Array:
    is_half = jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize < 4
    return array.astype(jnp.float32) if is_half else array


def _as_example_mask(where: ArrayLike, arrays: list[Array]) -> Array:
    mask = cast(Array, as_mask("where", where, np.shape(where)))
    for array in arrays:
        sizes = zip(mask.shape, array.shape, strict=False)
        if array.ndim < mask.ndim or any(a != b and 1 not in (a, b) for a, b in sizes):
            raise ValueError(
                f"`where` has shape {mask.shape}, but must match the leading axes of an array of "
                f"shape {array.shape}. Give either one an axis of size 1 where it should "
                "broadcast. Pass an array that all examples share by keyword."
            )
    return mask
