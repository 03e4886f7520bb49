"""A GPU waits for the host at each test of a loop's condition, so several steps share one test.

Each of them is computed whether it is due or not, and is then kept or dropped. That pays while
the arrays are so small that a step costs only its launches.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmask._ops.loops import reference
from jaxmask._ops.loops.reference import Loop, State
from jaxmask._ops.tuning import Accelerator


def nested_loops(outer: Loop, inner: Loop, state: State) -> State:
    """The inner loop's steps must leave the outer loop's condition as it is."""
    if sum(leaf.size for leaf in jax.tree.leaves(state)) > Accelerator.SMALL_STATE:
        return reference.nested_loops(outer, inner, state)

    def tick(_: Any, state: State) -> State:
        state = _where(outer.goes_on(state) & inner.goes_on(state), inner.step, state)
        return _where(outer.goes_on(state) & ~inner.goes_on(state), outer.step, state)

    ticks = Accelerator.STEPS_PER_TEST
    return lax.while_loop(outer.goes_on, lambda state: lax.fori_loop(0, ticks, tick, state), state)


def _where(is_due: Array, step: Callable[[State], State], state: State) -> State:
    return jax.tree.map(lambda new, old: jnp.where(is_due, new, old), step(state), state)
