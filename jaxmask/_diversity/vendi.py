"""The Vendi score: the effective number of distinct samples."""

from __future__ import annotations

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxmask._core.checks import ArrayLike, as_scalar
from jaxmask._core.entry import jitted, mask_from_host
from jaxmask._core.float64 import Doubt, quick_or_careful
from jaxmask._core.precision import (
    all_finite,
    nan_unless,
    power_of_two_below,
    safe_divide,
    safe_sqrt,
)
from jaxmask._diversity.kernels import CosineKernel, DistanceKernel, Kernel, with_device_leaves
from jaxmask._diversity.samples import per_sample
from jaxmask._diversity.sources import KernelLike, as_set, resolve
from jaxmask._diversity.spectrum import spectrum
from jaxmask._ops.gram import gram
from jaxmask._ops.gram.xla import LONGEST_SUM

# Entries are taken to be off by this many roundings, and by more if they are long sums.
_NOISE = 4
# Rounding may move the entropy and its gradient by these shares, before float64 takes over.
_VALUE_ERROR = 1e-4
_GRADIENT_ERROR = 3e-4


def vendi_score(
    x: ArrayLike,
    *,
    kernel: KernelLike = CosineKernel(),
    order: ArrayLike = 1.0,
    sample_axis: int | None = None,
    weights: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> Array:
    """The exponential of the Rényi entropy of the eigenvalues of `K / n`.

    It is 1 for copies of one sample, `n` for unrelated samples, and 0 for the empty set. The
    gradient is finite at repeated and zero eigenvalues. There is no second derivative.

    Args:
        x: One sample per index of `sample_axis`. Its other axes are flattened into features.
        kernel: A built-in kernel, a function `(x, y) -> matrix`, or `"precomputed"` if `x` is the
            matrix itself. If its diagonal is not 1, the trace takes the place of `n`.
        order: From 0, which counts the rank, to infinity, which sees only the commonest kind.
        sample_axis: The axis that counts the samples. For a vector or a matrix it is 0 by default.
        weights: How common each sample is. They need not sum to 1.
        where: True for the samples to keep.

    Examples:
        >>> print(f"{jm.vendi_score([[1, 0], [2, 0], [0, 1], [0, 3]]):.3f}")
        2.000

    Reference:
        Friedman and Dieng, "The Vendi Score", 2023; Pasarkar and Dieng, 2024, for other orders.
    """
    return _vendi(*resolve(x, kernel, sample_axis, where), order, weights, where)


@jitted("sample_axis", kernel=with_device_leaves, where=mask_from_host)
def _vendi(
    x: ArrayLike,
    kernel: Kernel | None,
    sample_axis: int | None,
    order: ArrayLike,
    weights: ArrayLike | None,
    where: ArrayLike | None,
) -> Array:
    x, kept, slack = as_set(x, kernel, sample_axis, where)
    order = as_scalar("order", order, x.dtype)
    weights = per_sample("weights", weights, x, kept)
    if not x.size:
        return jnp.zeros((), x.dtype)
    samples = _Weighted(x, kernel, weights * (1 / power_of_two_below(weights.max())), order)
    score = functools.partial(_score, slack, float(jnp.finfo(x.dtype).eps))
    valid = order >= 0
    if isinstance(kernel, DistanceKernel):
        valid &= all_finite(x)
    return nan_unless(valid, quick_or_careful(score, lambda wide: score(wide)[0], samples))


class _Weighted(NamedTuple):
    x: Float[Array, "n d"]
    kernel: Kernel | None
    weights: Float[Array, " n"]
    order: Array

    def matrix(self) -> Array:
        x, roots = self.x, safe_sqrt(self.weights)
        if isinstance(self.kernel, CosineKernel) and len(x) > x.shape[1]:
            # The smaller of the two Gram matrices has the same nonzero eigenvalues.
            return gram(x, roots, normalise=True)
        if self.kernel is None:
            similarity = x * (1 / power_of_two_below(jnp.diagonal(x).max()))
        else:
            similarity = self.kernel.matrix(x, None)
        return roots[:, None] * similarity * roots[None, :]


def _score(slack: float | None, sample_eps: float, samples: _Weighted) -> tuple[Array, Doubt]:
    """The score, and whether the eigenvalues' errors might matter."""
    x, kernel, weights, order = samples
    eigen = spectrum(samples.matrix())
    terms = min(max(x.shape), LONGEST_SUM) if isinstance(kernel, CosineKernel) else 1
    # A given matrix was rounded as the samples were.
    eps = sample_eps if kernel is None else float(jnp.finfo(x.dtype).eps)
    in_rank = jnp.arange(len(eigen.values), 0, -1) <= jnp.count_nonzero(weights)
    noise = eigen.noise(max(_NOISE, terms**0.5) * eps, sample_eps)
    real = in_rank & ~(eigen.values <= noise)
    score = jnp.where(real.any(), jnp.exp(_renyi_entropy(eigen.values, real, order)), 0)
    if slack is not None:
        score = nan_unless(eigen.values.min() >= -slack * eigen.values.max(), score)

    values, order = lax.stop_gradient((eigen.values, order))
    sizes = jnp.maximum(jnp.abs(values), eps * noise)
    variants = jnp.stack([values, sizes + eigen.blur(), jnp.where(real, values + noise, sizes)])
    entropies, slopes = jax.vmap(jax.value_and_grad(_renyi_entropy), (0, 0, None))(
        variants, jnp.stack([real, in_rank, in_rank]), order
    )
    doubtful = jnp.abs(entropies[1] - entropies[0]) > _VALUE_ERROR * jnp.minimum(entropies[0], 1)
    if kernel is None:
        return score, Doubt(doubtful, doubtful)
    # A small eigenvalue follows the samples by its square root, or in full at a distance's corner.
    gain = jnp.sqrt(sizes * values.sum()) if isinstance(kernel, CosineKernel) else values.max()
    size, error = jnp.linalg.norm(
        jnp.stack([slopes[0] * gain, (slopes[2] - slopes[0]) * gain]), axis=1
    )
    return score, Doubt(doubtful, error > _GRADIENT_ERROR * jnp.maximum(size, 0.01))


def _renyi_entropy(values: Array, real: Array, order: Array) -> Array:
    """The entropy of the shares of the `real` values."""
    eps = jnp.finfo(values.dtype).eps
    values = safe_divide(values, lax.stop_gradient(values.max()))
    # A zero eigenvalue that grew would still take its share from the others.
    total = jnp.where(real, values, values - lax.stop_gradient(values)).sum()
    share = jnp.where(real, safe_divide(values, total), 0)
    log_share = jnp.log(jnp.where(real, share, 1))

    # At order 1 the formula is 0 / 0. Nearby, it is a series in the cumulants of `log_share`.
    near_one, infinite = jnp.abs(order - 1) < eps**0.2 / 2, jnp.isposinf(order)
    step = jnp.where(near_one, order - 1, 0)
    mean = jnp.sum(share * log_share)
    m2, m3, m4 = (jnp.sum(share * (log_share - mean) ** power) for power in (2, 3, 4))
    series = -(mean + step * (m2 / 2 + step * (m3 / 6 + step * (m4 - 3 * m2**2) / 24)))

    order = jnp.where(near_one | infinite, 2, order)
    largest = log_share[values.argmax()]
    powers = jnp.where(real, jnp.exp(order * jnp.where(real, log_share - largest, 0)), 0)
    formula = (order * largest + jnp.log(jnp.where(real.any(), powers.sum(), 1))) / (1 - order)
    return jnp.where(near_one, series, jnp.where(infinite, -largest, formula))
