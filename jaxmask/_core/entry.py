"""The way into every public array function: convert what the user passed, then jit."""

import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any, NoReturn, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxmask._core.precision import unfolded
from jaxmask._core.primitives import is_eager, is_traced
from jaxmask._core.sharding import on_any_mesh

P = ParamSpec("P")
R = TypeVar("R")
Converter = Callable[[str, Any], Any]
# XLA takes about a microsecond per entry to fold a reduction.
_SLOW_TO_FOLD = 2**14


def jitted(*static: str, **converters: Converter) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Jit a function so that it takes arrays as users have them.

    The body runs at trace time, so its checks cost nothing on later calls.

    Args:
        *static: The arguments that are options, not data.
        **converters: For an argument that needs it, a replacement for `from_host`.
    """
    converters = dict.fromkeys(static, _as_option) | converters

    def decorate(fn: Callable[P, R]) -> Callable[P, R]:
        names = list(inspect.signature(fn).parameters)

        @functools.cache
        def compiled(constants: tuple[str, ...]) -> Callable[..., R]:
            @functools.wraps(fn)
            def body(*args: Any, **kwargs: Any) -> R:
                def hide(name: str, value: Any) -> Any:
                    return unfolded(value) if name in constants else value

                args, kwargs = _map_named(hide, names, args, kwargs)
                return fn(*args, **kwargs)

            return jax.jit(on_any_mesh(body), static_argnames=static)

        def convert(name: str, value: Any) -> Any:
            return converters.get(name, from_host)(name, value)

        @functools.wraps(fn)
        def call(*given: P.args, **keywords: P.kwargs) -> R:
            args, kwargs = _map_named(convert, names, given, keywords)
            return compiled(_large_constants(names, args, kwargs))(*args, **kwargs)

        return call

    return decorate


def _map_named(
    fn: Converter, names: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, Any]:
    positional = (*map(fn, names, args), *args[len(names) :])
    return positional, {name: fn(name, value) for name, value in kwargs.items()}


def _large_constants(
    names: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[str, ...]:
    """The arrays that the caller's own `jit` would compile in, and XLA would be slow to fold."""
    if is_eager():
        return ()
    named = dict(zip(names, args, strict=False)) | kwargs
    return tuple(
        name
        for name, value in named.items()
        if not is_traced(value)
        and any(np.size(leaf) > _SLOW_TO_FOLD for leaf in jax.tree.leaves(value))
    )


def from_host(name: str, value: Any) -> Any:
    """Turn a list, a NumPy array or a torch tensor into something that `jit` takes unharmed."""
    return _from_host(name, value, if_too_wide=lambda integers: integers.astype(np.float32))


def mask_from_host(name: str, value: Any) -> Any:
    return _from_host(name, value, if_too_wide=lambda integers: integers != 0)


def labels_from_host(name: str, value: Any) -> Any:
    def refuse(labels: np.ndarray) -> NoReturn:
        raise ValueError(
            f"`{name}` run from {labels.min()} to {labels.max()}, which 32 bits cannot hold. "
            f"Renumber them with `np.unique({name}, return_inverse=True)[1]`, or enable x64."
        )

    return _from_host(name, value, if_too_wide=refuse)


def _from_host(name: str, value: Any, if_too_wide: Callable[[np.ndarray], np.ndarray]) -> Any:
    if value is None or isinstance(value, float | jax.Array):
        return value
    if is_traced(value):
        return jnp.asarray(value)
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(
            f"`{name}` is a NumPy masked array, whose mask JAX would drop. "
            f"Pass `{name}.data`, and `where=~np.ma.getmaskarray({name})`."
        )
    array = np.asarray(value)
    if not (array.dtype == bool or jnp.issubdtype(array.dtype, jnp.number)):
        raise TypeError(f"`{name}` must be an array of numbers, got {value!r:.60}.")
    if array.dtype.kind not in "iu":
        return array
    # Without x64, JAX would wrap 64-bit integers into 32 bits and say nothing.
    narrow = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
    return narrow if narrow is array or np.array_equal(narrow, array) else if_too_wide(array)


def _as_option(name: str, value: Any) -> Hashable:
    if is_traced(value):
        raise TypeError(
            f"`{name}` shapes the computation, so it cannot be traced. "
            "Pass a Python value, or name it in `jax.jit`'s `static_argnames`."
        )
    if isinstance(value, np.ndarray | jax.Array):
        value = value.tolist()
    return tuple(value) if isinstance(value, list) else value
