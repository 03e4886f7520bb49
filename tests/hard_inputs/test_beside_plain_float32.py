"""On any kind of data, no function is much less accurate than its plain formula in float32."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxmask as jm
from tests.data import KINDS, of_kind
from tests.losses import reference

SHAPE = 48, 20
LABELS = np.arange(SHAPE[0]) % 5


def distances(x, metric="euclidean"):
    return jnp.where(jnp.eye(len(x), dtype=bool), 0, reference.distances(x, metric))


def log_det(matrix):
    return 2 * jnp.log(jnp.diagonal(jnp.linalg.cholesky(matrix))).sum()


def vendi(x):
    x = x / jnp.linalg.norm(x, axis=1, keepdims=True)
    shares = jnp.maximum(jnp.linalg.eigvalsh(x.T @ x / len(x)), 1e-30)
    return jnp.exp(-jnp.sum(shares * jnp.log(shares)))


def triplet(x):
    d, (positive, negative) = distances(x), reference.pair_masks(LABELS, np.ones(len(x), bool))
    return reference.nonzero_mean(
        d[:, :, None] - d[:, None] + 0.2, positive[:, :, None] & negative[:, None]
    )[0]


def contrastive(x):
    d, (positive, negative) = distances(x), reference.pair_masks(LABELS, np.ones(len(x), bool))
    return reference.nonzero_mean(d, positive)[0] + reference.nonzero_mean(6 - d, negative)[0]


def information(x):
    channel = 0.99 * jax.nn.softmax(x) + 0.01 / x.shape[1]
    return jnp.sum(channel * jnp.log2(channel / channel.mean(0))) / len(x)


def with_jitter(kernel):
    return functools.partial(jm.log_dpp_diversity, kernel=kernel, jitter=1e-4)


FORMULAS = {
    "nonzero_mean": (jm.nonzero_mean, lambda x: x.sum() / (x != 0).sum()),
    "masked_mean": (
        lambda x: jm.masked_mean(x, weights=x * x),
        lambda x: jnp.average(x, weights=x * x),
    ),
    "cross_entropy": (
        lambda x: jm.cross_entropy(x, LABELS),
        lambda x: optax.softmax_cross_entropy_with_integer_labels(x, LABELS).mean(),
    ),
    "triplet_loss": (lambda x: jm.triplet_loss(x, LABELS), triplet),
    "contrastive_loss": (lambda x: jm.contrastive_loss(x, LABELS, neg_margin=6.0), contrastive),
    "euclidean": (jm.pairwise_distances, distances),
    "cosine": (
        functools.partial(jm.pairwise_distances, metric="cosine"),
        functools.partial(distances, metric="cosine"),
    ),
    "gaussian determinant": (
        with_jitter(jm.ExponentialKernel("sqeuclidean", 40.0)),
        lambda x: log_det(jnp.exp(-distances(x, "sqeuclidean") / 40) + 1e-4 * jnp.eye(len(x))),
    ),
    "cosine determinant": (
        with_jitter(jm.CosineKernel()),
        lambda x: log_det(1 - distances(x, "cosine") + 1e-4 * jnp.eye(len(x))),
    ),
    "vendi_score": (jm.vendi_score, vendi),
    "coding_rate": (jm.coding_rate, lambda x: log_det(jnp.eye(20) + 80 / len(x) * x.T @ x) / 2),
    "soft_argmin": (jm.soft_argmin, lambda x: jax.nn.softmax(-x) @ jnp.arange(20, dtype=x.dtype)),
    "mutual_information": (
        lambda x: jm.mutual_information(
            jnp.full(48, 1 / 48, x.dtype), 0.99 * jax.nn.softmax(x) + 0.0005
        ),
        information,
    ),
}


@functools.cache
def with_gradient(fn):
    def step(x):
        result, pullback = jax.vjp(fn, x)
        return result, *pullback(jnp.ones_like(result))

    return jax.jit(step)


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMULAS)
@settings(max_examples=40)
@given(kind=st.sampled_from(list(KINDS)), seed=st.integers(0, 999), exponent=st.integers(-2, 2))
def test_never_much_less_accurate(name, kind, seed, exponent):
    ours, plain = map(with_gradient, FORMULAS[name])
    x = of_kind(kind, *SHAPE, seed=seed) * np.float32(4.0**exponent)
    with jax.enable_x64():
        exact = jax.device_get(plain(x.astype(float)))
    results = list(zip(ours(x), plain(x), exact, strict=True))
    if kind == "duplicated" and name == "gaussian determinant":
        results.pop()  # copies are pushed apart, where the formula has no slope
    for got, by_formula, wanted in results:
        assert np.isfinite(got).all()
        error, plain_error = (np.abs(np.float64(each) - wanted).max() for each in (got, by_formula))
        assert not error > 10 * plain_error + 1e-5 * np.abs(wanted).max() + 1e-30
