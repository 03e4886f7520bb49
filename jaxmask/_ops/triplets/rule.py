"""The sum of the hinges is linear in the distances, with each pair's count as its coefficient.

So the counts are the gradient, and neither pass needs the triplets themselves.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxmask._core.derivatives import custom_vjp
from jaxmask._core.dispatch import Implementation, Operation
from jaxmask._core.pairs import Pairs
from jaxmask._core.precision import unfolded
from jaxmask._ops.triplets import cpu, reference, xla

COUNTS = Operation(
    "triplet_counts",
    reference.counts,
    xla=Implementation(xla.counts),
    cpu=Implementation(cpu.counts, "cpu", lambda distances, *_: distances.size > 0),
)


def total_and_active(
    distances: Array, margin: Array, pairs: Pairs, shrink: Array | float = 1.0
) -> tuple[Array, Array]:
    """`reference.total_and_active`. The total is in units of `1 / shrink`, a constant."""
    return _total_and_active(distances, margin, pairs, jnp.asarray(shrink, distances.dtype))


def _forward(distances: Array, margin: Array, pairs: Pairs, shrink: Array) -> tuple[Any, Any]:
    counts = COUNTS(lax.stop_gradient(distances), unfolded(lax.stop_gradient(margin)), pairs)
    # A row's counts add up to zero, so its distances may be measured from any origin. From its
    # farthest active positive, no term is much larger than a hinge, and little cancels.
    origin = lax.stop_gradient(jnp.where(counts > 0, distances, 0)).max(1, initial=0, keepdims=True)
    # An inactive negative may be infinitely far away.
    offsets = jnp.where((distances == jnp.inf) & pairs.negative(), 0, distances - origin)
    active = jnp.abs(counts).sum() / 2
    total = jnp.sum(counts * (offsets * shrink)) + margin * shrink * active
    return (total, active), (counts, active, shrink)


def _backward(saved: Any, cotangents: tuple[Array, Array]) -> tuple[Array, Array, None, None]:
    counts, active, shrink = saved
    per_hinge = cotangents[0] * shrink
    return per_hinge * counts, per_hinge * active, None, None


_total_and_active = custom_vjp(_forward, _backward)
