"""Diversity as the volume that a set spans: the determinant of its kernel matrix."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from jaxmask._core.checks import ArrayLike, as_scalar
from jaxmask._core.entry import jitted, mask_from_host
from jaxmask._core.precision import nan_unless
from jaxmask._diversity.determinant import determinant_of
from jaxmask._diversity.ensemble import Ensemble
from jaxmask._diversity.kernels import InverseKernel, Kernel, with_device_leaves
from jaxmask._diversity.matrices import Set
from jaxmask._diversity.sources import KernelLike, resolve


def dpp_diversity(
    x: ArrayLike,
    *,
    kernel: KernelLike = InverseKernel(),
    sample_axis: int | None = None,
    quality: ArrayLike | None = None,
    log_quality: ArrayLike | None = None,
    given: ArrayLike | None = None,
    where: ArrayLike | None = None,
    jitter: ArrayLike = 0.0,
) -> Array:
    """`det(q K q + jitter * I)`, for the samples' kernel matrix `K` and `q = diag(quality)`.

    It is 0 if two samples are equal, and 1 for the empty set. It underflows float32 at about 45
    points in the plane, so train on `log_dpp_diversity`, which takes the same arguments.

    Examples:
        >>> print(f"{jm.dpp_diversity([[0, 0], [1, 0], [0, 2]]):.5f}")
        0.64640
    """
    source = resolve(x, kernel, sample_axis, where, given)
    return _dpp(*source, quality, log_quality, where, jitter, False)


def log_dpp_diversity(
    x: ArrayLike,
    *,
    kernel: KernelLike = InverseKernel(),
    sample_axis: int | None = None,
    quality: ArrayLike | None = None,
    log_quality: ArrayLike | None = None,
    given: ArrayLike | None = None,
    where: ArrayLike | None = None,
    jitter: ArrayLike = 0.0,
) -> Array:
    """`log det(q K q + jitter * I)`, for the samples' kernel matrix `K` and `q = diag(quality)`.

    It stays accurate as samples draw together, without jitter. Equal samples give `-inf` and a
    finite gradient, which with a distance kernel pushes them apart by about `1 / scale`.

    Args:
        x: One sample per index of `sample_axis`. Its other axes are flattened into features.
        kernel: A built-in kernel, a function `(x, y) -> matrix`, or `"precomputed"` if `x` is the
            matrix itself. A matrix that is not symmetric and semidefinite gives NaN.
        sample_axis: The axis that counts the samples. For a vector or a matrix it is 0 by default.
        quality: One factor per sample, by which a good sample adds more volume. A negative one
            gives NaN.
        log_quality: Its log, instead: scores of any size.
        given: Samples that are already chosen, laid out as `x` is, with quality 1. The result is
            what `x` adds to their log determinant. They may repeat.
        where: True for the samples to keep, to pad sets to one size.
        jitter: Added to the diagonal, to match tools that do. It must not be negative.

    Examples:
        >>> print(f"{jm.log_dpp_diversity([0.0, 1e-8, 1.0, 3.0]):.4f}")
        -18.1435

    Reference:
        Kulesza and Taskar, "Determinantal Point Processes for Machine Learning", 2012.
    """
    source = resolve(x, kernel, sample_axis, where, given)
    return _dpp(*source, quality, log_quality, where, jitter, True)


@jitted("sample_axis", "log", kernel=with_device_leaves, where=mask_from_host)
def _dpp(
    x: ArrayLike,
    kernel: Kernel | None,
    sample_axis: int | None,
    given: ArrayLike | None,
    quality: ArrayLike | None,
    log_quality: ArrayLike | None,
    where: ArrayLike | None,
    jitter: ArrayLike,
    log: bool,
) -> Array:
    samples = Ensemble.of(x, kernel, sample_axis, given, quality, log_quality, where)
    jitter = as_scalar("jitter", jitter, samples.dtype)
    problem = Set(samples, nan_unless(jitter >= 0, jitter), jnp.zeros_like(jitter))
    return determinant_of(problem, log=log)
