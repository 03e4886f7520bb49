"""Gradient accumulation that weights each micro-batch by how many terms it averaged."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import DTypeLike

from jaxmask._core.checks import ArrayLike, as_int, as_scalar
from jaxmask._core.entry import from_host
from jaxmask._core.optimizers import as_optimizer, differentiated
from jaxmask._core.precision import nan_unless
from jaxmask._core.primitives import is_traced
from jaxmask._core.trees import is_float


def _has_stepped(state: State) -> Array:
    """Whether the update that gave this state closed a window, and called the optimizer."""
    return (state.micro_step == 0) & (state.total_count != 0)


# An option that needs a field has a class of its own, so that stored states keep their leaves.


class AccumulateState(NamedTuple):
    """The window so far, and the state of the wrapped optimizer."""

    micro_step: Array
    total_count: Array
    total_gradient: chex.ArrayTree
    inner_state: optax.OptState

    @property
    def has_stepped(self) -> Array:
        return _has_stepped(self)


class AveragingState(NamedTuple):
    """The state under `average=`, which has a total for each keyword as well."""

    micro_step: Array
    total_count: Array
    total_gradient: chex.ArrayTree
    inner_state: optax.OptState
    total_keywords: dict[str, Array]

    @property
    def has_stepped(self) -> Array:
        return _has_stepped(self)


class ScheduledState(NamedTuple):
    """The state under a schedule for `every`, which has the window's number as well."""

    micro_step: Array
    total_count: Array
    total_gradient: chex.ArrayTree
    inner_state: optax.OptState
    total_keywords: dict[str, Array]
    window: Array

    @property
    def has_stepped(self) -> Array:
        return _has_stepped(self)


State = AccumulateState | AveragingState | ScheduledState


def accumulate(
    optimizer: optax.GradientTransformation,
    every: int | Callable[[Array], ArrayLike],
    *,
    average: Sequence[str] = (),
) -> optax.GradientTransformationExtraArgs:
    """Step `optimizer` once per `every` micro-batches, with the gradient of the whole batch.

    That gradient is `sum(count * grads) / sum(count)`. Until a window ends the updates are zero.
    A window whose counts are all zero gives zero updates too, and leaves `optimizer`'s state alone.

    Args:
        optimizer: Any optax transformation. Its schedules count windows, not micro-batches.
        every: The number of micro-batches in a window, or a schedule that gives it from the
            window's number. That starts at 0, and counts empty windows too.
        average: The scalar keywords, such as `"value"`, that reach `optimizer` as the window's
            count-weighted mean.

    Returns:
        A transformation with `update(grads, state, params, count=count, last=False)`. `grads` is
        the gradient of a micro-batch's mean, and `count` is what `return_count=True` gave for it.
        `last`, which may be traced, closes the window early. Further keywords go to `optimizer` as
        the window's last micro-batch has them, but `grad` is the window's gradient, and a `value`
        must be named in `average`. The new state's `has_stepped` says whether `optimizer` ran.

    Examples:
        >>> import optax
        >>> optimizer = jm.accumulate(optax.sgd(1.0), every=2)
        >>> state = optimizer.init(0.0)
        >>> first, state = optimizer.update(1.0, state, count=3)
        >>> second, state = optimizer.update(5.0, state, count=1)
        >>> print(first, second, state.has_stepped)
        0.0 -2.0 True
    """
    every = every if callable(every) else as_int("every", every, minimum=1)
    inner = as_optimizer(optimizer)
    average = (average,) if isinstance(average, str) else tuple(average)

    def init(params: optax.Params) -> State:
        totals = jax.tree.map(lambda x: jnp.zeros_like(x, _sum_dtype(x)), differentiated(params))
        fields = jnp.zeros((), jnp.int32), jnp.zeros((), float), totals, inner.init(params)
        keywords = {name: jnp.zeros((), float) for name in average}
        if callable(every):
            return ScheduledState(*fields, keywords, jnp.zeros((), jnp.int32))
        return AveragingState(*fields, keywords) if average else AccumulateState(*fields)

    def update(
        updates: Any,
        state: Any,
        params: Any = None,
        *,
        count: Any = None,
        last: Any = False,
        **keywords: Any,
    ) -> tuple[optax.Updates, State]:
        _check_keywords(count, keywords, average)
        averaged = {name: from_host(name, keywords[name]) for name in average}
        length = every(state.window) if callable(every) else every
        scalars = from_host("count", count), length, from_host("last", last)
        window, is_due = _add(state._replace(inner_state=()), updates, averaged, *scalars)
        like = updates if params is None else params

        def step() -> tuple[optax.Updates, optax.OptState]:
            gradient, means = _means(window)
            gradient = _cast_like(gradient, differentiated(like))
            extra = keywords | means | ({"grad": gradient} if "grad" in keywords else {})
            stepped = inner.update(gradient, state.inner_state, params, **extra)
            return _cast_like(stepped, (like, state.inner_state))

        def wait() -> tuple[optax.Updates, optax.OptState]:
            return optax.tree.zeros_like(like), state.inner_state

        # Outside `jit`, a `cond` would be compiled on every call, and a cached one could go stale.
        if is_traced(is_due):
            result, inner_state = lax.cond(is_due, step, wait)
        else:
            result, inner_state = step() if is_due else wait()
        return result, window._replace(inner_state=inner_state)

    return optax.GradientTransformationExtraArgs(init, update)


