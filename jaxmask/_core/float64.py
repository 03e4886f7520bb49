"""Redoing in float64, with x64 off, what float32 turns out not to hold."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from jaxmask._core.branching import only_if
from jaxmask._core.derivatives import custom_vjp
from jaxmask._core.dispatch import CHOICE
from jaxmask._core.primitives import call_with_x64
from jaxmask._core.sharding import vary_alike
from jaxmask._core.trees import is_float, split_leaves

T = TypeVar("T")
Problem = TypeVar("Problem")


def in_float64(fn: Callable[[Problem], T], problem: Problem, like: T) -> T:
    """`fn(problem)` with the floats widened, in the types of `like`. A TPU widens nothing."""
    results, structure = jax.tree.flatten(vary_alike(like, problem)[0])
    types, choice = tuple(map(jax.typeof, results)), CHOICE.value

    def call(problem: Problem) -> T:
        operands, rebuild = split_leaves(problem, lambda _: True)

        def run(operands: Any, has_float64: bool) -> list[Array]:
            if has_float64 and choice.platform != "tpu":
                operands = [x.astype(jnp.float64) if is_float(x) else x for x in operands]
            with CHOICE(choice):
                wide = jax.tree.leaves(vary_alike(fn(rebuild(operands)), operands)[0])
            return [x.astype(each.dtype) for x, each in zip(wide, types, strict=True)]

        return structure.unflatten(call_with_x64(run, operands, types))

    def backward(problem: Problem, cotangent: T) -> tuple[Problem]:
        def pull_back(both: tuple[Problem, T]) -> list[Array]:
            floats, with_floats = split_leaves(both[0], is_float)
            return jax.vjp(lambda floats: fn(with_floats(floats)), floats)[1](both[1])[0]

        floats = split_leaves(problem, is_float)[0]
        gradients = in_float64(pull_back, (problem, cotangent), floats)
        return (_spread(gradients, problem, map(is_float, jax.tree.leaves(problem))),)

    # The backward pass is a call of this kind too, so derivatives of every order are wide.
    rule = custom_vjp(lambda problem: (rule(problem), problem), backward, primal=call)
    return rule(problem)


class Doubt(NamedTuple):
    """Whether rounding may have spoilt a value, and whether it may have spoilt its gradient."""

    value: Array
    gradient: Array


def quick_or_careful(
    quick: Callable[[Problem], tuple[Array, Doubt]] | None,
    careful: Callable[[Problem], Array],
    problem: Problem,
) -> Array:
    """A scalar from `quick`, or from `careful` in float64 if `quick` says that it is in doubt.

    The gradient is made beside the value, so that one branch serves both, and the side that is not
    taken adds no `0 * NaN` to it. Without `quick`, there is no branch.
    """
    return _quick_or_careful(quick, careful, problem)


def _value_and_gradient(
    quick: Any, careful: Any, problem: Any, moves: list[bool]
) -> tuple[Array, list[Array]]:
    def in_moving(fn: Callable[[Any], Any], problem: Any) -> tuple[Callable[..., Any], list[Array]]:
        moving, rebuild = split_leaves(problem, moves)
        return lambda moving: fn(rebuild(moving)), moving

    def wide(problem: Any) -> tuple[Array, list[Array]]:
        fn, moving = in_moving(careful, problem)
        return jax.value_and_grad(fn)(moving)

    fn, moving = in_moving(quick, problem)
    zero = jnp.zeros((), split_leaves(problem, is_float)[0][0].dtype)
    redo = functools.partial(in_float64, wide, problem, (zero, moving))
    if quick is None:
        return redo()
    value, pullback, doubt = jax.vjp(fn, moving, has_aux=True)
    doubtful = doubt.value | doubt.gradient if moving else doubt.value
    return only_if(doubtful, redo, lambda: (value, *pullback(jnp.ones_like(value))))


def _value(quick: Any, careful: Any, problem: Any) -> Array:
    return _value_and_gradient(quick, careful, problem, [False] * len(jax.tree.leaves(problem)))[0]


def _forward(quick: Any, careful: Any, marked: Any) -> tuple[Array, Any]:
    leaves: list[CustomVJPPrimal] = jax.tree.leaves(marked)
    moves = [leaf.perturbed and is_float(leaf.value) for leaf in leaves]
    problem = jax.tree.map(lambda leaf: leaf.value, marked)
    value, gradients = _value_and_gradient(quick, careful, problem, moves)
    return value, _spread(gradients, problem, moves)


def _backward(quick: Any, careful: Any, gradient: Any, cotangent: Array) -> tuple[Any]:
    if isinstance(cotangent, SymbolicZero):
        return (None,)
    return (jax.tree.map(lambda each: cotangent * each, gradient),)


_quick_or_careful = custom_vjp(_forward, _backward, primal=_value, static=2, symbolic_zeros=True)


def _spread(gradients: list[Array], problem: Problem, has_gradient: Any) -> Problem:
    """A tree like `problem`, with `None` for each leaf that has no gradient."""
    remaining = iter(gradients)
    leaves = [next(remaining) if each else None for each in has_gradient]
    return jax.tree.structure(problem).unflatten(leaves)
