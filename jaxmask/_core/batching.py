"""Many tiny problems in one call, for code that lays them out better than `vmap` would."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

T = TypeVar("T")
Problem = TypeVar("Problem")


def as_batch(fn: Callable[[Problem], T], problem: Problem) -> T:
    """Solve one problem with `fn`, whose arrays all have a first axis that counts problems.

    The axis of any `vmap` joins that one. There is no reverse mode.
    """
    results = _absorbing_vmap(fn)(jax.tree.map(lambda x: x[None], problem))
    return jax.tree.map(lambda x: x[0], results)


def _absorbing_vmap(fn: Callable[[Problem], T]) -> Callable[[Problem], T]:
    solve = jax.custom_batching.custom_vmap(fn)

    @solve.def_vmap
    def _(size: int, batched: Any, problem: Problem) -> tuple[T, Any]:
        count = jax.tree.leaves(problem)[0].shape[jax.tree.leaves(batched)[0]]
        results = solve(jax.tree.map(functools.partial(_joined, size), problem, *batched))
        results = jax.tree.map(lambda x: x.reshape(size, count, *x.shape[1:]), results)
        return results, jax.tree.map(lambda _: True, results)

    return solve


def _joined(size: int, x: Array, is_batched: bool) -> Array:
    return lax.collapse(x if is_batched else jnp.broadcast_to(x, (size, *x.shape)), 0, 2)
