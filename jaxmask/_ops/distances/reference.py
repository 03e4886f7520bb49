"""The metrics in plain `jax.numpy`."""

from typing import Literal, get_args

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxmask._core.precision import absolute, safe_sqrt

Metric = Literal["euclidean", "sqeuclidean", "manhattan", "cosine"]
METRICS = get_args(Metric)


def distances(
    x: Float[Array, "n d"], y: Float[Array, "m d"], metric: Metric, weights: Float[Array, " d"]
) -> Float[Array, "n m"]:
    x, y, weights = x[:, None], y[None], weights[None, None]
    if metric == "cosine":
        squares = (weights * x * x).sum(-1) * (weights * y * y).sum(-1)
        return 1 - (weights * x * y).sum(-1) / jnp.sqrt(squares)
    if metric == "manhattan":
        return (weights * absolute(x - y)).sum(-1)
    squares = (weights * (x - y) ** 2).sum(-1)
    return squares if metric == "sqeuclidean" else safe_sqrt(squares)
