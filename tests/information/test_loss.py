import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from scipy.stats import entropy

import jaxmask as jm
from tests.helpers import assert_close, assert_finite
from tests.information.sources import hamming, hamming_rate
from tests.information.test_measures import reference

STEPS = 4000
WIDTHS = (4, 6, 8, 16, 32, 32, 16, 8, 6, 4)
loss_and_gradient = jax.jit(jax.value_and_grad(jm.rate_distortion_loss, (0, 1, 2, 3)))


def minimise(loss, params, carried, learning_rate):
    """`loss(params, carried)` gives the loss and what the next step is to carry."""
    optimizer = optax.adam(optax.exponential_decay(learning_rate, STEPS, 0.01), b2=0.9)

    def step(state, _):
        params, moments, carried = state
        gradient, carried = jax.grad(loss, has_aux=True)(params, carried)
        updates, moments = optimizer.update(gradient, moments)
        return (optax.apply_updates(params, updates), moments, carried), None

    return jax.lax.scan(step, (params, optimizer.init(params), carried), length=STEPS)[0][2]


def trained_channel(source, distortion, limit, **options):
    def loss(logits, _):
        value = jm.rate_distortion_loss(source, logits, distortion, limit, **options)
        return value, jax.nn.softmax(logits)

    start = jnp.zeros(distortion.shape)
    return minimise(loss, start, start, 0.03)


@jax.jit
@chex.assert_max_traces(1)
def channels_learned_by_networks(source):
    def loss(layers, previous):
        hidden = previous.ravel()
        for weights, bias in layers[:-1]:
            hidden = jax.nn.relu(hidden @ weights + bias)
        logits = (hidden @ layers[-1][0] + layers[-1][1]).reshape(2, 2)
        return jm.rate_distortion_loss(source, logits, hamming(2), 0.1), jax.nn.softmax(logits)

    rng = np.random.default_rng(0)
    starts = [
        (rng.normal(size=(32, n, m)) / np.sqrt(n), np.zeros((32, m)))
        for n, m in itertools.pairwise(WIDTHS)
    ]
    return jax.vmap(lambda layers: minimise(loss, layers, jnp.full((2, 2), 0.5), 3e-3))(starts)


@pytest.mark.parametrize("source", [[0.5, 0.5], [0.2, 0.8]], ids=str)
def test_a_network_fed_its_own_channel_reaches_the_curve(source):
    channels = np.asarray(channels_learned_by_networks(np.array(source)), np.float64)
    rates = np.array([reference(np.array(source), channel) for channel in channels])
    distortions = np.einsum("x,sxy,xy->s", source, channels, hamming(2))
    reached = (np.abs(rates - hamming_rate(source, 0.1)) < 1e-3) & (distortions < 0.1 + 5e-4)
    print(f"source {source}: {reached.sum()} of 32 starts reach R(D) within 1e-3 bits")
    assert reached.sum() >= 26


@pytest.mark.parametrize(("alpha", "settled"), [(1.0, 1 / 3), (None, 0.1)])
def test_too_small_an_alpha_breaks_the_limit(alpha, settled):
    channel = trained_channel([0.5, 0.5], hamming(2), 0.1, alpha=alpha)
    assert_close(jm.expected_distortion([0.5, 0.5], channel, hamming(2)), settled, 0, atol=1e-3)


def test_each_symbol_meets_its_own_limit():
    channel = trained_channel([0.2, 0.8], hamming(2), np.array([0.05, 0.2]))
    assert_close(channel, np.array([[0.95, 0.05], [0.2, 0.8]]), 1e-3)


def test_a_source_with_one_symbol_is_still_held_to_the_limit():
    assert trained_channel([1.0, 0.0], hamming(2), 0.1)[0, 1] <= 0.1


@given(st.integers(0, 999), st.sampled_from([1e-12, 1.0, 1e12]), st.booleans())
def test_against_float64(seed, scale, per_symbol):
    rng = np.random.default_rng(seed)
    source = np.append(rng.dirichlet(np.ones(4)), 0)
    logits = np.float32(rng.choice([1, 100]) * rng.normal(size=(5, 7)))
    distortion = scale * rng.random((5, 7))
    least = distortion.min(1)
    limit = least + 0.1 * scale if per_symbol else source @ least + 0.1 * scale

    channel = softmax(logits.astype(np.float64), 1)
    overshoot = (channel * distortion).sum(1) - limit
    penalty = source @ np.maximum(overshoot, 0) if per_symbol else max(source @ overshoot, 0)
    alpha = entropy(source, base=2) / (0.1 * scale * (source[:4].min() if per_symbol else 1))
    with jax.debug_nans():
        value, gradient = loss_and_gradient(source, logits, distortion, np.asarray(limit))
    assert_close(value, reference(source, channel) + alpha * penalty)
    assert_finite(gradient)
    # The default is a constant to the gradient.
    assert_close(gradient, loss_and_gradient(source, logits, distortion, limit, alpha=alpha)[1])


@pytest.mark.parametrize("limit", [0.0, -1.0, np.inf, [0.0, 0.3], [np.inf, np.inf]])
def test_limits_at_and_past_the_ends_stay_finite(limit):
    arrays = jnp.array([0.2, 0.8]), jnp.eye(2), hamming(2), jnp.array(limit)
    with jax.debug_nans():
        assert_finite(loss_and_gradient(*arrays))


def test_pairs_that_cannot_occur():
    source = jnp.array([0.5, 0.5, 0.0])
    distortion = jnp.array([[0, np.inf, 1], [2, 0, 1], [np.inf, np.inf, np.inf]])
    logits = jnp.array([[0, 500, 0], [-np.inf, 0, 0], [0, 0, 0]])
    with jax.debug_nans():
        value, gradient = loss_and_gradient(source, logits, distortion, 0.5)
    assert_close(value, 0.5)  # half of the symbols are erased
    assert_finite(gradient)
    assert np.isnan(jm.rate_distortion_loss([0.5, 0.25, 0.25], logits, distortion, 0.5))


def test_faults():
    assert np.isnan(jm.rate_distortion_loss([2, 8], np.eye(2), hamming(2), 0.1))
    assert np.isnan(jm.rate_distortion_loss([0.2, 0.8], np.eye(2), hamming(2), 0.1, alpha=-1))
    assert np.isnan(jm.rate_distortion_loss([0.2, 0.8], np.eye(2), hamming(2), np.nan))
    with pytest.raises(ValueError, match="one limit per source symbol"):
        jm.rate_distortion_loss([0.2, 0.8], np.eye(2), hamming(2), [0.1, 0.2, 0.3])
