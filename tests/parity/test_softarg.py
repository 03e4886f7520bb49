import jax
import numpy as np
import pytest
import torch
from kornia.geometry.subpix import spatial_soft_argmax2d

import jaxmask as jm
from tests.helpers import assert_close

TOLERANCE = {np.float32: 5e-6, np.float64: 1e-13}


def assert_agree(ours, theirs, dtype, *arrays):
    """In value, and in the gradient of every array."""
    arrays = [np.asarray(each, dtype) for each in arrays]
    tensors = [torch.tensor(each, requires_grad=True) for each in arrays]
    expected = theirs(*tensors)
    cotangent = np.random.default_rng(1).uniform(size=expected.shape).astype(dtype)
    gradients = torch.autograd.grad(expected, tensors, torch.tensor(cotangent))

    value, pullback = jax.vjp(ours, *arrays)
    assert value.dtype == dtype
    assert_close((value, pullback(cotangent)), (expected.detach(), gradients), TOLERANCE[dtype])


def test_disparity_regression(dtype):
    def ours(costs, temperature, disparities):
        return jm.soft_argmin(costs, axis=1, temperature=temperature, positions=disparities)

    def theirs(costs, temperature, disparities):
        return (torch.softmax(-costs / temperature, 1) * disparities.view(1, -1, 1, 1)).sum(1)

    costs = (
        np.random.default_rng(0).normal(size=(2, 48, 6, 10)) + np.linspace(0, 3, 48)[:, None, None]
    )
    assert_agree(ours, theirs, dtype, costs, 0.5, 4 * np.arange(48))


def test_top_k_regression(dtype):
    def theirs(scores):
        best, bins = scores.topk(3, dim=1)
        return (best.softmax(1) * bins).sum(1)

    scores = np.random.default_rng(0).normal(size=(2, 48, 6, 10))
    assert_agree(lambda scores: jm.soft_argmax(scores, axis=1, top_k=3), theirs, dtype, scores)


@pytest.mark.parametrize("normalized", [False, True])
def test_kornia_heat_maps(dtype, normalized):
    def ours(heat_maps):
        positions = (np.linspace(-1, 1, 12), np.linspace(-1, 1, 16)) if normalized else None
        return jm.soft_argmax(heat_maps, axis=(3, 2), temperature=0.5, positions=positions)

    def theirs(heat_maps):
        return spatial_soft_argmax2d(heat_maps, 0.5, normalized_coordinates=normalized)

    assert_agree(ours, theirs, dtype, np.random.default_rng(0).normal(size=(2, 5, 16, 12)))
