import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array

from jaxmask._ops.examples import Example
from jaxmask._ops.loops import Loop, nested_loops, reference


def _collatz(loops: Callable[..., Any], start: Array) -> tuple[Array, ...]:
    """Halve while the number is even, and then triple it and add one, twenty times over."""
    halve = Loop(lambda state: state[0] % 2 == 0, lambda state: (state[0] // 2, state[1]))
    triple = Loop(lambda state: state[1] < 20, lambda state: (3 * state[0] + 1, state[1] + 1))
    return loops(triple, halve, (start, 0 * start))


EXAMPLES = [
    Example(
        nested_loops,
        "twenty steps, each after a few inner ones",
        functools.partial(_collatz, nested_loops),
        functools.partial(_collatz, reference.nested_loops),
        lambda *_: (np.int32(27),),
        differentiable=False,
    )
]
