"""The two things to measure about a channel: the information it carries and the distortion."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxmask._core.checks import ArrayLike
from jaxmask._core.entry import jitted
from jaxmask._core.precision import matmul, nan_unless
from jaxmask._core.sharding import vary_alike
from jaxmask._information.arguments import (
    is_source_and_channel,
    source_and_matrices,
    units_per_nat,
)

Source = Float[Array, " n"]
Matrix = Float[Array, "n m"]


@jitted()
def mutual_information(source: ArrayLike, channel: ArrayLike, *, base: ArrayLike = 2.0) -> Array:
    """`I(X;Y) = sum(p(x) p(y|x) log(p(y|x) / p(y)))`, where `0 log 0 = 0`.

    It is never negative, and NaN if `source` or a row of `channel` is not a distribution.
    Where a zero probability makes a derivative infinite, the ratio in the logarithm is held at the
    smallest normal float or its inverse.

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
    nats = information(*vary_alike(source, channel))
    return nan_unless(is_source_and_channel(source, channel), nats * units_per_nat(base, nats))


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
    total = (source * distortion_by_symbol(source, channel, distortion)).sum()
    return nan_unless(is_source_and_channel(source, channel), total)


def distortion_by_symbol(source: Source, channel: Matrix, distortion: Matrix) -> Source:
    """`E[d | x]`."""
    never = (channel == 0) | (source == 0)[:, None]
    return (channel * jnp.where(never & (distortion == jnp.inf), 0, distortion)).sum(1)


def least_and_excess(distortion: Matrix) -> tuple[Source, Matrix]:
    """Each row's least distortion, and what each entry adds to it. An all-`inf` row adds 0."""
    least = distortion.min(1, keepdims=True)
    return least[:, 0], jnp.where(least == jnp.inf, 0, distortion - least)


@jax.custom_vjp
def information(source: Source, channel: Matrix) -> Array:
    """`I(X;Y)` in nats.

    Autodiff would give NaN at a zero probability, and spend a second pass on terms that cancel.
    """
    return _forward(source, channel)[0]


def _forward(source: Source, channel: Matrix) -> tuple[Array, tuple[Source, Matrix, Matrix]]:
    info = jnp.finfo(channel.dtype)
    output = matmul(source, channel)[None]
    unused = output == 0
    ratio = channel / jnp.where(unused, 1, output)
    ratio = jnp.where(unused, jnp.where(channel == 0, 1, 1 / info.tiny), ratio)
    log_ratio = jnp.log(jnp.clip(ratio, info.tiny, 1 / info.tiny))

    # Less its tangent at `ratio == 1`, no term is negative, so a weak channel keeps its digits.
    tangent = output * (ratio - 1)
    divergence = (source * (channel * log_ratio - tangent).sum(1)).sum()
    # The tangents sum to rounding noise, unless the source is off the simplex.
    tangents = (1 - source.sum()) * output.sum()
    nats = jnp.maximum(divergence + jnp.where(jnp.abs(tangents) > 4 * info.eps, tangents, 0), 0)
    # Second derivatives pass through this value, and must not see the rounding fixes.
    formula = divergence + tangents
    nats = lax.stop_gradient(nats) + (formula - lax.stop_gradient(formula))
    return nats, (source, channel, log_ratio)


def _backward(saved: tuple[Source, Matrix, Matrix], cotangent: Array) -> tuple[Source, Matrix]:
    source, channel, log_ratio = saved
    return (
        cotangent * (channel * (log_ratio - 1)).sum(1),
        (cotangent * source)[:, None] * log_ratio,
    )


information.defvjp(_forward, _backward)
