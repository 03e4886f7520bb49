import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxmask as jm
from tests.diversity import reference
from tests.helpers import assert_close, temporary_bytes

rng = np.random.default_rng(0)


def test_far_from_the_origin():
    distances = jm.pairwise_distances(10000 + np.arange(26))
    assert np.all(np.diagonal(distances, 1) == 1)


@pytest.mark.slow
@pytest.mark.parametrize("metric", reference.METRICS)
@pytest.mark.parametrize("spread", [1, 1e-3], ids=["apart", "clustered"])
def test_values_and_gradients_between_two_sets(metric, spread):
    centres = rng.normal(size=(3, 21))
    x, y = (centres[np.arange(n) % 3] + spread * rng.normal(size=(n, 21)) for n in (60, 45))
    floats = [each.astype(np.float32) for each in (x, y, rng.uniform(0, 2, 21))]
    cotangent = rng.normal(size=(60, 45))

    def distances(x, y, weights):
        return jm.pairwise_distances(x, y, metric=metric, feature_weights=weights)

    value, pullback = jax.vjp(distances, *floats)
    floats = [each.astype(float) for each in floats]
    expected = reference.distances(*floats[:2], metric, floats[2])
    np.testing.assert_allclose(value, expected, rtol=1e-3 if metric == "cosine" else 1e-5)
    for place, gradient in enumerate(pullback(cotangent.astype(np.float32))):
        step = 1e-9 * rng.normal(size=gradient.shape)
        ahead, behind = (
            [each + sign * step if index == place else each for index, each in enumerate(floats)]
            for sign in (1, -1)
        )
        change = reference.distances(*ahead[:2], metric, ahead[2])
        change -= reference.distances(*behind[:2], metric, behind[2])
        size = np.linalg.norm(gradient) * 1e-9
        assert_close(np.sum(gradient * step), np.sum(cotangent * change) / 2, 0, atol=1e-4 * size)


@given(
    metric=st.sampled_from(["euclidean", "manhattan"]),
    shape=st.sampled_from([(7, 3), (40, 50)]),
    size=st.integers(-12, 12),
    offset=st.integers(0, 5),
    gap=st.integers(-6, 0),
)
def test_every_distance_is_accurate_at_any_scale(metric, shape, size, offset, gap):
    x = reference.collapsed("pairs", 10.0**gap, *shape)
    x = ((x + 10.0**offset) * 10.0**size).astype(np.float32)
    expected = reference.distances(x, metric=metric)
    np.testing.assert_allclose(jm.pairwise_distances(x, metric=metric), expected, rtol=1e-5)


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_squares_neither_overflow_nor_underflow(size):
    x = jnp.array([[0.0, 0.0], [3.0, 4.0]]) * size
    value, gradient = jax.value_and_grad(lambda x: jm.pairwise_distances(x)[0, 1])(x)
    assert_close((value, gradient), (5 * size, np.array([[-0.6, -0.8], [0.6, 0.8]])))
    assert_close(jm.pairwise_distances(x + size, metric="cosine")[0, 1], 1 - 9 / 82**0.5, 1e-4)


@pytest.mark.parametrize("size", [1e-16, 1e16])
def test_squared_distances_and_their_weights_at_any_scale(size):
    x = (rng.normal(size=(40, 30)) * size).astype(np.float32)

    def first(weights):
        return jm.pairwise_distances(x, metric="sqeuclidean", feature_weights=weights)[0, 1]

    squares = np.square(x[0].astype(float) - x[1])
    assert_close(jax.value_and_grad(first)(jnp.ones(30)), (squares.sum(), squares))


@pytest.mark.parametrize("gap", [1e-1, 2e-2, 1e-6])
def test_gradient_of_a_close_pair_is_its_direction(gap):
    x = reference.collapsed("pairs", gap, 64, 32)
    exact = reference.distances(x)
    partner = np.argsort(exact[0])[1]
    gradient = jax.grad(lambda x: jm.pairwise_distances(x)[0, partner])(x)
    assert_close(gradient[0], (x[0] - x[partner].astype(float)) / exact[0, partner], 1e-4)


@pytest.mark.parametrize("metric", reference.METRICS)
def test_equal_points_have_distance_and_gradient_zero(metric):
    def total(x):
        return jm.pairwise_distances(x, metric=metric).sum()

    value, gradient = jax.value_and_grad(total)(jnp.tile(jnp.array([0.1, 0.7]), (3, 1)))
    assert value == 0
    assert not gradient.any()


def test_cosine_distance_of_a_zero_row():
    distances = jm.pairwise_distances([[0, 0], [0, 0], [0, 2]], metric="cosine")
    assert_close(distances, 1 - np.eye(3), 0)


def test_a_nan_stays_in_its_row_and_column():
    x = rng.normal(size=(40, 30))
    x[3, 4] = np.nan
    assert np.isnan(jm.pairwise_distances(x)).sum() == 2 * 39


def test_empty_sets():
    assert jm.pairwise_distances(np.ones((0, 20)), np.ones((3, 20))).shape == (0, 3)
    assert jm.pairwise_distances(np.ones((3, 20)), np.ones((0, 20))).shape == (3, 0)
    assert not jm.pairwise_distances(np.ones((3, 0))).any()


def test_a_negative_weight_gives_nan():
    assert np.isnan(jm.pairwise_distances(np.eye(2), feature_weights=[2, -1])[0, 1])


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_memory_has_no_term_in_n_squared_d(metric):
    def total(x, weights):
        return jnp.square(jm.pairwise_distances(x, metric=metric, feature_weights=weights)).sum()

    n, d = 1024, 256
    assert temporary_bytes(jax.grad(total, (0, 1)), jnp.ones((n, d)), jnp.ones(d)) < 8 * 4 * n * n


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"metric": "chebyshev"}, "`metric` must be one of"),
        ({"y": np.ones((2, 4))}, "3 features and `y` has 4"),
        ({"y": np.ones((2, 2, 3))}, "vmap"),
        ({"feature_weights": np.ones(2)}, "one weight for each"),
    ],
)
def test_errors(arguments, message):
    with pytest.raises(ValueError, match=message):
        jm.pairwise_distances(np.ones((2, 3)), **arguments)
