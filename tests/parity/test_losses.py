"""The pair losses against pytorch-metric-learning, and the other losses against PyTorch."""

import jax
import numpy as np
import optax
import pytest
import torch
from pytorch_metric_learning import distances, losses
from pytorch_metric_learning.utils.loss_and_miner_utils import get_all_triplets_indices
from torch.nn import functional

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


def batch(dtype):
    rng = np.random.default_rng(0)
    return rng.normal(size=(60, 12)).astype(dtype), rng.choice(
        [-3, 4, 9, 50], 60, p=[0.5, 0.3, 0.15, 0.05]
    )


def assert_same(ours, theirs, x, labels):
    tensor = torch.tensor(x, requires_grad=True)
    loss = theirs(tensor, torch.tensor(labels))
    expected = loss.detach(), torch.autograd.grad(loss, tensor)[0]
    result = jax.jit(jax.value_and_grad(ours))(x, labels)
    assert result[0].dtype == x.dtype
    assert_close(result, expected, TOLERANCE[x.dtype.type])


@every_metric
def test_triplet_loss(metric, dtype):
    theirs = losses.TripletMarginLoss(0.2, distance=DISTANCES[metric])
    assert_same(lambda *args: jm.triplet_loss(*args, metric=metric), theirs, *batch(dtype))


@every_metric
def test_contrastive_loss(metric, dtype):
    near, far = MARGINS[metric]
    # For a similarity, pytorch-metric-learning's margins are similarities too.
    margins = (1 - near, 1 - far) if metric == "cosine" else (near, far)
    assert_same(
        lambda *args: jm.contrastive_loss(*args, pos_margin=near, neg_margin=far, metric=metric),
        losses.ContrastiveLoss(*margins, distance=DISTANCES[metric]),
        *batch(dtype),
    )


def test_the_default_triplet_margin_loss():
    def ours(x, labels):
        return jm.triplet_loss(x / (x**2).sum(1, keepdims=True) ** 0.5, labels, margin=0.05)

    assert_same(ours, losses.TripletMarginLoss(), *batch(np.float32))


def test_count_triplets_of_a_tensor():
    labels = torch.tensor(batch(np.float32)[1])
    assert jm.count_triplets(labels) == len(get_all_triplets_indices(labels)[0])


def sequences(dtype):
    rng = np.random.default_rng(0)
    labels = np.where(rng.random((4, 9)) < 0.3, -100, rng.integers(11, size=(4, 9)))
    return 3 * rng.normal(size=(4, 9, 11)).astype(dtype), labels


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_cross_entropy(smoothing, dtype):
    assert_same(
        lambda x, y: jm.cross_entropy(x, y, label_smoothing=smoothing),
        lambda x, y: functional.cross_entropy(x.movedim(-1, 1), y, label_smoothing=smoothing),
        *sequences(dtype),
    )


def test_cross_entropy_without_reduction(dtype):
    assert_same(
        lambda x, y: (jm.cross_entropy(x, y, reduce_axis=()) ** 2).sum(),
        lambda x, y: (functional.cross_entropy(x.movedim(-1, 1), y, reduction="none") ** 2).sum(),
        *sequences(dtype),
    )


def test_masked_loss(dtype):
    def ours(x, y):
        return jm.masked_loss(optax.huber_loss)(x[..., 0], y.astype(x.dtype), where=y >= 0)

    def theirs(x, y):
        return functional.huber_loss(x[..., 0][y >= 0], y[y >= 0].to(x.dtype))

    assert_same(ours, theirs, *sequences(dtype))


def test_cross_entropy_with_class_weights(dtype):
    weights = np.linspace(0.1, 2, 11, dtype=dtype)
    assert_same(
        lambda x, y: jm.cross_entropy(x, y, weights=jax.numpy.asarray(weights)[y]),
        lambda x, y: functional.cross_entropy(x.movedim(-1, 1), y, torch.tensor(weights)),
        *sequences(dtype),
    )
