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
    safe_sqrt,
)
from jaxmask._core.sharding import AxisName, pmax
from jaxmask._diversity.gram_sum import (
    GramSum,
    gram_sum_or_array,
    over_devices,
    refuse_with_gram_sum,
    totals,
    weighted_gram_sum,
)
from jaxmask._diversity.kernels import (
    CosineKernel,
    DistanceKernel,
    Kernel,
    fitted,
    with_device_leaves,
)
from jaxmask._diversity.samples import as_samples, per_sample
from jaxmask._diversity.sources import KernelLike, as_set, resolve
from jaxmask._diversity.spectrum import Spectrum, renyi_entropy, spectrum
from jaxmask._ops.gram import gram
from jaxmask._ops.gram.xla import LONGEST_SUM

# Entries are taken to be off by this many roundings, and by more if they are long sums.
_NOISE = 4
# Rounding may move the entropy and its gradient by these shares, before float64 takes over.
_VALUE_ERROR = 1e-4
_GRADIENT_ERROR = 3e-4


def vendi_score(
    x: ArrayLike | GramSum,
    *,
    kernel: KernelLike = CosineKernel(),
    order: ArrayLike = 1.0,
    sample_axis: int | None = None,
    weights: ArrayLike | None = None,
    where: ArrayLike | None = None,
    axis_name: AxisName = None,
) -> Array:
    """The exponential of the Rényi entropy of the eigenvalues of `K / n`.

    It is 1 for copies of one sample, `n` for unrelated samples, and 0 for the empty set. The
    gradient is finite at repeated and zero eigenvalues. There is no second derivative.

    Args:
        x: One sample per index of `sample_axis`. Its other axes are flattened into features.
            Or, for the cosine kernel, a `GramSum` made with `normalize=True`.
        kernel: A built-in kernel, a function `(x, y) -> matrix`, or `"precomputed"` if `x` is the
            matrix itself. If its diagonal is not 1, the trace takes the place of `n`.
        order: From 0, which counts the rank, to infinity, which sees only the commonest kind.
        sample_axis: The axis that counts the samples. For a vector or a matrix it is 0 by default.
        weights: How common each sample is. They need not sum to 1.
        where: True for the samples to keep.
        axis_name: With the cosine kernel, a mapped axis over which the samples are spread. The
            devices exchange only `d × d` matrices.

    Examples:
        >>> print(f"{jm.vendi_score([[1, 0], [2, 0], [0, 1], [0, 3]]):.3f}")
        2.000

    Reference:
        Friedman and Dieng, "The Vendi Score", 2023; Pasarkar and Dieng, 2024, for other orders.
    """
    if axis_name is None and not isinstance(x, GramSum):
        return _vendi(*resolve(x, kernel, sample_axis, where)[:3], order, weights, where)
    if not isinstance(kernel, CosineKernel):
        raise ValueError(
            f"A `GramSum` and `axis_name` serve the cosine kernel only, got {kernel!r:.60}. "
            "Any other needs all the samples at once: gather them with `jax.lax.all_gather`."
        )
    return _of_corpus(x, sample_axis, order, weights, where, axis_name)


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
    weights = _near_one(weights, None)
    samples = _Weighted(x, fitted(kernel, x, weights), weights, order)
    score = functools.partial(_score, slack, float(jnp.finfo(x.dtype).eps))
    valid = order >= 0
    if isinstance(kernel, DistanceKernel):
        valid &= all_finite(x)
    value = quick_or_careful(score, lambda wide: score(wide)[0], samples, narrow=samples.has_dual)
    return nan_unless(valid, value)


