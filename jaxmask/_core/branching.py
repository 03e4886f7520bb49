"""Paying for a careful path only when the data needs it."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import Array, lax

from jaxmask._core.sharding import vary_alike

T = TypeVar("T")


def only_if(needed: Array, careful: Callable[[], T], quick: Callable[[], T]) -> T:
    """`careful()` if `needed`, else `quick()`. `careful` must be right for any data.

    Under `vmap` a `lax.cond` runs both sides. Here the whole batch takes one side together.
    """
    needed = any_in_batch(needed)
    return lax.cond(
        needed, lambda: vary_alike(careful(), needed)[0], lambda: vary_alike(quick(), needed)[0]
    )


@jax.custom_batching.custom_vmap
def any_in_batch(flags: Array) -> Array:
    """`flags.any()`, over the batch of any `vmap` as well."""
    return flags.any()


@any_in_batch.def_vmap
def _(size: int, batched: Any, flags: Array) -> tuple[Array, bool]:
    return any_in_batch(flags), False