def _check_keywords(count: Any, keywords: dict[str, Any], average: tuple[str, ...]) -> None:
    if count is None:
        raise TypeError(
            "`count` is missing. Call `update(grads, state, params, count=count)` with the "
            "count that the loss gives under `return_count=True`."
        )
    if "value" in keywords and "value" not in average:
        raise TypeError(
            "`value=` would reach the optimizer from the window's last micro-batch alone. "
            'Use `accumulate(optimizer, every, average=("value",))` to pass the window\'s mean.'
        )
    if missing := [name for name in average if name not in keywords]:
        raise TypeError(f"`average` names {missing}, so pass that to every call of `update`.")


@jax.jit
def _add(
    state: State,
    grads: optax.Updates,
    averaged: dict[str, Any],
    count: ArrayLike,
    length: ArrayLike,
    last: ArrayLike,
) -> tuple[State, Array]:
    """Add a micro-batch, and say whether to step. A window's first one replaces the totals."""
    count = as_scalar("count", count, state.total_count.dtype)
    # A schedule gives floats, and 3.0000002 means 3.
    length = jnp.round(as_scalar("every", length, jnp.float32))
    is_full = ~((state.micro_step + 1).astype(jnp.float32) < length)
    closes = is_full | (as_scalar("last", last, jnp.float32) != 0)
    weight = nan_unless((count >= 0) & (length >= 1), count)

    def add(total: Array, mean: Array) -> Array:
        # A mean of nothing has no weight, even where the caller's own 0 / 0 has made it NaN.
        mean = jnp.where(weight == 0, 0, mean).astype(total.dtype)
        return jnp.where(state.micro_step == 0, 0, total) + weight.astype(total.dtype) * mean

    new = state._replace(
        micro_step=jnp.where(closes, 0, state.micro_step + 1),
        total_count=add(state.total_count, jnp.ones_like(weight)),
        total_gradient=jax.tree.map(add, state.total_gradient, grads),
    )
    if not isinstance(new, AccumulateState):
        scalars = {name: as_scalar(name, each, weight.dtype) for name, each in averaged.items()}
        new = new._replace(total_keywords=jax.tree.map(add, new.total_keywords, scalars))
    if isinstance(new, ScheduledState):
        new = new._replace(window=new.window + closes.astype(jnp.int32))
    return new, new.has_stepped


@jax.jit
def _means(state: State) -> tuple[optax.Updates, dict[str, Array]]:
    totals = (
        state.total_gradient,
        {} if isinstance(state, AccumulateState) else state.total_keywords,
    )
    return jax.tree.map(lambda total: total / state.total_count.astype(total.dtype), totals)


def _cast_like(tree: Any, like: Any) -> Any:
    def cast(leaf: Any, old: Any) -> Any:
        return jnp.asarray(leaf, jnp.result_type(old)) if is_float(leaf) else leaf

    return jax.tree.map(cast, tree, like)


def _sum_dtype(leaf: ArrayLike) -> DTypeLike:
    dtype = jnp.result_type(leaf)
    return dtype if jnp.issubdtype(dtype, jnp.inexact) and dtype.itemsize >= 4 else jnp.float32
