import functools

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmask._core.pairs import Anchors, Pairs
from jaxmask._ops.examples import Example
from jaxmask._ops.triplets import Kind, rule, total_and_active, with_classes

_MARGIN = 2.0


def _batch(
    anchors: int, count: int, classes: int, rng: np.random.Generator, size: int
) -> tuple[np.ndarray, ...]:
    """Integer distances, so that there are ties and no rounding."""
    distances = rng.integers(50, size=(anchors, count)).astype(np.float32)
    return distances, rng.integers(classes, size=count), rng.random(count) < 0.9


def _pairs(anchors: int, labels: Array, kept: Array) -> Pairs:
    own = Anchors(labels[:anchors], kept[:anchors], jnp.arange(anchors, dtype=jnp.int32))
    return Pairs(own, labels, kept)


def _mean(kind: Kind, distances: Array, labels: Array, kept: Array) -> Array:
    pairs = with_classes(_pairs(len(distances), labels, kept))
    margin, shrink = jnp.array([_MARGIN, 1], distances.dtype)
    return jnp.divide(
        *total_and_active(distances, margin, shrink, pairs, kind=kind, mirrored=False)
    )


def _plain_mean(kind: Kind, distances: Array, labels: Array, kept: Array) -> Array:
    pairs = _pairs(len(distances), labels, kept)
    gaps = distances[:, :, None] - distances[:, None, :]
    active = pairs.positive()[:, :, None] & pairs.negative()[:, None, :] & (gaps > -_MARGIN)
    active &= gaps < 0 if kind == "semihard" else True
    return jnp.where(active, gaps + _MARGIN, 0).sum() / active.sum(dtype=gaps.dtype)


def _example(name: str, kind: Kind, *sizes: int) -> Example:
    run, plain = (functools.partial(each, kind) for each in (_mean, _plain_mean))
    arguments = functools.partial(_batch, *sizes)
    return Example(rule.TALLY, name, run, plain, arguments, is_typical=kind == "all")


EXAMPLES = [
    _example("the mean active hinge", "all", 250, 250, 12),
    _example("semihard triplets of large classes", "semihard", 20, 640, 2),
]
