"""The rate-distortion problem as a loss to train on."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmask._core.checks import ArrayLike, as_float, as_scalar
from jaxmask._core.entry import jitted
from jaxmask._core.precision import nan_unless
from jaxmask._information.arguments import as_distribution, source_and_matrices, units_per_nat
from jaxmask._information.measures import Matrix, Source, least_and_excess
from jaxmask._information.softmax_channel import softmax_channel


@jitted()
def rate_distortion_loss(
    source: ArrayLike,
    logits: ArrayLike,
    distortion: ArrayLike,
    max_distortion: ArrayLike,
    *,
    alpha: ArrayLike | None = None,
    base: ArrayLike = 2.0,
) -> Array:
    """`I(X;Y) + alpha * max(E[d] - max_distortion, 0)` for the channel `softmax(logits)`.

    With the default `alpha`, its minimum is the rate-distortion function `R(max_distortion)`.

    Args:
        source: `p(x)`, of shape (n,).
        logits: The channel's logits, of shape (n, m). `-inf` gives a pair probability 0.
        distortion: `d(x, y)`, of shape (n, m). `+inf` forbids a pair, whatever its logit.
        max_distortion: The limit `D` on `E[d]`. With shape (n,) it limits each `E[d | x]`, and the
            hinges are weighted by `p(x)`.
        alpha: The price of excess distortion. Below the slope `|R'(D)|`, training settles on a
            channel that breaks the limit. The default is a bound on that slope,
            `H(X) / (D - D_min)`, and is a constant to the gradient.
        base: The base of the logarithm: 2 for bits, `math.e` for nats.

    Examples:
        >>> logits, hamming = jnp.log(jnp.array([[0.9, 0.1], [0.1, 0.9]])), 1 - jnp.eye(2)
        >>> print(f"{jm.rate_distortion_loss([0.5, 0.5], logits, hamming, 0.1):.4f}")
        0.5310
    """
    source, logits, distortion = source_and_matrices(source, logits=logits, distortion=distortion)
    source, valid = as_distribution(source)
    limit = as_float("max_distortion", max_distortion, source.dtype)
    if limit.shape not in ((), source.shape):
        raise ValueError(
            f"`max_distortion` must be a scalar or have one limit per source symbol, shape "
            f"{source.shape}; got {limit.shape}. Use `jax.vmap` for several limits."
        )
    unit = units_per_nat(base, source)
    if alpha is None:
        alpha = lax.stop_gradient(_slope_bound(source, distortion, limit) * unit)
    alpha = as_scalar("alpha", alpha, source.dtype)

    nats, by_symbol = softmax_channel(source, logits, distortion)
    overshoot = by_symbol - _finite(limit)
    if limit.ndim:
        penalty = (source * jax.nn.relu(overshoot)).sum()
    else:
        penalty = jax.nn.relu((source * overshoot).sum())
    loss = nats * unit + alpha * penalty
    return nan_unless(valid & (alpha >= 0), loss)


def _slope_bound(source: Source, distortion: Matrix, limit: Array) -> Array:
    """`R` is convex and falls by at most `H(X)`, so past a slack `s` its slope is below `H / s`."""
    occurs = source > 0
    entropy = -(source * jnp.log(jnp.where(occurs, source, 1))).sum()
    least, excess = least_and_excess(distortion)
    slack = source * jnp.where(occurs, _finite(limit) - least, 0)
    slack = jnp.where(occurs, slack, jnp.inf).min() if limit.ndim else slack.sum()

    # With no slack the slope is infinite. A slack within rounding of zero stands in.
    spread = jnp.where(excess == jnp.inf, 0, excess).max()
    rounding = jnp.finfo(source.dtype).eps * jnp.where(spread > 0, spread, 1)
    # A source with one symbol has slope 0, and any price will do except 0.
    return jnp.where(entropy > 0, entropy, 1) / jnp.where(slack > 0, slack, rounding)


def _finite(limit: Array) -> Array:
    """An infinite limit is no limit, and must not meet a probability of 0."""
    return jnp.minimum(limit, jnp.finfo(limit.dtype).max / 2)
