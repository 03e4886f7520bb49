"""An optimizer that leaves some entries of its parameters alone."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxmask._core.optimizers import as_optimizer, differentiated, each_copy
from jaxmask._sparse.trainable import Mask, masks_for


def train_only(
    optimizer: optax.GradientTransformation, trainable: Any
) -> optax.GradientTransformationExtraArgs:
    """Make `optimizer` move only the trainable entries, of parameters that are kept whole.

    The optimizer sees zeros for the frozen entries of the gradient and of the parameters, even if
    they are NaN, and its update to them is dropped. A wholly frozen array has no state. Make this
    the outermost transformation: weight decay that is chained after it moves everything.

    Args:
        optimizer: Any optax transformation.
        trainable: A concrete pytree prefix of the parameters, of bools and element masks.

    Examples:
        >>> import optax
        >>> optimizer = jm.train_only(optax.adamw(0.1, weight_decay=0.1), [True, False])
        >>> params = jnp.ones(2)
        >>> updates, _ = optimizer.update(jnp.ones(2), optimizer.init(params), params)
        >>> print(optax.apply_updates(params, updates).round(2))
        [0.89 1.  ]
    """
    inner = as_optimizer(optimizer)

    def init(params: Any) -> Any:
        masks = masks_for(differentiated(params), trainable)
        return inner.init(each_copy(functools.partial(_hide, masks), params))

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        masks = masks_for(updates, trainable)
        # A line search gets the gradient again, and evaluates the loss at parameters of its own.
        if "grad" in extra:
            extra["grad"] = _hide(masks, extra["grad"])
        if value_fn := extra.get("value_fn"):
            extra["value_fn"] = _on_whole(value_fn, masks, differentiated(params))
        seen = None if params is None else each_copy(functools.partial(_hide, masks), params)
        moves, state = inner.update(_hide(masks, updates), state, seen, **extra)
        unchanged = jax.tree.map(_no_change, updates)
        return each_copy(lambda moves: _merge(masks, moves, unchanged), moves), state

    return optax.GradientTransformationExtraArgs(init, update)


def _hide(masks: Any, tree: Any) -> Any:
    def hide(mask: Mask, leaf: Any) -> Any:
        if isinstance(mask, np.ndarray):
            return jnp.where(mask, leaf, 0)
        return leaf if mask else optax.MaskedNode()

    return jax.tree.map(hide, masks, tree)


def _merge(masks: Any, trained: Any, frozen: Any) -> Any:
    def merge(mask: Mask, trained: Any, frozen: Any) -> Any:
        if isinstance(mask, np.ndarray):
            return jnp.where(mask, trained, jnp.asarray(frozen, trained.dtype))
        return trained if mask else frozen

    return jax.tree.map(merge, masks, trained, frozen)


def _on_whole(value_fn: Any, masks: Any, params: Any) -> Any:
    # optax reads the signature, to know which extra arguments the loss takes.
    @functools.wraps(value_fn)
    def value(trained: Any, *args: Any, **kwargs: Any) -> Any:
        return value_fn(_merge(masks, trained, params), *args, **kwargs)

    return value


def _no_change(gradient: Any) -> Any:
    """Minus zero, the one number whose addition changes no float: `-0.0 + 0.0` is `0.0`."""
    if jnp.result_type(gradient) == jax.dtypes.float0:
        return jnp.zeros(gradient.shape, bool)
    return -jnp.zeros_like(gradient)
