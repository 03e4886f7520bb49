"""Taking some leaves out of a pytree, and putting them back."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

T = TypeVar("T")


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array)


def is_float(leaf: Any) -> bool:
    """A model may hold counters, keys and functions too. Only this kind of leaf has a gradient."""
    return isinstance(leaf, float) or (
        hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.inexact)
    )


def split_leaves(
    tree: T, wanted: Callable[[Any], bool] | Iterable[bool]
) -> tuple[list[Any], Callable[[Iterable[Any]], T]]:
    """The wanted leaves, and a function that rebuilds the tree around replacements for them.

    `wanted` is a test, or its answer for each leaf. The function holds none of the wanted leaves.
    """
    leaves, structure = jax.tree.flatten(tree)
    flags = list(map(wanted, leaves) if callable(wanted) else wanted)
    others = [None if flag else leaf for leaf, flag in zip(leaves, flags, strict=True)]

    def rebuild(replacements: Iterable[Any]) -> T:
        new = iter(replacements)
        pairs = zip(others, flags, strict=True)
        return structure.unflatten([next(new) if flag else leaf for leaf, flag in pairs])

    return [leaf for leaf, flag in zip(leaves, flags, strict=True) if flag], rebuild


def of_arrays(
    fn: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Callable[..., T], list[jax.Array]]:
    """A call as a function of the JAX arrays among its arguments, and those arrays."""
    arrays, rebuild = split_leaves((args, kwargs), is_array)

    def flat(*arrays: jax.Array) -> T:
        args, kwargs = rebuild(arrays)
        return fn(*args, **kwargs)

    return flat, arrays
