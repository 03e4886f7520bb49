"""Information and distortion of a channel that is given by logits.

The logits are the logarithms that the information needs, so this takes one logarithm per row and
column where `mutual_information` takes one per entry. The rule exists to keep that saving, and
to keep a probability of zero from giving NaN.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmask._core.derivatives import custom_vjp
from jaxmask._core.precision import matmul, nan_unless
from jaxmask._information.measures import Matrix, Source
from jaxmask._ops.softmax import exp_of_nonpositive, log_weights, softmax


class _Saved(NamedTuple):
    """The channel is `weights / totals`, and `log_ratio` is `log(weights / p(y))`."""

    source: Source
    weights: Matrix
    totals: Source
    log_ratio: Matrix
    mean_log_ratio: Source
    distortion: Matrix
    mean_distortion: Source


def _forward(
    source: Source, logits: Matrix, distortion: Matrix
) -> tuple[tuple[Array, Source], _Saved]:
    """`I(X;Y)` in nats, and `E[d | x]`. An infinite distortion masks its logit."""
    forbidden = distortion == jnp.inf
    logits, distortion = jnp.where(forbidden, -jnp.inf, logits), jnp.where(forbidden, 0, distortion)
    temperature = jnp.ones((), logits.dtype)
    peak, totals, is_empty, _ = softmax(logits, (1,), temperature=temperature)
    exponents = log_weights(logits, peak, temperature)
    weights = exp_of_nonpositive(exponents)
    # Only a symbol that never occurs can do without an output.
    totals = nan_unless(~is_empty[:, 0] | (source == 0), totals[:, 0])

    output = matmul(source / totals, weights)
    log_ratio = exponents - jnp.log(jnp.maximum(output, jnp.finfo(output.dtype).tiny))[None]
    mean_log_ratio = (weights * log_ratio).sum(1) / totals
    mean_distortion = (weights * distortion).sum(1) / totals
    nats = (source * (mean_log_ratio - jnp.log(totals))).sum()
    saved = _Saved(source, weights, totals, log_ratio, mean_log_ratio, distortion, mean_distortion)
    return (nats, mean_distortion), saved


def _backward(saved: _Saved, cotangents: tuple[Array, Source]) -> tuple[Source, Matrix, Matrix]:
    grad_nats, grad_mean = cotangents
    per_nat = (grad_nats * saved.source / saved.totals)[:, None]
    per_distortion = (grad_mean / saved.totals)[:, None]
    # Through a softmax, each entry counts by how far it lies from its row's mean.
    information = saved.log_ratio - saved.mean_log_ratio[:, None]
    distortion = saved.distortion - saved.mean_distortion[:, None]
    return (
        grad_nats * (saved.mean_log_ratio - jnp.log(saved.totals) - 1),
        saved.weights * (per_nat * information + per_distortion * distortion),
        saved.weights * per_distortion,
    )


softmax_channel = custom_vjp(_forward, _backward)
