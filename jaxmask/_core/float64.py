"""Redoing in float64, with x64 off, what float32 turns out not to hold."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxmask._core.branching import only_if
from jaxmask._core.derivatives import custom_vjp
from jaxmask._core.dispatch import CHOICE
from jaxmask._core.gradients import by_autodiff, in_moving, spread, unmarked, with_gradient
from jaxmask._core.primitives import call_with_x64
from jaxmask._core.sharding import vary_alike
from jaxmask._core.trees import is_float, split_leaves

T = TypeVar("T")
Problem = TypeVar("Problem")


def in_float64(fn: Callable[[Problem], T], problem: Problem, like: T, *, narrow: bool = False) -> T:
    """`fn(problem)` with the floats widened, in the types of `like`. A TPU widens nothing.

    With `narrow`, the first leaf is left for `fn` to widen a slab at a time. A program reserves
    room for a branch whether it takes it or not.
    """
    results, structure = jax.tree.flatten(vary_alike(like, problem)[0])
    types, choice = tuple(map(jax.typeof, results)), CHOICE.value

    def call(problem: Problem) -> T:
        operands, rebuild = split_leaves(problem, lambda _: True)

        def run(operands: Any, has_float64: bool) -> list[Array]:
            if has_float64 and choice.platform != "tpu":
                wide = [x.astype(jnp.float64) if is_float(x) else x for x in operands[narrow:]]
                operands = [*operands[:narrow], *wide]
            with CHOICE(choice):
                wide = jax.tree.leaves(vary_alike(fn(rebuild(operands)), operands)[0])
            return [x.astype(each.dtype) for x, each in zip(wide, types, strict=True)]

        return structure.unflatten(call_with_x64(run, operands, types))

    def forward(marked: Any) -> tuple[T, Any]:
        problem, moves = unmarked(marked)
        # As a pytree's structure, the flags stay Python values.
        return rule(problem), (problem, [() if each else None for each in moves])

    def backward(saved: Any, cotangent: T) -> tuple[Problem]:
        problem, moves = saved[0], [each is not None for each in saved[1]]
        is_used = [not isinstance(each, SymbolicZero) for each in jax.tree.leaves(cotangent)]

        def used(problem: Problem) -> list[Array]:
            return split_leaves(fn(problem), is_used)[0]

        def pull_back(both: tuple[Problem, list[Array]]) -> list[Array]:
            return jax.vjp(*in_moving(used, both[0], moves))[1](both[1])[0]

        moving, cotangents = split_leaves(problem, moves)[0], split_leaves(cotangent, is_used)[0]
        gradients = in_float64(pull_back, (problem, cotangents), moving, narrow=narrow)
        return (spread(gradients, problem, moves),)

    # The backward pass is a call of this kind too, so derivatives of every order are wide.
    rule = custom_vjp(forward, backward, primal=call, symbolic_zeros=True)
    return rule(problem)


class Doubt(NamedTuple):
    """Whether rounding may have spoilt a value, and whether it may have spoilt its gradient."""

    value: Array
    gradient: Array


def quick_or_careful(
    quick: Callable[[Problem], tuple[Array, Doubt]] | None,
    careful: Callable[[Problem], Array],
    problem: Problem,
    *,
    narrow: bool = False,
) -> Array:
    """A scalar from `quick`, or from `careful` in float64 if `quick` says that it is in doubt.

    The gradient is made beside the value, so that one branch serves both, and the side that is not
    taken adds no `0 * NaN` to it. Without `quick`, there is no branch.
    """

    def both(problem: Problem, moves: list[bool]) -> tuple[Array, list[Array]]:
        floats, moving = split_leaves(problem, is_float)[0], split_leaves(problem, moves)[0]
        like = jnp.zeros((), floats[-1].dtype), moving
        wide = functools.partial(by_autodiff, careful, moves=moves)
        redo = functools.partial(in_float64, wide, problem, like, narrow=narrow)
        if quick is None:
            return redo()
        value, pullback, doubt = jax.vjp(*in_moving(quick, problem, moves), has_aux=True)
        doubtful = doubt.value | doubt.gradient if moving else doubt.value
        return only_if(doubtful, redo, lambda: (value, *pullback(jnp.ones_like(value))))

    return with_gradient(both, problem)
