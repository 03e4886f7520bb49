"""The pair losses against pytorch-metric-learning."""

import functools

import jax
import numpy as np
import pytest
import torch
from pytorch_metric_learning import distances, losses, miners
from pytorch_metric_learning.utils.loss_and_miner_utils import get_all_triplets_indices

import jaxmask as jm
from tests.helpers import assert_close

TOLERANCE = {np.float32: 1e-5, np.float64: 1e-12}
DISTANCES = {
    "euclidean": distances.LpDistance(normalize_embeddings=False),
    "sqeuclidean": distances.LpDistance(normalize_embeddings=False, power=2),
    "manhattan": distances.LpDistance(normalize_embeddings=False, p=1),
    "cosine": distances.CosineSimilarity(),
}
MARGINS = {"euclidean": (3, 5), "sqeuclidean": (9, 25), "manhattan": (9, 15), "cosine": (0.5, 1.1)}
every_metric = pytest.mark.parametrize(
    ("metric", "dtype"),
    [*((metric, np.float32) for metric in DISTANCES), ("euclidean", np.float64)],
    indirect=["dtype"],
)


def batch(dtype, samples=60):
    rng = np.random.default_rng(samples)
    labels = rng.choice([-3, 4, 9, 50], samples, p=[0.5, 0.3, 0.15, 0.05])
    labels[0] = samples  # an anchor with no positive
    return rng.normal(size=(samples, 12)).astype(dtype), labels


def assert_same(ours, loss, dtype, miner=None, has_references=False):
    sets, labels = zip(*[batch(dtype), batch(dtype, 45)][: 1 + has_references], strict=True)
    tensors = [torch.tensor(each, requires_grad=True) for each in sets]
    arguments = [
        each for pair in zip(tensors, map(torch.tensor, labels), strict=True) for each in pair
    ]
    value = loss(*arguments[:2], miner and miner(*arguments), *arguments[2:])

    def of_sets(sets):
        bank = {"references": sets[1], "reference_labels": labels[1]} if has_references else {}
        return ours(sets[0], labels[0], **bank)

    result = jax.jit(jax.value_and_grad(of_sets))(sets)
    assert result[0].dtype == dtype
    assert_close(result, (value.detach(), torch.autograd.grad(value, tensors)), TOLERANCE[dtype])


@every_metric
def test_triplet_loss(metric, dtype):
    theirs = losses.TripletMarginLoss(0.2, distance=DISTANCES[metric])
    assert_same(functools.partial(jm.triplet_loss, metric=metric), theirs, dtype)


@pytest.mark.parametrize(
    ("mining", "has_references"),
    [("semihard", False), ("hard", True), ("batch_hard", False), ("batch_hard", True)],
)
def test_miners(mining, has_references):
    distance = DISTANCES["euclidean"]
    if mining == "batch_hard":
        miner = miners.BatchHardMiner(distance=distance)
    else:
        miner = miners.TripletMarginMiner(0.2, mining, distance=distance)
    theirs = losses.TripletMarginLoss(0.2, distance=distance)
    ours = functools.partial(jm.triplet_loss, mining=mining)
    assert_same(ours, theirs, np.float32, miner, has_references)


def contrastive_losses(metric):
    near, far = MARGINS[metric]
    # For a similarity, pytorch-metric-learning's margins are similarities too.
    margins = (1 - near, 1 - far) if metric == "cosine" else (near, far)
    ours = functools.partial(jm.contrastive_loss, pos_margin=near, neg_margin=far, metric=metric)
    return ours, losses.ContrastiveLoss(*margins, distance=DISTANCES[metric])


@every_metric
def test_contrastive_loss(metric, dtype):
    assert_same(*contrastive_losses(metric), dtype)


def test_contrastive_loss_with_references():
    assert_same(*contrastive_losses("euclidean"), np.float32, has_references=True)


@pytest.mark.parametrize(
    ("metric", "has_references", "dtype"),
    [("cosine", False, np.float32), ("cosine", True, np.float32), ("euclidean", False, np.float64)],
    indirect=["dtype"],
)
def test_supcon(metric, has_references, dtype):
    ours = functools.partial(jm.info_nce_loss, metric=metric)
    theirs = losses.SupConLoss(0.1, distance=DISTANCES[metric])
    assert_same(ours, theirs, dtype, has_references=has_references)


def test_nt_xent_where_each_anchor_has_one_positive():
    views = np.arange(60) % 30
    assert_same(
        lambda x, _: jm.info_nce_loss(x, views, temperature=0.07),
        lambda x, *_: losses.NTXentLoss()(x, torch.tensor(views)),
        np.float32,
    )


def test_the_default_triplet_margin_loss():
    def ours(x, labels):
        return jm.triplet_loss(x / (x**2).sum(1, keepdims=True) ** 0.5, labels, margin=0.05)

    assert_same(ours, losses.TripletMarginLoss(), np.float32)


def test_count_triplets_of_tensors():
    labels, others = (torch.tensor(batch(np.float32, each)[1]) for each in (60, 45))
    assert jm.count_triplets(labels) == len(get_all_triplets_indices(labels)[0])
    expected = len(get_all_triplets_indices(labels, others)[0])
    assert jm.count_triplets(labels, reference_labels=others) == expected
