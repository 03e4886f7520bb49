"""Information and distortion of a channel that is given by logits.

The logits are the logarithms that the information needs, so this takes one logarithm per row and
column where `measures.information` takes one per entry. The rule exists to keep that saving, and
to keep a probability of zero from giving NaN.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmask._core.exponential import UNDERFLOW, exp_of_nonpositive
from jaxmask._core.precision import matmul, nan_unless
from jaxmask._information.measures import Matrix, Source


class _Saved(NamedTuple):
    """The channel is `weights / totals`, and `log_ratio` is `log(weights / p(y))`."""

    source: Source
    weights: Matrix
    totals: Source
    log_ratio: Matrix
    mean_log_ratio: Source
    distortion: Matrix
    mean_distortion: Source


@jax.custom_vjp
def softmax_channel(source: Source, logits: Matrix, distortion: Matrix) -> tuple[Array, Source]:
    """`I(X;Y)` in nats, and `E[d | x]`. An infinite distortion masks its logit."""
    return _forward(source, logits, distortion)[0]


def _forward(
    source: Source, logits: Matrix, distortion: Matrix
) -> tuple[tuple[Array, Source], _Saved]:
    forbidden = distortion == jnp.inf
    logits, distortion = jnp.where(forbidden, -jnp.inf, logits), jnp.where(forbidden, 0, distortion)
    largest = lax.stop_gradient(logits).max(1)
    is_empty = largest == -jnp.inf
    log_weights = logits - jnp.where(is_empty, 0, largest)[:, None]
    log_weights = jnp.where(log_weights < UNDERFLOW, UNDERFLOW, log_weights)
    weights = exp_of_nonpositive(log_weights)
    # Only a symbol that never occurs can do without an output.
    totals = nan_unless(~is_empty | (source == 0), jnp.where(is_empty, 1, weights.sum(1)))

    output = matmul(source / totals, weights)
    log_ratio = log_weights - jnp.log(jnp.maximum(output, jnp.finfo(output.dtype).tiny))[None]
    mean_log_ratio = (weights * log_ratio).sum(1) / totals
    mean_distortion = (weights * distortion).sum(1) / totals
    nats = (source * (mean_log_ratio - jnp.log(totals))).sum()
    saved = _Saved(source, weights, totals, log_ratio, mean_log_ratio, distortion, mean_distortion)
    return (nats, mean_distortion), saved


def _backward(saved: _Saved, cotangents: tuple[Array, Source]) -> tuple[Source, Matrix, Matrix]:
    d_nats, d_mean = cotangents
    per_nat = (d_nats * saved.source / saved.totals)[:, None]
    per_distortion = (d_mean / saved.totals)[:, None]
    # Through a softmax, each entry counts by how far it lies from its row's mean.
    information = saved.log_ratio - saved.mean_log_ratio[:, None]
    distortion = saved.distortion - saved.mean_distortion[:, None]
    return (
        d_nats * (saved.mean_log_ratio - jnp.log(saved.totals) - 1),
        saved.weights * (per_nat * information + per_distortion * distortion),
        saved.weights * per_distortion,
    )


softmax_channel.defvjp(_forward, _backward)
