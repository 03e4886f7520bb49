"""Picking a diverse subset: greedy maximisation of the determinant."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Int

from jaxmask._core.branching import only_if
from jaxmask._core.checks import ArrayLike, as_int, as_scalar
from jaxmask._core.entry import jitted, mask_from_host
from jaxmask._core.float64 import in_float64
from jaxmask._core.precision import all_finite
from jaxmask._core.sharding import vary_alike
from jaxmask._diversity.ensemble import Ensemble
from jaxmask._diversity.greedy import Selection, greedy
from jaxmask._diversity.kernels import InverseKernel, Kernel, with_device_leaves
from jaxmask._diversity.similarities import OwnKernel, similarity_of
from jaxmask._diversity.sources import KernelLike, check_kernel, slack_for, split_off_given

# Rounding the samples leaves them this many roundings outside a subspace that they lie in.
_INPUT_NOISE = 4
# With a jitter, a sample of quality 0 still adds to the volume. It has this log quality.
_LAST = -(2.0**100)


def select_diverse(
    x: ArrayLike,
    k: int,
    *,
    kernel: KernelLike = InverseKernel(),
    sample_axis: int | None = None,
    quality: ArrayLike | None = None,
    log_quality: ArrayLike | None = None,
    given: ArrayLike | None = None,
    where: ArrayLike | None = None,
    jitter: ArrayLike = 0.0,
) -> tuple[Int[Array, " k"], Bool[Array, " k"]]:
    """Pick `k` samples one by one, each time the one that most increases `dpp_diversity`.

    Where gains round alike, the sample farthest from the picks wins, and then the lowest index.
    The `n × n` kernel matrix is never formed.

    Args:
        x: One sample per index of `sample_axis`. Its other axes are flattened into features.
        k: How many to pick.
        kernel: A built-in kernel, a function `(x, y) -> matrix`, or `"precomputed"` if `x` is the
            matrix itself.
        sample_axis: The axis that counts the samples. For a vector or a matrix it is 0 by default.
        quality: One factor per sample, by which a good sample adds more volume.
        log_quality: Its log, instead: scores of any size.
        given: Samples that are already chosen, laid out as `x` is. The picks avoid their like.
        where: True for the samples that may be picked.
        jitter: Added to the diagonal. With it every sample adds some volume, so the picks go on
            past the kernel's rank.

    Returns:
        The indices in the order picked, and which of them are valid. Once no sample would add any
        volume, the index is -1 and `valid` is False. A NaN in the data, a negative quality or an
        indefinite kernel makes every pick invalid.

    Examples:
        >>> indices, valid = jm.select_diverse([0.0, 0.0, 1.0, 9.0], 4)
        >>> print(indices, valid)
        [ 0  3  2 -1] [ True  True  True False]

    Reference:
        Chen, Zhang and Zhou, "Fast Greedy MAP Inference for Determinantal Point Process to Improve
        Recommendation Diversity", 2018.
    """
    check_kernel(kernel, given)
    # Without a jitter the cosine kernel's rank bounds the work, which must be known beforehand.
    rest = (
        quality,
        log_quality,
        where,
        k,
        None if isinstance(jitter, int | float) and not jitter else jitter,
    )
    if isinstance(kernel, str):
        return _select(x, None, sample_axis, None, *rest)
    if isinstance(kernel, Kernel):
        return _select(x, kernel, sample_axis, given, *rest)
    given, samples = split_off_given(x, sample_axis, where, given)
    own = OwnKernel.of(kernel, samples)
    return _select(samples if given is None else samples[len(given) :], own, None, given, *rest)


@jitted("k", "sample_axis", kernel=with_device_leaves, where=mask_from_host)
def _select(
    x: ArrayLike,
    kernel: Kernel | OwnKernel | None,
    sample_axis: int | None,
    given: ArrayLike | None,
    quality: ArrayLike | None,
    log_quality: ArrayLike | None,
    where: ArrayLike | None,
    k: int,
    jitter: ArrayLike | None,
) -> tuple[Array, Array]:
    k = as_int("k", k, minimum=0)
    samples = Ensemble.of(x, kernel, sample_axis, given, quality, log_quality, where)
    jitter = None if jitter is None else as_scalar("jitter", jitter, samples.dtype)
    samples, jitter = lax.stop_gradient((samples, jitter))
    x, slack = samples.x, samples.slack
    rank = x.shape[1] if samples.is_cosine and jitter is None else len(x)
    count, picks = min(k, rank, len(x) - samples.given), jnp.full(k, -1, jnp.int32)
    if not count:
        return picks, picks >= 0

    def select(problem: Any, rounds: bool = True) -> Selection:
        samples, jitter = vary_alike(*problem)
        return greedy(
            *similarity_of(samples.kernel, samples.x, samples.dtype),
            _scores(samples, jitter),
            count,
            floor=samples.is_cosine * (_INPUT_NOISE * samples.rounding) ** 2,
            rounds=rounds,
            jitter=jitter,
            given=samples.given,
            given_rank=min(samples.given, rank),
        )

    chosen, doubtful, deficit = select((samples, jitter))
    sound = all_finite(x) & (_scores(samples, None) < jnp.inf).all() & (deficit < jnp.inf)
    if jitter is not None:
        sound &= (jitter >= 0) & (jitter < jnp.inf)
    if isinstance(kernel, OwnKernel):
        slack = slack_for(jax.eval_shape(kernel.of_pair, x[0], x[0]).dtype, x.dtype)
    if slack is not None:
        sound &= deficit <= slack
    elif x.dtype != jnp.float64:
        quick = chosen

        def widened(problem: Any) -> Array:
            # With a distance, rounds would hold two more wide copies of the samples.
            return select(problem, rounds=samples.is_cosine).picks

        chosen = only_if(
            doubtful & sound,
            lambda: in_float64(widened, (samples, jitter), quick, narrow=samples.is_cosine),
            lambda: quick,
        )
    picks = picks.at[:count].set(jnp.where(sound & (chosen >= 0), chosen - samples.given, -1))
    return picks, picks >= 0


def _scores(samples: Ensemble, jitter: Array | None) -> Array:
    """The log qualities, and `-inf` for what cannot be picked."""
    scores = jnp.log(samples.quality)
    scores = scores if samples.log_quality is None else scores + samples.log_quality
    if jitter is None:
        return scores
    return jnp.where(samples.mask & (jitter > 0), jnp.maximum(scores, _LAST), scores)