@jitted("sample_axis", "axis_name", x=gram_sum_or_array, where=mask_from_host)
def _of_corpus(
    x: ArrayLike | GramSum,
    sample_axis: int | None,
    order: ArrayLike,
    weights: ArrayLike | None,
    where: ArrayLike | None,
    axis_name: AxisName,
) -> Array:
    if isinstance(x, GramSum):
        refuse_with_gram_sum(sample_axis=sample_axis, weights=weights, where=where)
        if not x.normalize:
            raise ValueError(
                "`vendi_score` measures directions, and `x` is a `GramSum` of unscaled samples. "
                "Make it with `normalize=True`."
            )
    else:
        x, kept = as_samples(x, sample_axis, where)
        weights = _near_one(per_sample("weights", weights, x, kept), axis_name)
        x = weighted_gram_sum(x, weights, normalize=True)
    order = as_scalar("order", order, x.count.dtype)
    if not x.products.size:
        return jnp.zeros_like(order)
    sample_eps = float(jnp.finfo(order.dtype).eps)

    def score(problem: tuple[GramSum, Array]) -> Array:
        matrix, count = totals(problem[0])
        eigen = spectrum(0, matrix)
        noise = eigen.noise(LONGEST_SUM**0.5 * float(jnp.finfo(matrix.dtype).eps), sample_eps)
        return _of_spectrum(eigen, noise, count, problem[1])[0]

    return nan_unless(
        order >= 0, quick_or_careful(None, score, (over_devices(x, axis_name), order))
    )


def _near_one(weights: Array, axis_name: AxisName) -> Array:
    return weights * (1 / power_of_two_below(pmax(weights.max(initial=0), axis_name)))


class _Weighted(NamedTuple):
    x: Float[Array, "n d"]
    kernel: Kernel | None
    weights: Float[Array, " n"]
    order: Array

    @property
    def has_dual(self) -> bool:
        """The smaller of the two Gram matrices has the same nonzero eigenvalues."""
        return isinstance(self.kernel, CosineKernel) and len(self.x) > self.x.shape[1]

    def matrix(self) -> Array:
        x, roots = self.x, safe_sqrt(self.weights)
        if self.has_dual:
            return gram(x, roots, normalise=True)
        if self.kernel is None:
            similarity = x * (1 / power_of_two_below(jnp.diagonal(x).max()))
        else:
            similarity = self.kernel.matrix(x, None)
        return roots[:, None] * similarity * roots[None, :]


def _of_spectrum(
    eigen: Spectrum, noise: Array, count: Array, order: Array
) -> tuple[Array, Array, Array]:
    """The score; the eigenvalues that `count` samples can have; and those that are not noise."""
    in_rank = jnp.arange(len(eigen.values), 0, -1, dtype=count.dtype) <= count
    real = in_rank & ~(eigen.values <= noise)
    score = jnp.where(real.any(), jnp.exp(renyi_entropy(eigen.values, real, order)), 0)
    return score, in_rank, real


def _score(slack: float | None, sample_eps: float, samples: _Weighted) -> tuple[Array, Doubt]:
    """The score, and whether the eigenvalues' errors might matter."""
    x, kernel, weights, order = samples
    eigen = spectrum(x.size * x.shape[1] * samples.has_dual, samples.matrix())
    terms = min(max(x.shape), LONGEST_SUM) if isinstance(kernel, CosineKernel) else 1
    # A given matrix was rounded as the samples were.
    eps = sample_eps if kernel is None else float(jnp.finfo(order.dtype).eps)
    noise = eigen.noise(max(_NOISE, terms**0.5) * eps, sample_eps)
    score, in_rank, real = _of_spectrum(eigen, noise, jnp.count_nonzero(weights), order)
    if slack is not None:
        score = nan_unless(eigen.values.min() >= -slack * eigen.values.max(), score)

    values, order = lax.stop_gradient((eigen.values, order))
    sizes = jnp.maximum(jnp.abs(values), eps * noise)
    variants = jnp.stack([values, sizes + eigen.blur(), jnp.where(real, values + noise, sizes)])
    entropies, slopes = jax.vmap(jax.value_and_grad(renyi_entropy), (0, 0, None))(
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
