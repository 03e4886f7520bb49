"""Before each step of the outer loop, the inner one runs to its end."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from jax import Array, lax

State = TypeVar("State")


class Loop(NamedTuple):
    goes_on: Callable[[Any], Array]
    step: Callable[[Any], Any]


def nested_loops(outer: Loop, inner: Loop, state: State) -> State:
    return lax.while_loop(
        outer.goes_on, lambda state: outer.step(lax.while_loop(*inner, state)), state
    )
