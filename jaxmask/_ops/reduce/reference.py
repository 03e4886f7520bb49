"""The reductions in plain `jax.numpy`. The reduced axes stay, with size 1."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Arrays = tuple[Array, ...]
Axes = tuple[int, ...]

# Terms times this add up without overflow, however many there are.
SHRINK = 2.0**-52


def sums(terms: Arrays, axes: Axes, *, costly: bool = False) -> Arrays:
    """Sum arrays of one shape in the first one's dtype. A boolean term is counted.

    `costly` says that the terms take an exponential or the like to compute.
    """
    return tuple(jnp.expand_dims(term.sum(axes, terms[0].dtype), axes) for term in terms)


def shrunk_sum(total: Array, terms: Callable[[], Array], axes: Axes) -> Array:
    """The sum of `terms() * SHRINK`, for where their plain sum `total` has overflowed."""
    return (terms() * SHRINK).sum(axes, keepdims=True)


def lowest(arrays: Arrays, axes: Axes, *, break_ties: bool) -> Arrays:
    """Each array where the first is lowest. `break_ties` then prefers the lowest second."""
    combine = functools.partial(lower, break_ties=break_ties)
    results = lax.reduce(arrays, nothing_lower(arrays), combine, axes)
    return tuple(jnp.expand_dims(each, axes) for each in results)


def lower(a: Arrays, b: Arrays, *, break_ties: bool) -> Arrays:
    wins = b[0] < a[0]
    if break_ties:
        wins |= (b[0] == a[0]) & (b[1] < a[1])
    return tuple(jnp.where(wins, new, old) for old, new in zip(a, b, strict=True))


def nothing_lower(arrays: Arrays) -> tuple[np.ndarray, ...]:
    return np.array(np.inf, arrays[0].dtype), *(np.zeros((), each.dtype) for each in arrays[1:])


def sum_over(term: Callable[..., Array], *operands: Array) -> Array:
    """The sum over `k` of `term(*(operand[k] for operand in operands))`."""
    return jax.vmap(term)(*operands).sum(0)
