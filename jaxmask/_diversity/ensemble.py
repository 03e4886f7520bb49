"""The checked arguments that every determinant function shares."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from jaxmask._core.checks import ArrayLike
from jaxmask._diversity.kernels import CosineKernel, fitted
from jaxmask._diversity.samples import as_given, per_sample, scores_per_sample
from jaxmask._diversity.sources import as_set


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Ensemble:
    """The matrix `q K q` of some samples, for `q = quality * exp(log_quality)`.

    Attributes:
        x: The given samples and then the others. With no kernel, their matrix.
        quality: 0 for a masked sample.
        given: How many samples are given.
        slack: For a matrix that the user made, how far from semidefinite it may be.
        rounding: The rounding unit of `x` as it came, however it is widened later.
    """

    x: Float[Array, "n d"]
    kernel: Any
    quality: Float[Array, " n"]
    log_quality: Float[Array, " n"] | None
    kept: Bool[Array, " n"] | None
    given: int = field(metadata={"static": True})
    slack: float | None = field(metadata={"static": True})
    rounding: float = field(metadata={"static": True})

    @classmethod
    def of(
        cls,
        x: ArrayLike,
        kernel: Any,
        sample_axis: int | None,
        given: ArrayLike | None,
        quality: ArrayLike | None,
        log_quality: ArrayLike | None,
        where: ArrayLike | None,
    ) -> Ensemble:
        """The first four arguments are what `resolve` returns."""
        if quality is not None and log_quality is not None:
            raise ValueError("Pass `quality` or `log_quality`, not both. Add their logs for both.")
        count = 0 if given is None or kernel is not None else len(jnp.asarray(given))
        x, kept, slack = as_set(x, kernel, sample_axis, where, count)
        if given is not None and kernel is not None:
            count, x = as_given(given, x, sample_axis)

        def after_given(values: Array, fill: int) -> Array:
            return jnp.pad(values, (count, 0), constant_values=fill) if count else values

        factors, scores = after_given(per_sample("quality", quality, x[count:], kept), 1), None
        if log_quality is not None:
            scores = after_given(scores_per_sample("log_quality", log_quality, x[count:], kept), 0)
        kept = None if kept is None else after_given(kept, 1)
        rounding = float(jnp.finfo(x.dtype).eps)
        return cls(x, fitted(kernel, x, kept), factors, scores, kept, count, slack, rounding)

    def __len__(self) -> int:
        return len(self.x)

    @property
    def dtype(self) -> Any:
        """The one to work in. `x` may be narrower, to be widened a slab at a time."""
        return self.quality.dtype

    @property
    def is_cosine(self) -> bool:
        return isinstance(self.kernel, CosineKernel)

    @property
    def has_dual(self) -> bool:
        """Whether the features' Gram matrix is smaller than the samples', and can stand for it."""
        return self.is_cosine and len(self.x) > self.x.shape[1] > 0

    @property
    def mask(self) -> Bool[Array, " n"]:
        return jnp.ones(len(self), bool) if self.kept is None else self.kept

    def take(self, rows: Array | slice) -> Ensemble:
        """Some of the samples, none of them as given."""
        x = (self.x[rows][:, rows] if self.kernel is None else self.x[rows]).astype(self.dtype)
        per_row = self.quality, self.log_quality, self.kept
        quality, scores, kept = jax.tree.map(lambda each: each[rows], per_row)
        return replace(self, x=x, quality=quality, log_quality=scores, kept=kept, given=0)

    def only(self, kept: Bool[Array, " n"]) -> Ensemble:
        """With more of the samples masked."""
        kept &= self.mask
        scores = None if self.log_quality is None else jnp.where(kept, self.log_quality, 0)
        quality = jnp.where(kept, self.quality, 0)
        return replace(self, quality=quality, log_quality=scores, kept=kept)

    def similarity(self) -> Float[Array, "n n"]:
        x = self.x.astype(self.dtype)
        return x if self.kernel is None else self.kernel.matrix(x, None)
