import jax.numpy as jnp
import numpy as np

import jaxmask as jm
from tests.contract.case import Case

rng = np.random.default_rng(0)
kept = np.array([1, 1, 0, 1, 1, 1, 0, 0, 0, 1, 1, 1], bool)  # one device has nothing to average
labels = np.array([2, 0, 1, 2, 4, 0, 2, 1, 0, 2, 0, 4])
x = rng.normal(size=(12, 5))
masked = {"hidden": ~kept[:, None], "axis_name": True}
labelled = {"data": {"labels": labels, "where": kept}, **masked}
segments = (np.arange(12) + 1) % 4 - 1
table = rng.normal(size=(5, 3))
options = rng.uniform(0.5, 2, 12), 0.1, rng.uniform(0.5, 2, 5), 0.05, 3.0


def cross_entropy(logits, weights, smoothing, **rest):
    return jm.cross_entropy(logits, weights=weights, label_smoothing=smoothing, **rest)


def with_options(loss):
    """`loss`, taking each float option after its own arrays."""
    names = "weights", "label_smoothing", "class_weights", "z_loss", "soft_cap"
    return lambda *floats, **rest: loss(
        *floats[:-5], **dict(zip(names, floats[-5:], strict=True)), **rest
    )


def of_probabilities(logits, labels, **rest):
    labels = labels.astype(np.float32) if labels.dtype == np.int32 else labels
    return jm.cross_entropy(logits, labels, num_segments=3, **rest)


def linear_cross_entropy(hidden, table, bias, **rest):
    return jm.linear_cross_entropy(hidden, table, bias=bias, **rest)


def masked_loss(x, target, scale, **rest):
    def squared_log_ratio(x, target):
        dtype = np.float32 if x.dtype == np.int32 else x.dtype
        x, target, factor = (jnp.asarray(each, dtype) for each in (x, target, scale))
        return jnp.log(factor * (x / target) ** 2).sum(-1) ** 2

    return jm.masked_loss(squared_log_ratio)(x, target, **rest)


CASES = [
    Case(
        "cross_entropy",
        cross_entropy,
        (x, rng.uniform(0.5, 2, 12), 0.1),
        any_batch=True,
        **labelled,
    ),
    Case(
        "cross_entropy of probabilities",
        with_options(of_probabilities),
        (x, rng.dirichlet(np.ones(5), 12), *options),
        {"where": kept, "segments": segments},
        any_batch=True,
        **masked,
    ),
    Case(
        "linear_cross_entropy",
        with_options(linear_cross_entropy),
        (x[:, :3], table, rng.normal(size=5), *options),
        any_batch=True,
        follows_matmul=True,
        **labelled,
    ),
    Case(
        "masked_loss",
        masked_loss,
        (x, rng.normal(size=x.shape), 1.5),
        {"where": kept},
        into_domain=lambda x: x + 0.25,
        **masked,
    ),
]
