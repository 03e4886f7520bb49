import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import rel_entr

import jaxmask as jm
from tests.helpers import assert_close, assert_finite
from tests.information.sources import hamming

NOISY = np.array([[0.9, 0.1], [0.1, 0.9]])
information_and_gradient = jax.jit(jax.value_and_grad(jm.mutual_information, (0, 1)))


def reference(source, channel):
    joint = source[:, None] * channel
    return rel_entr(joint, np.outer(source, joint.sum(0))).sum() / np.log(2)


def test_a_source_that_is_not_uniform():
    assert_close(jm.mutual_information([0.2, 0.8], NOISY), 0.357751)
    assert_close(jm.mutual_information([0.2, 0.8], NOISY, base=math.e), 0.357751 * math.log(2))


@pytest.mark.parametrize(("source", "bits"), [([0.5, 0.5], 1), ([1.0, 0.0], 0)])
def test_identity_channel(source, bits):
    value, gradient = information_and_gradient(jnp.array(source), jnp.eye(2))
    assert_close(value, bits, 1e-6)
    assert_finite(gradient)
    assert gradient[1][0, 1] <= 0


def test_equal_rows_carry_nothing():
    rng = np.random.default_rng(0)
    sources, rows = rng.dirichlet(np.ones(7), 200), rng.dirichlet(np.ones(5), (200, 1))
    bits = jax.vmap(jm.mutual_information)(sources, np.repeat(rows, 7, axis=1))
    assert bits.min() >= 0
    assert bits.max() < 1e-13


def test_a_weak_channel_keeps_its_digits():
    channel = 0.5 + 2.0**-12 * np.array([[1, -1], [-1, 1]])
    source = np.array([0.25, 0.75])
    assert_close(jm.mutual_information(source, channel), reference(source, channel), 1e-3)


@given(st.integers(0, 999), st.sampled_from([0.02, 0.3, 30.0]), st.sampled_from([1e-12, 1.0, 1e12]))
def test_against_float64(seed, concentration, scale):
    rng = np.random.default_rng(seed)
    source, channel = (
        np.round(rng.dirichlet(np.full(size, concentration), rows), 20)
        for size, rows in [(9, None), (6, 9)]
    )
    distortion = scale * rng.random((9, 6))
    with jax.debug_nans():
        bits, gradient = information_and_gradient(source, channel)
    assert_close(bits, reference(source, channel), 1e-6, atol=2e-7)
    assert_finite(gradient)
    expected = np.einsum("x,xy,xy", source, channel, distortion)
    assert_close(jm.expected_distortion(source, channel, distortion), expected, 1e-6)


def test_a_forbidden_pair_costs_nothing_until_it_is_used():
    distortion = jnp.array([[0, np.inf], [1, 0]])
    measure = jax.value_and_grad(jm.expected_distortion, (0, 1, 2))
    value, gradient = measure(jnp.array([0.5, 0.5]), jnp.array([[1, 0], [0.5, 0.5]]), distortion)
    assert value == 0.25
    assert_finite(gradient)
    assert jm.expected_distortion([0.5, 0.5], NOISY, distortion) == np.inf
    assert_close(jm.expected_distortion([0, 1], NOISY, distortion), 0.1)


def test_probabilities_rounded_to_bfloat16_are_accepted():
    source, channel = jnp.array([0.2, 0.8], jnp.bfloat16), jnp.asarray(NOISY, jnp.bfloat16)
    assert_close(jm.mutual_information(source, channel), 0.357751, 1e-2)


@pytest.mark.parametrize(
    ("source", "channel"),
    [
        ([2.0, 8.0], NOISY),
        ([-0.5, 1.5], NOISY),
        ([0.5, 0.5], [[0.9, 0.3], [0.1, 0.7]]),
        ([0.5, 0.5], [[1.5, -0.5], [0.1, 0.9]]),
    ],
    ids=["counts", "negative", "transposed", "negative channel"],
)
def test_what_is_not_a_distribution_gives_nan(source, channel):
    assert np.isnan(jm.mutual_information(source, channel))
    assert np.isnan(jm.expected_distortion(source, channel, hamming(2)))


@pytest.mark.parametrize("base", [1.0, 0.5, -2.0])
def test_a_base_of_at_most_one_gives_nan(base):
    assert np.isnan(jm.mutual_information([0.5, 0.5], NOISY, base=base))


@pytest.mark.parametrize(
    ("source", "channel", "distortion", "message"),
    [
        (NOISY, NOISY, NOISY, "`source` must be a vector"),
        ([], NOISY, NOISY, "`source` must be a vector"),
        ([0.2, 0.3, 0.5], NOISY, NOISY, r"`channel` must have shape \(3, m\)"),
        ([0.5, 0.5], NOISY, np.ones((2, 3)), "but `channel` has"),
    ],
)
def test_wrong_shapes(source, channel, distortion, message):
    with pytest.raises(ValueError, match=message):
        jm.expected_distortion(source, channel, distortion)
