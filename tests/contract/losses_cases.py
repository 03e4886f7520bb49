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


def cross_entropy(logits, weights, smoothing, **rest):
    return jm.cross_entropy(logits, weights=weights, label_smoothing=smoothing, **rest)


def triplet_loss(embeddings, margin, **rest):
    return jm.triplet_loss(embeddings, margin=margin, **rest)


def contrastive_loss(embeddings, pos_margin, neg_margin, **rest):
    return jm.contrastive_loss(embeddings, pos_margin=pos_margin, neg_margin=neg_margin, **rest)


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
    Case("triplet_loss", triplet_loss, (x, 0.3), all_pairs=True, **labelled),
    Case("contrastive_loss", contrastive_loss, (x, 2.5, 3.0), all_pairs=True, **labelled),
    Case(
        "masked_loss",
        masked_loss,
        (x, rng.normal(size=x.shape), 1.5),
        {"where": kept},
        into_domain=lambda x: x + 0.25,
        **masked,
    ),
]
