"""The Vendi score and the coding rate."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxmask as jm
from tests.diversity import reference
from tests.helpers import assert_close, assert_finite, temporary_bytes

ORDERS = [0.0, 0.5, 1.0, 2.0, np.inf]
rng = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("order", "expected"),
    [(0.5, 2.420348357), (1.0, 2.157300483), (2.0, 1.948051948), (np.inf, 1.578947368)],
)
def test_vendi_of_a_matrix(order, expected):
    matrix = [[1, 0.9, 0], [0.9, 1, 0], [0, 0, 1]]
    assert_close(jm.vendi_score(matrix, kernel="precomputed", order=order), expected, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    ("x", "kernel", "expected"),
    [
        (np.tile(rng.normal(size=8), (50, 1)), jm.CosineKernel(), 1),
        (np.tile(rng.normal(size=700), (600, 1)), jm.CosineKernel(), 1),
        (np.eye(3), "precomputed", 3),
    ],
    ids=["50 copies", "600 copies", "unrelated"],
)
def test_vendi_at_repeated_and_zero_eigenvalues(x, kernel, expected, order):
    value, gradient = jax.value_and_grad(jm.vendi_score)(x, kernel=kernel, order=order)
    assert_close(value, expected, 1e-4)
    assert_finite(gradient)


@pytest.mark.slow
@given(
    shape=st.sampled_from([(5, 9), (30, 4)]),
    order=st.sampled_from([*ORDERS, 0.97, 0.985, 1 + 1e-6, 1.03, 500.0]),
    kernel=st.sampled_from([jm.CosineKernel(), jm.InverseKernel()]),
    power=st.integers(-12, 12),
)
def test_vendi_agrees_with_float64(shape, order, kernel, power):
    rng = np.random.default_rng(0)
    x, weights = rng.normal(size=shape), rng.uniform(0.1, 1, shape[0])
    matrix = reference.kernel_matrix(x, kernel) * np.sqrt(np.outer(weights, weights))
    expected = (
        reference.vendi(matrix, order)
        if order != 500
        else reference.vendi(matrix, np.inf) ** (500 / 499)
    )
    assert_close(
        jm.vendi_score(x, kernel=kernel, order=order, weights=weights * 10.0**power), expected, 2e-5
    )


@pytest.mark.parametrize("order", [0.99, 1.0, 1.03])
def test_vendi_gradient_in_the_order_near_one(order):
    x = np.random.default_rng(0).normal(size=(6, 9))
    matrix = reference.kernel_matrix(x, jm.CosineKernel())
    expected = (
        reference.vendi(matrix, order + 1e-4) - reference.vendi(matrix, order - 1e-4)
    ) / 2e-4
    assert_close(jax.grad(lambda order: jm.vendi_score(x, order=order))(order), expected, 2e-3)


def test_vendi_weights_count_copies():
    x = rng.normal(size=(3, 2))
    assert_close(jm.vendi_score(x, weights=[2, 0, 1]), jm.vendi_score(x[[0, 0, 2]]))


@pytest.mark.parametrize("options", [{"order": -1.0}, {"weights": [1, -1]}, {"weights": [-1, -1]}])
def test_vendi_negative_options_give_nan(options):
    assert np.isnan(jm.vendi_score(np.eye(2), **options))


@pytest.mark.slow
def test_vendi_of_many_rows(schedule):
    x = np.random.default_rng(0).normal(size=(9001, 64)).astype(np.float32) * np.arange(
        1, 65, dtype=np.float32
    )
    length = np.linalg.norm(x.astype(float), axis=1, keepdims=True)
    unit = x / length
    shares, vectors = np.linalg.eigh(unit.T @ unit / len(x))
    score = np.exp(-np.sum(shares * np.log(shares)))
    of_unit = -2 * score / len(x) * unit @ (vectors * np.log(shares)) @ vectors.T
    gradient = (of_unit - unit * np.sum(unit * of_unit, 1, keepdims=True)) / length
    assert_close(jax.value_and_grad(jm.vendi_score)(x), (score, gradient), 1e-4)


def exact_coding_rate(x, eps):
    x = np.asarray(x).astype(np.float64)
    left, values, right = np.linalg.svd(x, full_matrices=False)
    gain = x.shape[1] / (len(x) * eps**2)
    slopes = gain * values / (1 + gain * values**2)
    return np.log1p(gain * values**2).sum() / 2, left * slopes @ right


def test_coding_rate_in_bfloat16():
    x = jnp.asarray(rng.normal(size=(4, 64)), jnp.bfloat16)
    assert_close(jm.coding_rate(x, eps=0.1), exact_coding_rate(x, 0.1)[0], 1e-6)


@pytest.mark.parametrize("shape", [(4, 64), (200, 70)])
@pytest.mark.parametrize("size", [1e-12, 1e-4, 1e-2, 1, 1e12])
def test_coding_rate_at_any_scale(shape, size):
    x = (size * np.random.default_rng(0).normal(size=shape)).astype(np.float32)
    assert_close(jax.value_and_grad(jm.coding_rate)(x), exact_coding_rate(x, 0.5), 5e-5)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(4, 64), (200, 70)])
def test_coding_rate_of_collapsed_samples(shape):
    x = 30 * reference.collapsed("whole", 1e-4, *shape)
    value, gradient = jax.value_and_grad(jm.coding_rate)(x, eps=0.1)
    expected, expected_gradient = exact_coding_rate(x, 0.1)
    assert_close(value, expected, 1e-4)
    assert reference.relative_error(gradient, expected_gradient) < 2e-2


@pytest.mark.slow
@pytest.mark.parametrize("metric", [jm.vendi_score, jm.coding_rate])
@pytest.mark.parametrize("shape", [(100_000, 128), (128, 100_000)])
def test_the_smaller_gram_matrix_is_used(metric, shape):
    x = jax.ShapeDtypeStruct(shape, jnp.float32)
    assert temporary_bytes(jax.grad(metric), x) < 8 * 4 * x.size


@pytest.mark.slow
@pytest.mark.parametrize("order", [0.5, 0.999])
def test_vendi_keeps_eigenvalues_that_are_small_but_real(order):
    rng = np.random.default_rng(0)
    plane = np.tile(rng.random((500, 2)), (2, 1))
    for x, kernel in (
        (plane, jm.InverseKernel()),
        (rng.normal(size=(300, 256)) + 5, jm.CosineKernel()),
    ):
        expected = reference.vendi(reference.kernel_matrix(x, kernel), order)
        assert_close(jm.vendi_score(x, kernel=kernel, order=order), expected, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(5000, 4), (3, 2), (200, 300), (20_000, 64)])
@pytest.mark.parametrize("rank", [1, 2])
def test_vendi_of_order_zero_is_the_rank(shape, rank):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        basis = rng.normal(size=(rank, shape[1]))
        copies, mixtures = (
            basis[np.arange(shape[0]) % rank],
            rng.normal(size=(shape[0], rank)) @ basis,
        )
        assert_close(
            np.array([jm.vendi_score(x, order=0.0) for x in (copies, mixtures)]), np.full(2, rank)
        )
