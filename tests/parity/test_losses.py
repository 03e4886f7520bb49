"""The token losses and `masked_loss` against PyTorch."""

import jax
import numpy as np
import optax
import pytest
import torch
from torch.nn import functional

import jaxmask as jm
from tests.helpers import assert_close
from tests.losses.token_reference import head

TOLERANCE = {np.float32: 1e-5, np.float64: 1e-12}


def assert_same(ours, theirs, x, labels):
    tensor = torch.tensor(x, requires_grad=True)
    loss = theirs(tensor, torch.tensor(labels))
    expected = loss.detach(), torch.autograd.grad(loss, tensor)[0]
    result = jax.jit(jax.value_and_grad(ours))(x, labels)
    assert result[0].dtype == x.dtype
    assert_close(result, expected, TOLERANCE[x.dtype.type])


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


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("soft", [False, True], ids=["indices", "probabilities"])
def test_cross_entropy_with_class_weights(soft, smoothing, dtype):
    weights = np.linspace(0, 2, 11, dtype=dtype)
    logits, labels = (each.reshape(36, *each.shape[2:]) for each in sequences(dtype))
    if soft:
        labels = np.random.default_rng(0).dirichlet(np.ones(11), 36).astype(dtype)
    assert_same(
        lambda x, y: jm.cross_entropy(x, y, class_weights=weights, label_smoothing=smoothing),
        lambda x, y: functional.cross_entropy(
            x, y, torch.tensor(weights), label_smoothing=smoothing
        ),
        logits,
        labels,
    )


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_linear_cross_entropy(reduction, dtype):
    *floats, labels = head(dtype)
    weights = np.linspace(0.1, 2, len(floats[1]), dtype=dtype) if reduction == "mean" else None

    def ours(hidden, table, bias):
        options = {"class_weights": weights, "reduce_axis": None if reduction == "mean" else ()}
        loss = jm.linear_cross_entropy(
            hidden, table, labels, bias=bias, label_smoothing=0.1, **options
        )
        return (loss**2).sum()

    tensors = [torch.tensor(each, requires_grad=True) for each in floats]
    loss = functional.linear_cross_entropy(
        *tensors[:2],
        torch.tensor(labels),
        linear_bias=tensors[2],
        weight=None if weights is None else torch.tensor(weights),
        reduction=reduction,
        label_smoothing=0.1,
    )
    loss = (loss**2).sum()
    expected = loss.detach(), torch.autograd.grad(loss, tensors)
    assert_close(jax.jit(jax.value_and_grad(ours, (0, 1, 2)))(*floats), expected, TOLERANCE[dtype])
