"""Picking a diverse subset: greedy maximisation of the determinant."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Int

from jaxmask._core.branching import only_if
from jaxmask._core.checks import ArrayLike, as_int
from jaxmask._core.directions import unit_rows
from jaxmask._core.entry import jitted, mask_from_host
from jaxmask._core.float64 import in_float64
from jaxmask._core.precision import all_finite, matmul
from jaxmask._core.primitives import Program, trace
from jaxmask._core.sharding import vary_alike
from jaxmask._diversity.greedy import Rows, Selection, Similarity, greedy
from jaxmask._diversity.kernels import (
    CosineKernel,
    DistanceKernel,
    InverseKernel,
    Kernel,
    with_device_leaves,
)
from jaxmask._diversity.samples import as_samples, per_sample
from jaxmask._diversity.sources import KernelLike, as_set, call_kernel, check_kernel, slack_for
from jaxmask._ops.distances import distances_to

# Rounding the samples leaves them this many roundings outside a subspace that they lie in.
_INPUT_NOISE = 4


def select_diverse(
    x: ArrayLike,
    k: int,
    *,
    kernel: KernelLike = InverseKernel(),
    sample_axis: int | None = None,
    quality: ArrayLike | None = None,
    where: ArrayLike | None = None,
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
        where: True for the samples that may be picked.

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
    check_kernel(kernel)
    if isinstance(kernel, str):
        return _select(x, k, None, sample_axis, quality, where)
    if isinstance(kernel, Kernel):
        return _select(x, k, kernel, sample_axis, quality, where)
    samples, _ = as_samples(x, sample_axis, where)
    return _select(samples, k, _OwnKernel.of(kernel, samples), None, quality, where)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _OwnKernel:
    """The user's function as it is now, traced on two samples: neither stale nor compiled twice."""

    program: Program = field(metadata={"static": True})
    constants: Any

    @classmethod
    def of(cls, kernel: Callable[[Array, Array], ArrayLike], x: Array) -> _OwnKernel:
        def of_two(a: Array, b: Array) -> Array:
            return call_kernel(kernel, a[None], b[None])[0, 0]

        sample = x.sum(0)
        return cls(*trace(of_two, sample, sample))

    def of_pair(self, a: Array, b: Array) -> Array:
        return self.program(self.constants, a, b)[0]


@jitted("k", "sample_axis", kernel=with_device_leaves, where=mask_from_host)
def _select(
    x: ArrayLike,
    k: int,
    kernel: Kernel | _OwnKernel | None,
    sample_axis: int | None,
    quality: ArrayLike | None,
    where: ArrayLike | None,
) -> tuple[Array, Array]:
    k = as_int("k", k, minimum=0)
    x, kept, slack = as_set(x, kernel, sample_axis, where)
    x, kernel, quality = lax.stop_gradient((x, kernel, per_sample("quality", quality, x, kept)))
    is_cosine = isinstance(kernel, CosineKernel)
    rank = min(k, *x.shape) if is_cosine else min(k, len(x))
    picks = jnp.full(k, -1, jnp.int32)
    if not rank:
        return picks, picks >= 0
    floor = is_cosine * (_INPUT_NOISE * float(jnp.finfo(x.dtype).eps)) ** 2

    def select(problem: tuple[Array, Any, Array], rounds: bool = True) -> Selection:
        x, kernel, quality = vary_alike(*problem)
        return greedy(*_similarity(kernel, x), quality, rank, floor=floor, rounds=rounds)

    chosen, doubtful, deficit = select((x, kernel, quality))
    sound = all_finite(x) & jnp.isfinite(quality).all() & (deficit < jnp.inf)
    if isinstance(kernel, _OwnKernel):
        slack = slack_for(jax.eval_shape(kernel.of_pair, x[0], x[0]).dtype, x.dtype)
    if slack is not None:
        sound &= deficit <= slack
    elif x.dtype != jnp.float64:
        quick = chosen

        def widened(problem: Any) -> Array:
            # With a distance, rounds would hold two more wide copies of the samples.
            return select(problem, rounds=is_cosine).picks

        chosen = only_if(
            doubtful & sound,
            lambda: in_float64(widened, (x, kernel, quality), quick),
            lambda: quick,
        )
    picks = picks.at[:rank].set(jnp.where(sound, chosen, -1))
    return picks, picks >= 0


def _similarity(kernel: Kernel | _OwnKernel | None, x: Array) -> tuple[Similarity, Array]:
    """A way to get rows of the kernel matrix, and its diagonal."""
    if kernel is None:
        index = jnp.arange(len(x))
        return _rows_of(lambda a, b: x[a[:, None], b[None, :]], index), jnp.diagonal(x)
    if isinstance(kernel, _OwnKernel):
        matrix = jax.vmap(jax.vmap(kernel.of_pair, (None, 0)), (0, None))
        diagonal = jax.vmap(kernel.of_pair)(x, x).astype(x.dtype)
        return _rows_of(lambda a, b: matrix(a, b).astype(x.dtype), x), diagonal
    if not isinstance(kernel, DistanceKernel):
        x = unit_rows(x)
        return _rows_of(lambda a, b: matmul(a, b.T), x), jnp.round((x * x).sum(1))
    scale, weights = kernel.parameters(x)

    def similarity(samples: Array | slice) -> Rows:
        measure = distances_to(x[samples], kernel.metric, weights)

        def rows_of(rows: Array) -> tuple[Array, Array]:
            distances = measure(rows)
            return kernel.profile(distances / scale), distances

        return rows_of

    return similarity, jnp.ones(len(x), x.dtype)


def _rows_of(kernel: Callable[[Array, Array], Array], x: Array) -> Similarity:
    def similarity(samples: Array | slice) -> Rows:
        points = x[samples]

        def rows_of(rows: Array) -> tuple[Array, Array]:
            similarities = kernel(points[rows], points)
            return similarities, 1 / jnp.abs(similarities)

        return rows_of

    return similarity
