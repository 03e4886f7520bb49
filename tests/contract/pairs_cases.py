import numpy as np

import jaxmask as jm
from tests.contract.case import Case

rng = np.random.default_rng(0)
kept = np.array([1, 1, 0, 1, 1, 1, 0, 0, 0, 1, 1, 1], bool)  # one device has no anchor
labels = np.array([2, 0, 1, 2, 4, 0, 2, 1, 0, 2, 0, 4])
x, references = rng.normal(size=(2, 12, 5))
data = {"labels": labels, "where": kept}
bank = {"reference_labels": np.roll(labels, 1), "reference_where": kept[::-1].copy()}
# Up to a few thousand samples are one slab, which holds all pairs.
shared = {"hidden": ~kept[:, None], "axis_name": True, "all_pairs": True}


def triplet_loss(embeddings, margin, **rest):
    return jm.triplet_loss(embeddings, margin=margin, **rest)


def batch_hard(embeddings, references, margin, **rest):
    return triplet_loss(embeddings, margin, references=references, mining="batch_hard", **rest)


def contrastive_loss(embeddings, pos_margin, neg_margin, **rest):
    return jm.contrastive_loss(embeddings, pos_margin=pos_margin, neg_margin=neg_margin, **rest)


def info_nce_loss(embeddings, temperature, **rest):
    return jm.info_nce_loss(embeddings, temperature=temperature, **rest)


CASES = [
    Case("triplet_loss", triplet_loss, (x, 0.3), data, **shared),
    Case("triplet_loss, batch-hard", batch_hard, (x, references, 0.3), data | bank, **shared),
    Case("contrastive_loss", contrastive_loss, (x, 2.5, 3.0), data, **shared),
    Case("info_nce_loss", info_nce_loss, (x, 0.2), data, **shared),
]
