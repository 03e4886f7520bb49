"""The sum of the hinges is linear in the distances, with each pair's count as its coefficient.

So the counts are the gradient, and neither pass needs the triplets themselves.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxmask._core.branching import only_if
from jaxmask._core.dispatch import Implementation, Operation
from jaxmask._core.pairs import Pairs
from jaxmask._core.precision import unfolded
from jaxmask._ops.triplets import by_comparing, by_sorting, reference
from jaxmask._ops.triplets.reference import Kind, Tally
from jaxmask._ops.tuning import CPU, Accelerator, TripletPasses


def _by_class_size(
    passes: TripletPasses, arguments: tuple[Array, Array, Array, Pairs], kind: Kind, mirrored: bool
) -> Tally:
    """Comparing takes as long as the largest class, and sorting as the log of the references."""
    distances, _, _, pairs = arguments
    references = distances.shape[1]
    if distances.size * references <= CPU.FEW_TRIPLETS:
        return reference.tally(*arguments, kind=kind, mirrored=mirrored)
    compare = functools.partial(by_comparing.tally, *arguments, kind, mirrored, passes)
    if references <= passes.sort_above:
        return compare()
    return only_if(
        jnp.asarray(pairs.anchors.positives).max() > passes.sort_above,
        lambda: by_sorting.tally(*arguments, kind).with_transpose(mirrored),
        compare,
    )


def _on_cpu(*arguments: Any, kind: Kind, mirrored: bool) -> Tally:
    return _by_class_size(CPU.TRIPLET_PASSES, arguments, kind, mirrored)


def _elsewhere(*arguments: Any, kind: Kind, mirrored: bool) -> Tally:
    """An accelerator transposes quickly, and its matmul need not be symmetric bit for bit."""
    tally = _by_class_size(Accelerator.TRIPLET_PASSES, arguments, kind, mirrored=False)
    return tally.with_transpose(mirrored)


TALLY = Operation(
    "triplet_tally",
    reference.tally,
    xla=Implementation(_elsewhere),
    cpu=Implementation(_on_cpu, "cpu"),
)


def total_and_active(
    distances: Array, margin: Array, shrink: Array, pairs: Pairs, *, kind: Kind, mirrored: bool
) -> tuple[Array, Array]:
    """The sum of the active hinges times `shrink`, a constant, and their number.

    `pairs` has its classes. If `mirrored`, the distances are a whole symmetric matrix, and get a
    symmetric cotangent.
    """
    constants = jax.lax.stop_gradient((margin, shrink))
    gaps, active, _ = _tally(kind, mirrored, distances, *constants, pairs)
    return gaps + margin * shrink * active, active


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _tally(
    kind: Kind, mirrored: bool, distances: Array, margin: Array, shrink: Array, pairs: Pairs
) -> Tally:
    return TALLY(distances, unfolded(margin), shrink, pairs, kind=kind, mirrored=mirrored)


@_tally.defjvp
def _(kind: Kind, mirrored: bool, primals: Any, tangents: Any) -> tuple[Tally, Tally]:
    tally, shrink = _tally(kind, mirrored, *primals), primals[2]
    gaps = jnp.sum(tally.counts * tangents[0]) * (shrink / (1 + mirrored))
    return tally, Tally(gaps, jnp.zeros_like(tally.active), jnp.zeros_like(tally.counts))
