"""Choosing how many problems share a call: all those of a `vmap`, or as many as memory likes."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

T = TypeVar("T")
Problem = TypeVar("Problem")
_BATCH_ENTRIES = 2**22


def in_batches(fn: Callable[[Any], T], problems: Any, *, entries: int) -> T:
    """`fn(problems)`, for few enough at a time, given how many numbers each one holds meanwhile.

    The batches are equal, the last filled up with repeats, so that `fn` is compiled once.
    """
    count = len(jax.tree.leaves(problems)[0])
    batches = math.ceil(count / max(_BATCH_ENTRIES // entries, 1))
    if batches <= 1:
        return fn(problems)
    rows = jnp.arange(batches * math.ceil(count / batches)).reshape(batches, -1) % count
    results = lax.map(jax.checkpoint(fn), jax.tree.map(lambda x: x[rows], problems))
    return jax.tree.map(lambda x: lax.collapse(x, 0, 2)[:count], results)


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
