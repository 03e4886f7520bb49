"""Scalar functions whose gradient is made beside their value, so that one branch serves both."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
from jax import Array
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from jaxmask._core.derivatives import custom_vjp
from jaxmask._core.trees import is_float, split_leaves

Problem = TypeVar("Problem")
# From a problem, and which of its leaves move, to the value and its gradient in those leaves.
ValueAndGradient = Callable[[Any, list[bool]], tuple[Array, list[Array]]]


def with_gradient(both: ValueAndGradient, problem: Any) -> Array:
    """The value that `both` gives. Second derivatives differentiate `both`."""
    return _with_gradient(both, problem)


def in_moving(
    fn: Callable[[Problem], Any], problem: Problem, moves: list[bool]
) -> tuple[Callable[[list[Array]], Any], list[Array]]:
    """`fn` as a function of the leaves that move, and those leaves."""
    moving, rebuild = split_leaves(problem, moves)
    return lambda moving: fn(rebuild(moving)), moving


def by_autodiff(fn: Callable[[Any], Array], problem: Any, moves: list[bool]) -> Any:
    of_moving, moving = in_moving(fn, problem, moves)
    return jax.value_and_grad(of_moving)(moving)


def curved_like(fn: Callable[[Any], Array], both: ValueAndGradient) -> ValueAndGradient:
    """`both`, which is a quicker way to `fn` and its gradient, with the derivatives of `fn`."""

    def curved(problem: Any, moves: list[bool]) -> tuple[Array, list[Array]]:
        def jvp(primals: Any, tangents: Any) -> Any:
            turning = [
                is_float(each) and not isinstance(each, SymbolicZero)
                for each in jax.tree.leaves(tangents)
            ]
            slow = functools.partial(by_autodiff, fn, moves=moves)
            slow, moving = in_moving(slow, primals[0], turning)
            return jax.jvp(slow, (moving,), (split_leaves(tangents, turning)[0],))

        rule = jax.custom_jvp(lambda problem: both(problem, moves))
        rule.defjvp(jvp, symbolic_zeros=True)
        return rule(problem)

    return curved


def unmarked(marked: Any) -> tuple[Any, list[bool]]:
    """The problem that a forward pass with symbolic zeros is given, and which leaves move."""
    leaves: list[CustomVJPPrimal] = jax.tree.leaves(marked)
    moves = [leaf.perturbed and is_float(leaf.value) for leaf in leaves]
    return jax.tree.map(lambda leaf: leaf.value, marked), moves


def spread(gradients: list[Array], problem: Problem, has_gradient: Iterable[bool]) -> Problem:
    """A tree like `problem`, with `None` for each leaf that has no gradient."""
    remaining = iter(gradients)
    leaves = [next(remaining) if each else None for each in has_gradient]
    return jax.tree.structure(problem).unflatten(leaves)


def _value(both: ValueAndGradient, problem: Any) -> Array:
    return both(problem, [False] * len(jax.tree.leaves(problem)))[0]


def _forward(both: ValueAndGradient, marked: Any) -> tuple[Array, Any]:
    problem, moves = unmarked(marked)
    value, gradients = both(problem, moves)
    return value, spread(gradients, problem, moves)


def _backward(both: ValueAndGradient, gradient: Any, cotangent: Array) -> tuple[Any]:
    if isinstance(cotangent, SymbolicZero):
        return (None,)
    return (jax.tree.map(lambda each: cotangent.astype(each.dtype) * each, gradient),)


_with_gradient = custom_vjp(_forward, _backward, primal=_value, static=1, symbolic_zeros=True)
