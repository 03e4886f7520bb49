"""The guards around a softmax. Its users' backward passes recompute the weights from its peak."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmask._core.dispatch import Implementation, Operation
from jaxmask._ops.reduce import sums
from jaxmask._ops.softmax import cpu, gpu, reference
from jaxmask._ops.tuning import Accelerator

EXP = Operation(
    "exp",
    reference.exp_of_nonpositive,
    cpu=Implementation(cpu.exp_of_nonpositive, "cpu", lambda x: x.dtype == jnp.float32),
)
# The exponential of this is exactly zero, in float64 too.
_UNDERFLOW = -1000


@jax.custom_jvp
def exp_of_nonpositive(x: Array) -> Array:
    """`exp(x)` for `x <= 0`. The CPU's bit operations have no derivative of their own."""
    return EXP(x)


exp_of_nonpositive.defjvps(lambda tangent, result, x: tangent * result)


class Softmax(NamedTuple):
    """The probabilities are `exp(log_weights(scores, peak)) / total`. Reduced axes have size 1.

    The peak stays apart from the log of the total: added to it, a large one would round it away.
    Where all scores are masked, `is_empty` is true, the peak is 0 and the total is 1.
    """

    peak: Array
    total: Array
    is_empty: Array
    means: tuple[Array, ...]


def softmax(
    scores: Array,
    axes: tuple[int, ...],
    *values: Array,
    peak: Array | None = None,
    temperature: Array | None = None,
    exp: Callable[[Array], Array] = exp_of_nonpositive,
) -> Softmax:
    """The softmax over `axes`, and the mean of each of `values` under it, in one pass.

    Pass the largest score as `peak` if it is known already.
    """
    if peak is None:
        peak = jnp.expand_dims(lax.stop_gradient(scores).max(axes), axes)
    peak = jnp.where(peak == -jnp.inf, 0, peak)
    weights = exp(log_weights(scores, peak, temperature))
    total, *moments = sums([weights, *(weights * x for x in values)], axes, costly=bool(values))
    is_empty = total == 0
    total = jnp.where(is_empty, 1, total)
    return Softmax(peak, total, is_empty, tuple(moment / total for moment in moments))


def _two_passes(
    scores: Array, peak: Array | None, exp: Callable[[Array], Array]
) -> tuple[Array, Array]:
    return softmax(scores, (scores.ndim - 1,), peak=peak, exp=exp)[:2]


def _one_pass(
    scores: Array, peak: Array | None, exp: Callable[[Array], Array]
) -> tuple[Array, Array]:
    return _online(scores)


@jax.custom_jvp
def _online(scores: Array) -> tuple[Array, Array]:
    peak, total = gpu.peak_and_total(scores)
    return jnp.where(peak == -jnp.inf, 0, peak), jnp.where(peak == -jnp.inf, 1, total)


@_online.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> Any:
    """The peak is a constant, as in `softmax`."""
    peak, total = _online(*primals)
    moved = (jnp.exp(log_weights(*primals, peak)) * tangents[0]).sum(-1, keepdims=True)
    return (peak, total), (jnp.zeros_like(peak), moved)


# The `peak` and `total` of the softmax over the last axis. A second pass can use a known peak.
peak_and_total = Operation(
    "peak_and_total",
    _two_passes,
    online=Implementation(
        _one_pass, "cuda", lambda x, peak, exp: x.shape[-1] >= Accelerator.LONG_SOFTMAX
    ),
)


def log_weights(scores: Array, peak: Array, temperature: Array | None = None) -> Array:
    """With a temperature they are kept finite, so that a masked score's derivatives are zero."""
    gaps = scores - peak
    if temperature is None:
        return gaps
    floor = lax.stop_gradient(_UNDERFLOW * temperature)
    return jnp.where(gaps < floor, floor, gaps) * (1 / temperature)
