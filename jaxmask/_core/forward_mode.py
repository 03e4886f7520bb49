"""Forward-mode differentiation for functions that have only a hand-written backward pass."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxmask._core.trees import split_leaves

P = ParamSpec("P")
R = TypeVar("R")


def with_jvp(fn: Callable[P, R]) -> Callable[P, R]:
    """Give `fn` back `jax.jvp` and `jax.jacfwd`, which a `jax.custom_vjp` inside it takes away.

    A pullback is linear, and its transpose is the forward derivative, so nothing is derived twice.

    Args:
        fn: Any function that `jax.vjp` can differentiate. Whatever needs a derivative must be one
            of its arguments, not something it closes over.

    Examples:
        >>> x, direction = jnp.array([0.0, 2.0, 4.0]), jnp.ones(3)
        >>> value, slope = jax.jvp(jm.with_jvp(jm.nonzero_mean), (x,), (direction,))
        >>> print(value, slope)
        3.0 1.5
    """

    @functools.wraps(fn)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        arrays, rebuild = split_leaves((args, kwargs), lambda leaf: isinstance(leaf, jax.Array))

        def of_arrays(arrays: list[jax.Array]) -> R:
            args, kwargs = rebuild(arrays)
            return fn(*args, **kwargs)

        def push_forward(primals: tuple[Any], tangents: tuple[Any]) -> tuple[R, R]:
            result, pullback = jax.vjp(of_arrays, *primals)
            _, transposed = jax.vjp(pullback, jax.tree.map(_zero_cotangent, result))
            return result, transposed(tangents)[0]

        differentiable = jax.custom_jvp(of_arrays)
        differentiable.defjvp(push_forward)
        return differentiable(arrays)

    return call


def _zero_cotangent(leaf: jax.Array) -> jax.Array | np.ndarray:
    if jnp.issubdtype(leaf.dtype, jnp.inexact):
        return jnp.zeros_like(leaf)
    return np.zeros(leaf.shape, jax.dtypes.float0)
