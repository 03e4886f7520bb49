import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import jaxmask as jm
from tests.helpers import assert_close, temporary_bytes


@pytest.mark.parametrize(
    ("x", "mean", "gradient"),
    [
        ([0, 2, 4], 3, [0.5, 0.5, 0.5]),
        ([-2, 0, 4], 1, [0.5, 0.5, 0.5]),
        ([0, 0], 0, [0, 0]),
        ([], 0, []),
    ],
)
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16])
def test_nonzero_mean(x, mean, gradient, dtype):
    result = jax.jit(jax.value_and_grad(jm.nonzero_mean))(jnp.array(x, dtype))
    assert_close(result, (mean, np.array(gradient)), 0)


def test_nan_shows_unless_masked():
    assert np.isnan(jm.nonzero_mean([np.nan, 2]))
    result = jax.value_and_grad(jm.masked_mean)(jnp.array([1, np.nan]), [1, 0])
    assert_close(result, (1, np.array([1, 0])), 0)
    assert jm.masked_mean([1, 2], [1, 0], weights=[1, np.nan]) == 1


@pytest.mark.slow
@pytest.mark.parametrize("mean", [jm.nonzero_mean, jm.masked_mean])
def test_long_sums_neither_overflow_nor_drift(mean, schedule):
    assert mean(jnp.ones(70_000, jnp.float16)) == 1
    assert_close(mean(jnp.full(2**20, 0.1)), 0.1, 2e-6)
    assert_close(mean(jnp.full((8000, 2), 0.1), axis=0), np.full(2, 0.1), 2e-6)
    size = 2**24 + 2**20 + 6
    value, count = mean(jnp.full(size, 0.1), return_count=True)
    assert_close(value, 0.1, 2e-6)
    assert_close(count, size, 2e-7)
    assert_close(mean(jnp.full((size // 2, 2), 0.1), axis=0), np.full(2, 0.1), 2e-6)


def test_mask_is_broadcast_before_counting():
    assert jm.masked_mean(np.ones((2, 3)), np.ones((2, 1), bool), return_count=True) == (1, 6)


def test_weights():
    assert jm.masked_mean([1, 3], weights=[0, 1]) == 3
    assert jm.masked_mean([1, 3], weights=[0, 0], empty=-1) == -1
    tiny = jnp.array([1e-25, 3e-25])
    gradient = jax.grad(lambda weights: jm.masked_mean([1, 3], weights=weights))(tiny)
    assert_close(gradient, np.array([-1.5, 0.5]) / 4e-25)


def test_counts_merge_batches_exactly():
    means, counts = zip(
        *(jm.nonzero_mean(batch, return_count=True) for batch in ([1, 1, 1], [5, 0], [0])),
        strict=True,
    )
    assert jm.masked_mean(means, weights=counts) == 2


def test_wide_integers_do_not_wrap_to_zero():
    assert jm.nonzero_mean(np.array([2**32, 0])) == 2.0**32
    assert jm.masked_mean([1, 5], np.array([0, 2**32])) == 5


def test_soft_count_tends_to_the_hard_one():
    x = jnp.array([0.0, -1.0, 4.0])
    assert_close(jm.soft_count_nonzero(x, eps=1.0), 0.5 + 0.8)
    assert_close(jm.soft_nonzero_mean(x, eps=1e-9), jm.nonzero_mean(x))
    assert jm.soft_count_nonzero([np.inf, 0], eps=1.0) == 1


def test_soft_count_keeps_its_gradient_far_above_eps():
    gradient = jax.grad(jm.soft_count_nonzero)(jnp.array([0.0, -3.0]), eps=1e-9)
    assert_close(gradient, np.array([0, -1e-9 / 9]))


@pytest.mark.parametrize("eps", [0.0, -1.0])
def test_eps_must_be_positive(eps):
    assert np.isnan(jm.soft_nonzero_mean([1.0, 2.0], eps=eps))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"where": np.ones(4, bool)}, ValueError, "must have its rank"),
        ({"where": np.ones((4, 3), bool)}, ValueError, "must match or have size 1"),
        ({"weights": np.ones(4)}, ValueError, "`weights` has shape"),
        ({"axis": 2}, ValueError, "out of range"),
        ({"axis": (1, -1)}, ValueError, "repeats"),
        ({"axis": 1.0}, TypeError, "must be an integer"),
        ({"empty": [0, 1]}, ValueError, "must be a scalar"),
        ({"weights": "heavy"}, TypeError, "array of numbers"),
    ],
)
def test_errors(options, error, message):
    with pytest.raises(error, match=message):
        jm.masked_mean(np.ones((4, 4)), **options)


def test_a_traced_axis_names_the_remedy():
    with pytest.raises(TypeError, match="static_argnames"):
        jax.jit(lambda x, axis: jm.nonzero_mean(x, axis=axis))(np.ones(3), 0)


def test_no_temporary_of_the_input_size():
    x = jax.ShapeDtypeStruct((2**20 + 5,), jnp.float32)
    assert temporary_bytes(jax.value_and_grad(jm.nonzero_mean), x) < x.size // 4


@given(
    shape=st.lists(st.sampled_from([0, 1, 3, 17, 37]), max_size=3).map(tuple),
    power=st.integers(-12, 12),
    keepdims=st.booleans(),
    data=st.data(),
)
def test_agrees_with_numpy(shape, power, keepdims, data):
    axis = data.draw(st.none() | arrays.valid_tuple_axes(len(shape)))
    rng = np.random.default_rng(0)
    x = (rng.random(shape) * (rng.random(shape) < 0.5) * np.float64(10) ** power).astype(np.float32)
    where = np.asarray(rng.random(shape) < 0.7)
    options = {"axis": axis, "keepdims": keepdims, "where": where}
    count = np.sum(x != 0, **options)
    expected = np.sum(x, dtype=np.float64, **options) / np.maximum(count, 1)
    assert_close(jm.nonzero_mean(x, return_count=True, **options), (expected, count), 1e-6)


@pytest.mark.parametrize("x", [[1e-8, 3e-8, 2e-9], [-1e-8, -3e-8], [1e-8, -3e-8], [1e6, -2, 1e-8]])
def test_soft_mean_keeps_its_gradient_at_any_size(x):
    x = np.array(x)
    count = np.sum(np.abs(x) / (np.abs(x) + 0.1))
    mean = x.sum() / count
    gradient = (1 - mean * np.sign(x) * 0.1 / (np.abs(x) + 0.1) ** 2) / count
    assert_close(jax.value_and_grad(jm.soft_nonzero_mean)(x, eps=0.1), (mean, gradient))


def test_a_nan_shows_when_all_the_weights_are_zero():
    assert np.isnan(jm.masked_mean([np.nan, 2], weights=[0, 0]))


def test_a_numpy_mask_is_not_dropped():
    with pytest.raises(TypeError, match="masked array"):
        jm.masked_mean(np.ma.array([1.0, 100.0], mask=[0, 1]))
