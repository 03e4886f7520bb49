"""The softmax in plain `jax.numpy`."""

import jax.numpy as jnp
from jax import Array


def exp_of_nonpositive(x: Array) -> Array:
    return jnp.exp(x)


def softmax_mean(scores: Array, values: Array, axis: int, temperature: float = 1.0) -> Array:
    """The mean of `values` under `softmax(scores / temperature)`."""
    weights = exp_of_nonpositive((scores - scores.max(axis, keepdims=True)) / temperature)
    return (weights * values).sum(axis, keepdims=True) / weights.sum(axis, keepdims=True)
