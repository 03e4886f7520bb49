"""The probability of a subset under a determinantal point process, and of each sample."""

from __future__ import annotations

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from jaxmask._core.branching import only_if
from jaxmask._core.checks import ArrayLike, as_int
from jaxmask._core.entry import jitted, mask_from_host
from jaxmask._diversity import process
from jaxmask._diversity.determinant import determinant_of
from jaxmask._diversity.ensemble import Ensemble
from jaxmask._diversity.kernels import InverseKernel, Kernel, with_device_leaves
from jaxmask._diversity.matrices import Set
from jaxmask._diversity.sources import KernelLike, resolve

# Subsets are scored in batches whose samples and matrices hold about this many numbers.
_BATCH_ENTRIES = 2**22
# Subsets of unknown size are gathered into this much room if they all fit.
_ROOM = 32


def dpp_log_prob(
    x: ArrayLike,
    subset: ArrayLike,
    *,
    k: int | None = None,
    kernel: KernelLike = InverseKernel(),
    sample_axis: int | None = None,
    quality: ArrayLike | None = None,
    log_quality: ArrayLike | None = None,
    given: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> Float[Array, "*batch"]:
    """`log det(L[subset]) - log det(I + L)`, for `L = q K q`: how likely a draw is.

    With `k`, the normaliser is the sum of the determinants of all subsets of that size, and a
    subset of another size gives `-inf`. Maximise it to learn a kernel or the qualities.

    Args:
        x: One sample per index of `sample_axis`. Its other axes are flattened into features.
        subset: One bool per sample. Leading axes hold more subsets, which share the normaliser.
        k: The size of every subset. By default it is random.
        kernel: A built-in kernel, a function `(x, y) -> matrix`, or `"precomputed"` if `x` is the
            matrix itself. A matrix that is not symmetric and semidefinite gives NaN.
        sample_axis: The axis that counts the samples. For a vector or a matrix it is 0 by default.
        quality: One factor per sample, by which a good sample adds more volume.
        log_quality: Its log, instead: scores of any size.
        given: Samples that are already chosen, laid out as `x` is.
        where: True for the samples to keep. The others are in no subset, whatever `subset` says.

    Examples:
        >>> print(f"{jnp.exp(jm.dpp_log_prob([0.0, 1.0], [True, True])):.3f}")
        0.200

    Reference:
        Kulesza and Taskar, "Determinantal Point Processes for Machine Learning", 2012.
    """
    source = resolve(x, kernel, sample_axis, where, given)
    return _log_prob(*source, quality, log_quality, where, subset, k)


def dpp_marginals(
    x: ArrayLike,
    *,
    k: int | None = None,
    kernel: KernelLike = InverseKernel(),
    sample_axis: int | None = None,
    quality: ArrayLike | None = None,
    log_quality: ArrayLike | None = None,
    given: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> Float[Array, " n"]:
    """The probability that each sample is in a draw of `sample_dpp`: `diag(L @ inv(I + L))`.

    They sum to the expected size, or to `k`. Past the kernel's rank nothing is drawn, and all are
    0. The arguments are those of `dpp_log_prob`. With `k` there is no second derivative.

    Examples:
        >>> print(jm.dpp_marginals([0.0, 0.0, 5.0], k=2).round(3))
        [0.5 0.5 1. ]
    """
    return _marginals(
        *resolve(x, kernel, sample_axis, where, given), quality, log_quality, where, k
    )


@jitted("sample_axis", "k", kernel=with_device_leaves, where=mask_from_host)
def _log_prob(
    x: ArrayLike,
    kernel: Kernel | None,
    sample_axis: int | None,
    given: ArrayLike | None,
    quality: ArrayLike | None,
    log_quality: ArrayLike | None,
    where: ArrayLike | None,
    subset: ArrayLike,
    k: int | None,
) -> Array:
    samples = Ensemble.of(x, kernel, sample_axis, given, quality, log_quality, where)
    k = None if k is None else as_int("k", k, minimum=0)
    subsets, batch = _as_subsets(subset, samples)
    sizes, largest = subsets.sum(1), process.largest_size(samples)
    possible = sizes <= largest if k is None else (sizes == k) & (k <= largest)
    room = largest if k is None else k
    if not 0 < room <= largest or not subsets.size:
        return jnp.where(possible, 0, -jnp.inf).astype(samples.dtype).reshape(batch)
    if k and samples.log_quality is not None:
        # A common factor cancels, and is better taken out before it is rounded.
        is_free = samples.mask & (jnp.arange(len(samples)) >= samples.given)
        top = lax.stop_gradient(samples.log_quality).max(where=is_free, initial=-jnp.inf)
        shift = jnp.where(is_free & jnp.isfinite(top), top, 0)
        samples = replace(samples, log_quality=samples.log_quality - shift)

    in_room = functools.partial(_log_volumes, samples, subsets)
    if k is None and room > 2 * _ROOM:
        volumes = only_if((sizes > _ROOM).any(), lambda: in_room(room), lambda: in_room(_ROOM))
    else:
        volumes = in_room(room)
    total = process.log_normaliser(samples, k)
    possible &= ~jnp.isneginf(total)
    return jnp.where(
        possible | jnp.isnan(total), volumes - jnp.where(jnp.isneginf(total), 0, total), -jnp.inf
    ).reshape(batch)


def _as_subsets(subset: ArrayLike, samples: Ensemble) -> tuple[Bool[Array, "m n"], tuple[int, ...]]:
    subsets, count = jnp.asarray(subset), len(samples) - samples.given
    if subsets.shape[-1:] != (count,) or (
        subsets.size and jnp.issubdtype(subsets.dtype, jnp.inexact)
    ):
        raise (TypeError if subsets.shape[-1:] == (count,) else ValueError)(
            f"`subset` must have one bool for each of the {count} samples, got {subsets.dtype} of "
            f"shape {subsets.shape}. For indices, pass `jax.nn.one_hot(indices, {count}).any(-2)`."
        )
    batch = subsets.shape[:-1]
    return lax.collapse(subsets[None], 0, -1).astype(bool) & samples.mask[
        None, samples.given :
    ], batch


def _log_volumes(samples: Ensemble, subsets: Bool[Array, "m n"], room: int) -> Float[Array, " m"]:
    """Each subset's log determinant, from its first `room` samples."""
    zero, given = jnp.zeros((), samples.dtype), samples.given

    def one(subset: Array) -> Array:
        # The stable sort puts the members first, and leaves distinct samples in the spare room.
        rows = lax.top_k(subset.astype(jnp.float32), room)[1]
        members = samples.take(jnp.concatenate([lax.iota(rows.dtype, given), given + rows]), given)
        members = members.only(jnp.pad(subset[rows], (given, 0), constant_values=True))
        return determinant_of(Set(members, zero, zero), log=True)

    features = 0 if samples.kernel is None else samples.x.shape[1]
    most = max(_BATCH_ENTRIES // ((given + room) * (given + room + features)), 1)
    if len(subsets) <= most:
        return jax.vmap(one)(subsets)
    batches = -(-len(subsets) // most)
    padded = jnp.pad(subsets, ((0, -len(subsets) % batches), (0, 0)))
    volumes = lax.map(jax.checkpoint(jax.vmap(one)), padded.reshape(batches, -1, padded.shape[1]))
    return volumes.ravel()[: len(subsets)]


@jitted("sample_axis", "k", kernel=with_device_leaves, where=mask_from_host)
def _marginals(
    x: ArrayLike,
    kernel: Kernel | None,
    sample_axis: int | None,
    given: ArrayLike | None,
    quality: ArrayLike | None,
    log_quality: ArrayLike | None,
    where: ArrayLike | None,
    k: int | None,
) -> Array:
    samples = Ensemble.of(x, kernel, sample_axis, given, quality, log_quality, where)
    k = None if k is None else as_int("k", k, minimum=0)
    largest = process.largest_size(samples)
    if not 0 < (largest if k is None else k) <= largest:
        return jnp.zeros_like(samples.quality[samples.given :])
    return process.marginals(samples, k)
