from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxmask._ops.examples import Example, normal
from jaxmask._ops.reduce import reference, rule


def _sums_of(sums: Callable[..., Any], axes: tuple[int, ...]) -> Callable[..., Any]:
    return lambda x: sums((jnp.maximum(x, 0), x > 0), axes)


def _lowest_of(lowest: Callable[..., Any], axis: int) -> Callable[..., Any]:
    def call(x: Array) -> Any:
        index = jnp.expand_dims(jnp.arange(x.shape[axis]), 1 - axis)
        return lowest((x, jnp.broadcast_to(index, x.shape)), (axis,), break_ties=True)

    return call


def _shrunk_of(shrunk_sum: Callable[..., Any]) -> Callable[..., Any]:
    def call(x: Array, kept: Array) -> Any:
        def terms() -> Array:
            return jnp.where(kept, x, 0)

        total, _ = rule.sums((terms(), kept), (0,))
        return total, shrunk_sum(total, terms, (0,))

    return call


EXAMPLES = [
    *(
        Example(
            rule.SUMS,
            f"total and count over axes {axes}",
            _sums_of(rule.sums, axes),
            _sums_of(reference.sums, axes),
            lambda rng, size: (normal(rng, 1001 * size, 1030),),
        )
        for axes in ((0, 1), (0,))
    ),
    *(
        Example(
            rule.LOWEST,
            f"argmin over axis {axis}, with ties",
            _lowest_of(rule.LOWEST, axis),
            _lowest_of(reference.lowest, axis),
            lambda rng, size: (normal(rng, 1001 * size, 1030).round(1),),
            differentiable=False,
        )
        for axis in (0, 1)
    ),
    Example(
        rule.shrunk_sum,
        "beside a masked total",
        _shrunk_of(rule.shrunk_sum),
        _shrunk_of(reference.shrunk_sum),
        lambda rng, size: (normal(rng, size * 2**20) + 1, rng.random(size * 2**20) < 0.8),
        differentiable=False,
    ),
]
