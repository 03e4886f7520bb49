"""Hand-written backward passes that serve forward mode too, and errors where a derivative ends."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from jaxmask._core.primitives import pushforward, unknown_tangent
from jaxmask._core.sharding import vary_alike
from jaxmask._core.trees import is_array, is_float, of_arrays, split_leaves

P = ParamSpec("P")
R = TypeVar("R")


def with_jvp(fn: Callable[P, R]) -> Callable[P, R]:
    """Give `fn` back `jax.jvp` and `jax.jacfwd`, which a `jax.custom_vjp` inside it takes away.

    A pullback is linear, and its transpose is the forward derivative, so nothing is derived twice.
    The gradient stays as it was. jaxmask's own functions have this built in.

    Args:
        fn: Any function that `jax.vjp` can differentiate. Whatever needs a derivative must be one
            of its arguments, not something it closes over.

    Examples:
        >>> square = jax.custom_vjp(jnp.square)
        >>> square.defvjp(lambda x: (x * x, x), lambda x, cotangent: (2 * x * cotangent,))
        >>> print(*jax.jvp(jm.with_jvp(square), (3.0,), (1.0,)))
        9.0 6.0
    """

    @functools.wraps(fn)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        flat, arrays = of_arrays(fn, args, kwargs)
        both_modes = jax.custom_jvp(flat)
        both_modes.defjvp(functools.partial(_jvp_from_vjp, flat), symbolic_zeros=True)
        return both_modes(*arrays)

    return call


def _jvp_from_vjp(fn: Callable[..., R], primals: Any, tangents: Any) -> tuple[R, R]:
    moves = [not isinstance(each, SymbolicZero) and is_float(each) for each in tangents]
    moving, with_moving = split_leaves(primals, moves)
    result, pullback = jax.vjp(lambda moving: fn(*with_moving(moving)), moving)
    residuals, closure = jax.tree.flatten(pullback)
    floats, _ = split_leaves(result, is_float)
    _, with_floats = split_leaves(zero_from_primal(result), map(is_float, jax.tree.leaves(result)))

    def pull_back(residuals: Any, cotangents: Any) -> Any:
        return closure.unflatten(residuals)(with_floats(cotangents))[0]

    directions, _ = split_leaves(tangents, moves)
    return result, with_floats(pushforward(pull_back, residuals, directions, like=floats))


def custom_vjp(
    forward: Callable[..., tuple[R, Any]],
    backward: Callable[..., tuple[Any, ...]],
    *,
    primal: Callable[..., R] | None = None,
    static: int = 0,
    symbolic_zeros: bool = False,
) -> Callable[..., R]:
    """A `jax.custom_vjp` that also works in forward mode and inside `shard_map`.

    Args:
        forward: Gives the result and the residuals. Second derivatives differentiate it.
        backward: As in `jax.custom_vjp`. It must be linear in the cotangents, zeros included.
        primal: Gives the result alone; by default `forward` does.
        static: How many of the leading arguments are options, not arrays.
        symbolic_zeros: As in `jax.custom_vjp`.
    """
    rule = jax.custom_vjp(
        primal or (lambda *args: forward(*args)[0]), nondiff_argnums=tuple(range(static))
    )
    rule.defvjp(forward, backward, symbolic_zeros=symbolic_zeros)

    def call(*args: Any) -> R:
        arrays = jax.tree.map(lambda x: x if is_array(x) else jnp.asarray(x), args[static:])
        return with_jvp(functools.partial(rule, *args[:static]))(*vary_alike(*arrays))

    return call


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


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def zero_without_derivative(cause: Array, message: str) -> Array:
    """Add this to a result that moves with `cause` in a way that is not known."""
    return jnp.zeros_like(cause)


@zero_without_derivative.defjvp
def _(message: str, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return jnp.zeros_like(*primals), unknown_tangent(*tangents, message)
