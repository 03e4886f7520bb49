"""A small set's determinant under a distance kernel, with its gradient, in few kernels.

At these sizes a program's time goes to starting its kernels, and on a GPU to waiting at its
branches. The caller has the one branch, between the two routes here.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxmask._diversity import small_distances
from jaxmask._diversity.kernels import DistanceKernel
from jaxmask._diversity.near_duplicates import CLOSE, assemble, escapes
from jaxmask._diversity.small_distances import Distances
from jaxmask._ops.distances import Metric
from jaxmask._ops.logdet import INVERT, TRUSTED_EIGENVALUE, Factored, determinant, diagonal


class SmallSet(NamedTuple):
    """The matrix is `assemble(K, gain, ridge)`, with ones on its diagonal, or else zeros."""

    x: Float[Array, "n d"]
    weights: Float[Array, " d"] | None
    scale: Array
    gain: Float[Array, " n"]
    ridge: Float[Array, " n"]
    log_factor: Array


class Formula(NamedTuple):
    """`exp(log_factor) * det(matrix)` or its log. The metric is not the cosine distance."""

    kernel: type[DistanceKernel]
    metric: Metric
    log: bool

    def if_apart(self, samples: SmallSet, margin: float) -> tuple[Array, SmallSet, Array]:
        """The value, its gradient, and whether they are in doubt because points are close.

        `margin` is how much more than usual each step may magnify rounding errors.
        """
        x, weights, scale, gain, ridge, _ = samples
        distances, doubts = small_distances.apart(self.metric, x, weights, gain != 0, margin)
        similarity = self.kernel.profile(distances.matrix / scale)
        log_det, inverse = INVERT(assemble(similarity, gain, ridge))
        # For the Euclidean distance the other route costs little, and takes every close pair.
        floor = CLOSE if self.metric == "euclidean" else TRUSTED_EIGENVALUE
        doubts |= ~(diagonal(inverse)[None, :] < margin / floor) | jnp.isnan(log_det)
        factored = Factored.regular(log_det, inverse)
        return *self._with_gradient(samples, distances, similarity, factored), doubts.any()

    def at_any_gap(self, samples: SmallSet) -> tuple[Array, SmallSet]:
        """The value and its gradient under the Euclidean distance, for copies too.

        As in `near_duplicates`, each close point's parent is subtracted from its row and column.
        Here that is done on `1 - matrix`, and needs no second pass over the features.
        """
        x, weights, scale, gain, ridge, _ = samples
        distances = small_distances.euclidean(x, weights, scale)
        similarity = self.kernel.profile(distances.matrix / scale)
        complement = self._complement(samples, distances.matrix / scale, similarity)

        index, identity = lax.iota(jnp.int32, len(x)), jnp.eye(len(x), dtype=x.dtype)
        earlier = (index[None, :] < index[:, None]) & (gain[:, None] * gain[None, :] != 0)
        gaps = jnp.where(earlier, complement, jnp.inf)
        gap = gaps.min(1)
        parent = jnp.where(gaps > gap[:, None], len(x) - 1, index[None, :]).min(1)
        is_parent = earlier & (parent[:, None] == index[None, :])
        subtract = jnp.where(is_parent & (gap < CLOSE)[:, None], -1, identity)
        matrix = _conditioned(assemble(similarity, gain, ridge), complement, parent, gap)

        # The row of an exact copy has vanished. A 1 stands in, as it does in a row of zeros.
        null = ((gap == 0) | ((gain == 0) & (ridge == 0))).astype(x.dtype)
        log_det, inverse = INVERT(matrix + identity * null[None, :], subtract)
        factored = Factored(log_det, inverse, null.sum(), (null[:, None] * subtract).sum(0))

        def push(cotangent: Array) -> Array:
            is_copy = is_parent & (distances.matrix == 0)
            away = jnp.where(is_copy, cotangent, 0).at[index, parent].get(mode="promise_in_bounds")
            return jnp.where(is_copy, -1, identity) * away[:, None]

        return self._with_gradient(samples, distances, similarity, factored, push)

    def _complement(self, samples: SmallSet, distance: Array, similarity: Array) -> Array:
        """`1 - matrix`, from positive terms, so that it keeps its digits however small it is."""
        gain = samples.gain
        lost = jnp.where(gain == 0, 1, samples.ridge / (1 + gain))  # 1 - gain
        fall = -self.kernel.change(similarity, jnp.ones_like(similarity), distance)
        fall = gain[:, None] * gain[None, :] * jnp.where(distance < 1, fall, 1 - similarity)
        either = lost[:, None] + lost[None, :] - lost[:, None] * lost[None, :]
        return jnp.where(jnp.eye(len(gain), dtype=bool), 0, either + fall)

    def _with_gradient(
        self,
        samples: SmallSet,
        distances: Distances,
        similarity: Array,
        factored: Factored,
        push: Callable[[Array], Array] | None = None,
    ) -> tuple[Array, SmallSet]:
        """`push` turns the distances' cotangent into how much of each escape moves each point."""
        x, _, scale, gain, _, log_factor = samples
        value, slope = determinant(self.log, factored.inverse, factored, log_factor)
        cotangent = slope * (gain[:, None] * gain[None, :]) * self.kernel.slope(similarity) / scale
        cotangent = jnp.where(jnp.eye(len(x), dtype=bool), 0, cotangent)
        pushes = () if push is None else (push(cotangent), escapes(x.shape, x.dtype))
        grad_x, grad_weights = distances.pull_back(cotangent, *pushes)
        moved = jnp.where(distances.matrix == jnp.inf, 0, cotangent * distances.matrix)
        return value, SmallSet(
            x=grad_x,
            weights=grad_weights,
            scale=-moved.sum() / scale,
            gain=2 * (slope * similarity * gain[None, :]).sum(1),
            ridge=diagonal(slope),
            log_factor=jnp.ones_like(value) if self.log else value,
        )


def _conditioned(matrix: Array, complement: Array, parent: Array, gap: Array) -> Array:
    """The matrix with each close point's parent subtracted from its row and column."""
    is_close = gap < CLOSE

    def subtract(rows: Array) -> Array:
        theirs = rows.at[parent].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return jnp.where(is_close[:, None], rows - theirs, rows)

    differences = -subtract(subtract(complement).T)
    # An entry errs by `eps * size`, and is itself about the two gaps' product over `size`. Where
    # that is less, it is dropped. Either error moves the determinant by no more than about `eps`.
    own, root = jnp.where(is_close, gap, 0), jnp.where(is_close, jnp.sqrt(gap), 1)
    size = complement + own[:, None] + own[None, :]
    is_noise = root[:, None] * root[None, :] <= float(jnp.finfo(gap.dtype).eps) ** 0.5 * size
    differences = jnp.where(is_noise, 0, differences)
    return jnp.where(is_close[:, None] | is_close[None, :], differences, matrix)
