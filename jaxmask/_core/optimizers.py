"""What a wrapper around any optax transformation has to know of its parameters."""

from collections.abc import Callable
from typing import Any

import optax


def as_optimizer(optimizer: Any) -> optax.GradientTransformationExtraArgs:
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            "`optimizer` must be an optax transformation such as `optax.adam(1e-3)`, "
            f"got {optimizer!r:.60}."
        )
    if isinstance(optimizer, optax.MultiSteps):
        optimizer = optimizer.gradient_transformation()
    return optax.with_extra_args_support(optimizer)


def differentiated(params: Any) -> Any:
    """The tree that gradients belong to. `optax.lookahead` keeps a second, slow copy beside it."""
    return params.fast if isinstance(params, optax.LookaheadParams) else params


def each_copy(fn: Callable[[Any], Any], params: Any) -> Any:
    """`fn` of parameters or their updates, or of both copies where `optax.lookahead` has two."""
    if isinstance(params, optax.LookaheadParams):
        return optax.LookaheadParams(*map(fn, params))
    return fn(params)
