"""Gradient accumulation that weights each micro-batch by how many terms it averaged."""

from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import DTypeLike

from jaxmask._core.checks import ArrayLike, as_int, as_scalar
from jaxmask._core.entry import from_host
from jaxmask._core.precision import nan_unless


class AccumulateState(NamedTuple):
    """The window so far, and the state of the wrapped optimizer."""

    micro_step: Array
    total_count: Array
    total_gradient: chex.ArrayTree
    inner_state: optax.OptState


def accumulate(
    optimizer: optax.GradientTransformation, every: int
) -> optax.GradientTransformationExtraArgs:
    """Step `optimizer` once per `every` micro-batches, with the gradient of the whole batch.

    That gradient is `sum(count * grads) / sum(count)`. Until a window ends the updates are zero.
    A window whose counts are all zero gives zero updates too, and leaves `optimizer`'s state alone.

    Args:
        optimizer: Any optax transformation. Its schedules count windows, not micro-batches.
        every: The number of micro-batches in a window.

    Returns:
        A transformation with `update(grads, state, params, count=count)`. `grads` is the gradient
        of a micro-batch's mean, and `count` is what `return_count=True` gave for it. Further
        keywords, which must be arrays, go to `optimizer`.

    Examples:
        >>> import optax
        >>> optimizer = jm.accumulate(optax.sgd(1.0), every=2)
        >>> state = optimizer.init(0.0)
        >>> first, state = optimizer.update(1.0, state, count=3)
        >>> second, state = optimizer.update(5.0, state, count=1)
        >>> print(first, second)
        0.0 -2.0
    """
    every = as_int("every", every, minimum=1)
    if not isinstance(optimizer, optax.GradientTransformation):
        raise TypeError(
            "`optimizer` must be an optax transformation such as `optax.adam(1e-3)`, "
            f"got {optimizer!r:.60}."
        )
    inner = optax.with_extra_args_support(optimizer)

    def init(params: optax.Params) -> AccumulateState:
        totals = jax.tree.map(lambda leaf: jnp.zeros_like(leaf, _sum_dtype(leaf)), params)
        count = jnp.zeros((), float)
        return AccumulateState(jnp.zeros((), jnp.int32), count, totals, inner.init(params))

    @jax.jit
    def update(
        updates: optax.Updates,
        state: AccumulateState,
        params: optax.Params | None = None,
        *,
        count: ArrayLike | None = None,
        **extra: Any,
    ) -> tuple[optax.Updates, AccumulateState]:
        if count is None:
            raise TypeError(
                "`count` is missing. Call `update(grads, state, params, count=count)` with the "
                "count that the loss gives under `return_count=True`."
            )
        state = _add(state, updates, as_scalar("count", count, state.total_count.dtype))
        like = updates if params is None else params

        def step() -> tuple[optax.Updates, optax.OptState]:
            mean = jax.tree.map(
                lambda total: total / state.total_count.astype(total.dtype), state.total_gradient
            )
            stepped = inner.update(
                optax.tree.cast_like(mean, like), state.inner_state, params, **extra
            )
            return optax.tree.cast_like(stepped, (like, state.inner_state))

        def wait() -> tuple[optax.Updates, optax.OptState]:
            return optax.tree.cast_like(optax.tree.zeros_like(updates), like), state.inner_state

        micro_step = (state.micro_step + 1) % every
        result, inner_state = lax.cond((micro_step == 0) & (state.total_count != 0), step, wait)
        return result, state._replace(micro_step=micro_step, inner_state=inner_state)

    def update_from_host(
        updates: Any, state: Any, params: Any = None, *, count: Any = None, **extra: Any
    ) -> Any:
        return update(updates, state, params, count=from_host("count", count), **extra)

    return optax.GradientTransformationExtraArgs(init, update_from_host)


def _add(state: AccumulateState, grads: optax.Updates, count: Array) -> AccumulateState:
    """Add a micro-batch. A window's first one replaces the totals, which saves clearing them."""
    count = nan_unless(count >= 0, count)

    def add(total: Array, term: Array) -> Array:
        return jnp.where(state.micro_step == 0, 0, total) + term

    def add_gradient(total: Array, gradient: Array) -> Array:
        # A mean of nothing has no weight, even where the caller's own 0 / 0 has made it NaN.
        gradient = jnp.where(count == 0, 0, gradient).astype(total.dtype)
        return add(total, count.astype(total.dtype) * gradient)

    return state._replace(
        total_count=add(state.total_count, count),
        total_gradient=jax.tree.map(add_gradient, state.total_gradient, grads),
    )


def _sum_dtype(leaf: ArrayLike) -> DTypeLike:
    dtype = jnp.result_type(leaf)
    return dtype if jnp.issubdtype(dtype, jnp.inexact) and dtype.itemsize >= 4 else jnp.float32
