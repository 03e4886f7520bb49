from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import pyversity
import torch
from dice_ml.explainer_interfaces.dice_pytorch import DicePyTorch
from dppy.exact_sampling import elementary_symmetric_polynomials
from dppy.finite_dpps import FiniteDPP
from scipy.stats import ks_2samp
from vendi_score import vendi

import jaxmask as jm
from tests.helpers import assert_close

TOLERANCE = {np.float32: 1e-5, np.float64: 1e-12}


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(0).normal(size=shape).astype(dtype)


def in_torch(fn, x):
    x = torch.tensor(x, requires_grad=True)
    value = fn(x)
    return value.detach(), torch.autograd.grad(value, x)[0]


def test_determinant_of_slices_added_to_the_norm(dtype):
    def theirs(x):
        count = x.shape[2]
        entries = [
            1 / (1 + torch.norm(x[:, :, i] - x[:, :, j]))
            for i in range(count)
            for j in range(count)
        ]
        return torch.det(torch.stack(entries).reshape(count, count)) + torch.norm(x)

    def ours(x):
        return jm.dpp_diversity(x, sample_axis=2) + jnp.linalg.norm(x)

    x = 0.3 * normal(4, 3, 6, dtype=dtype)
    assert_close(jax.value_and_grad(ours)(x), in_torch(theirs, x), TOLERANCE[dtype])


@pytest.mark.parametrize(("metric", "p"), [("euclidean", 2), ("manhattan", 1)])
def test_log_determinant_of_cdist(metric, p, dtype):
    def theirs(x):
        distances = torch.cdist(x, x, p, compute_mode="donot_use_mm_for_euclid_dist")
        return torch.logdet(1 / (1 + distances))

    x = normal(150, 20, dtype=dtype)
    ours = jax.value_and_grad(jm.log_dpp_diversity)(x, kernel=jm.InverseKernel(metric))
    assert_close(ours, in_torch(theirs, x), TOLERANCE[dtype])


@pytest.mark.parametrize(
    ("style", "kernel"),
    [("inverse_dist", jm.InverseKernel), ("exponential_dist", jm.ExponentialKernel)],
)
def test_dice(style, kernel):
    x, weights = 0.3 * normal(5, 7), np.linspace(0.5, 2, 7, dtype=np.float32)

    def theirs(x):
        dice = SimpleNamespace(total_CFs=len(x), cfs=x, feature_weights_list=torch.tensor(weights))
        dice.compute_dist = lambda a, b: DicePyTorch.compute_dist(dice, a, b)
        return DicePyTorch.dpp_style(dice, style)

    ours = jax.value_and_grad(jm.dpp_diversity)(
        x, kernel=kernel("manhattan", 1.0, weights), jitter=1e-4
    )
    assert_close(ours, in_torch(theirs, x))


@pytest.mark.parametrize("order", [0.5, 1, 2, "inf"])
def test_vendi_score(order, dtype):
    x, shares = normal(40, 6, dtype=dtype), np.linspace(1, 3, 40) / 80
    ours = jm.vendi_score(x, kernel=jm.InverseKernel(), order=float(order), weights=shares)
    matrix = np.asarray(jm.InverseKernel()(x), np.float64)
    assert_close(ours, vendi.score_K(matrix, q=order, p=shares), TOLERANCE[dtype])
    assert_close(
        jm.vendi_score(x, order=float(order)), vendi.score_dual(x, q=order), TOLERANCE[dtype]
    )


def test_coding_rate(dtype):
    def theirs(x):
        return torch.logdet(torch.eye(6, dtype=x.dtype) + 6 / (40 * 0.5**2) * x.T @ x) / 2

    x = normal(40, 6, dtype=dtype)
    assert_close(jax.value_and_grad(jm.coding_rate)(x), in_torch(theirs, x), TOLERANCE[dtype])


def test_pyversity():
    x, scores = normal(500, 32), np.random.default_rng(1).random(500)
    quality = np.exp(0.5 * (scores - scores.mean()) / scores.std())
    indices, _ = jm.select_diverse(x, 20, kernel=jm.CosineKernel(), quality=quality)
    assert indices.tolist() == pyversity.dpp(x, scores, 20, diversity=0.5).indices.tolist()


def test_dppy():
    x, quality = normal(40, 6, dtype=np.float64), np.linspace(0.5, 2, 40)
    rows = quality[:, None] * x / np.linalg.norm(x, axis=1, keepdims=True)
    theirs = FiniteDPP("likelihood", L=rows @ rows.T)
    theirs.compute_K()
    options = {"kernel": jm.CosineKernel(), "quality": quality}
    assert_close(jm.dpp_marginals(x, **options), np.diagonal(theirs.K))

    state = np.random.RandomState(0)
    expected = np.array([theirs.sample_exact_k_dpp(4, random_state=state) for _ in range(2000)])
    draws = np.asarray(jm.sample_dpp(jax.random.key(0), x, 4, shape=2000, **options)[0])
    volumes = (
        np.linalg.det(theirs.L[each[:, :, None], each[:, None]]) for each in (draws, expected)
    )
    assert ks_2samp(*volumes).pvalue > 1e-3

    total = elementary_symmetric_polynomials(np.linalg.eigvalsh(rows.T @ rows), 4)[-1, -1]
    volume = np.linalg.det(theirs.L[np.ix_(expected[0], expected[0])])
    subset = np.isin(np.arange(40), expected[0])
    assert_close(jm.dpp_log_prob(x, subset, k=4, **options), np.log(volume / total))
