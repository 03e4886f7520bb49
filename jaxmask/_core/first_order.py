"""A clear error where a second derivative would be wrong."""

from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import jax

R = TypeVar("R")


def first_order_only(name: str, forward: Callable[..., R]) -> Callable[..., R]:
    """Guard a step of a `custom_vjp`'s forward pass, which only a second derivative would enter."""

    def refuse(primals: Any, tangents: Any) -> NoReturn:
        raise TypeError(
            f"`{name}` has no second derivative. Differentiate it once, or wrap its gradient in "
            "`jax.lax.stop_gradient`."
        )

    guarded = jax.custom_jvp(forward)
    guarded.defjvp(refuse)
    return guarded
