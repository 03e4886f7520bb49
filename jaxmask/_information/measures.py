"""The two things to measure about a channel: the information it carries and the distortion."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxmask._core.checks import ArrayLike
from jaxmask._core.derivatives import custom_vjp
from jaxmask._core.entry import jitted
from jaxmask._core.precision import matmul, nan_unless
from jaxmask._information.arguments import (
    as_source_and_totals,
    source_and_matrices,
    units_per_nat,
)

Source = Float[Array, " n"]
Matrix = Float[Array, "n m"]


@jitted()
def mutual_information(source: ArrayLike, channel: ArrayLike, *, base: ArrayLike = 2.0) -> Array:
    """`I(X;Y) = sum(p(x) p(y|x) log(p(y|x) / p(y)))`, where `0 log 0 = 0`.

    It is never negative, and NaN if `source` or a row of `channel` is not a distribution. Sums
    that rounding has moved off 1 are divided out. Where a zero probability makes a derivative
    infinite, the ratio in the logarithm is held at the smallest normal float or its inverse.

    Args:
        source: `p(x)`, of shape (n,).
        channel: `p(y|x)`, of shape (n, m). Each row sums to 1.
        base: The base of the logarithm: 2 for bits, `math.e` for nats.

    Examples:
        >>> flips_a_tenth = [[0.9, 0.1], [0.1, 0.9]]
        >>> print(f"{jm.mutual_information([0.2, 0.8], flips_a_tenth):.5f}")
        0.35775
    """
    source, channel = source_and_matrices(source, channel=channel)
    source, totals, valid = as_source_and_totals(source, channel)
    nats = _information(source, channel, totals)
    return nan_unless(valid, nats * units_per_nat(base, nats))


@jitted()
def expected_distortion(source: ArrayLike, channel: ArrayLike, distortion: ArrayLike) -> Array:
    """`E[d] = sum(p(x) p(y|x) d(x, y))`.

    It is NaN if `source` or a row of `channel` is not a distribution.

    Args:
        source: `p(x)`, of shape (n,).
        channel: `p(y|x)`, of shape (n, m). Each row sums to 1.
        distortion: `d(x, y)`, of shape (n, m). `+inf` forbids a pair: while the pair has
            probability 0, it adds nothing to the value or to any gradient.

    Examples:
        >>> hamming = 1 - jnp.eye(2)
        >>> print(f"{jm.expected_distortion([0.2, 0.8], [[0.5, 0.5], [0.0, 1.0]], hamming):.2f}")
        0.10
    """
    source, channel, distortion = source_and_matrices(
        source, channel=channel, distortion=distortion
    )
    source, totals, valid = as_source_and_totals(source, channel)
    by_symbol = distortion_by_symbol(source, channel, distortion)
    return nan_unless(valid, (source / totals * by_symbol).sum())


def distortion_by_symbol(source: Source, channel: Matrix, distortion: Matrix) -> Source:
    """`E[d | x]`."""
    never = (channel == 0) | (source == 0)[:, None]
    return (channel * jnp.where(never & (distortion == jnp.inf), 0, distortion)).sum(1)


def least_and_excess(distortion: Matrix) -> tuple[Source, Matrix]:
    """Each row's least distortion, and what each entry adds to it. An all-`inf` row adds 0."""
    least = distortion.min(1, keepdims=True)
    return least[:, 0], jnp.where(least == jnp.inf, 0, distortion - least)


def _forward(source: Source, channel: Matrix, totals: Source) -> tuple[Array, Any]:
    """`I(X;Y)` in nats, for a source that sums to 1 and rows that sum to `totals`."""
    info = jnp.finfo(channel.dtype)
    output = matmul(source / totals, channel)[None]
    unused = output == 0
    ratio = channel / (jnp.where(unused, 1, output) * totals[:, None])
    ratio = jnp.where(unused, jnp.where(channel == 0, 1, 1 / info.tiny), ratio)
    log_ratio = jnp.log(jnp.clip(ratio, info.tiny, 1 / info.tiny))
    # Less its tangent at `ratio == 1`, which sums to zero, the logarithm is blind to the
    # rounding of `output`. So a weak channel keeps its digits.
    by_symbol = (channel * log_ratio).sum(1) / totals - ((ratio - 1) * output).sum(1)
    nats = (source * by_symbol).sum()
    # Second derivatives pass through this value, and must not see it clipped.
    return nats - lax.stop_gradient(jnp.minimum(nats, 0)), (source / totals, by_symbol, log_ratio)


def _backward(saved: Any, cotangent: Array) -> tuple[Source, Matrix, Source]:
    """Autodiff would give NaN at a zero probability, and spend a second pass on terms that cancel.

    A term that is the same for all of a distribution is left out, as normalising removes it.
    """
    per_entry, by_symbol, log_ratio = saved
    scale = cotangent * per_entry
    return cotangent * by_symbol, scale[:, None] * log_ratio, -scale * by_symbol


_information = custom_vjp(_forward, _backward)
