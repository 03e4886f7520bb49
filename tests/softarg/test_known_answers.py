"""Small inputs whose answers are known, most of them faults of the hand-written formula."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmask as jm
from tests.helpers import assert_close, assert_finite

inf, nan = np.inf, np.nan


def test_bfloat16_can_name_every_bin():
    costs = jnp.full(512, 50, jnp.bfloat16).at[301].set(0)
    assert jm.soft_argmin(costs) == 301


@pytest.mark.parametrize("costs", [[inf, inf], []])
@pytest.mark.parametrize("options", [{}, {"window": 1, "top_k": 1}])
def test_no_bin_gives_empty(costs, options):
    def locate(costs, temperature, empty):
        return jm.soft_argmin(costs, temperature=temperature, empty=empty, **options)

    with jax.debug_nans():
        result = jax.value_and_grad(locate, (0, 1, 2))(jnp.array(costs), 1.0, -1.0)
    assert_close(result, (-1, (np.zeros(len(costs)), 0, 1)), 0)


def test_empty_batch():
    assert jm.soft_argmin(np.zeros((0, 5)), window=1, top_k=2).shape == (0,)


def test_an_infinite_cost_leaves_the_temperature_its_derivatives():
    def locate(temperature):
        return jm.soft_argmin(jnp.array([0, 1, inf]), temperature=temperature)

    assert_close(jax.grad(locate)(1.0), 0.196612)
    curvature = jax.grad(jax.grad(lambda temperature: jax.nn.sigmoid(-1 / temperature)))(1.0)
    assert_close(jax.grad(jax.grad(locate))(1.0), curvature)
    assert_close(jax.hessian(locate)(1.0), curvature)


def test_float16_at_a_low_temperature():
    locate = jax.value_and_grad(lambda costs: jm.soft_argmin(costs, temperature=1e-3))
    assert_close(locate(jnp.array([100, 200], jnp.float16)), (0, np.zeros(2)), 0)


def test_a_window_picks_the_first_mode():
    assert jm.soft_argmin([0, 9, 9, 9, 0], temperature=0.1, window=1) == pytest.approx(0, abs=1e-30)


def test_a_window_at_the_edge_counts_each_bin_once():
    assert_close(jm.soft_argmin([0, 1, 5], window=1), 0.268941)


def test_coordinates_come_in_the_order_of_the_axes():
    scores = [[0, 0, 0], [0, 1, 2]]
    assert_close(jm.soft_argmax(scores, axis=(0, 1)), np.array([0.7873, 1.4529]), 1e-4)
    assert_close(jm.soft_argmax(scores, axis=[1, 0]), np.array([1.4529, 0.7873]), 1e-4)
    assert_close(jm.soft_argmax(scores, axis=None), jm.soft_argmax(scores, axis=(0, 1)), 0)


def test_positions_as_lists():
    flat = np.zeros((2, 3))
    joint = jm.soft_argmin(flat, axis=(0, 1), positions=([10, 20], None))
    assert_close(joint, np.array([15, 1]))
    assert_close(jm.soft_argmin(flat, positions=[[1, 2, 3], [4, 5, 6]]), np.array([2, 5]))


def test_top_k_takes_the_first_of_equals_whatever_the_sign_of_zero(schedule):
    assert jm.soft_argmin([1.0, 0.0, -0.0, 0.0], top_k=2) == 1.5
    assert jm.soft_argmin([1.0, -0.0, 0.0, -0.0], top_k=1) == 1


def test_a_sharp_peak_on_a_long_axis_keeps_its_gradient():
    costs = jnp.full(100_000, inf).at[99_000].set(0).at[99_001].set(12)
    share = 1 / (1 + np.exp(12))
    gradient = jax.grad(jm.soft_argmin)(costs)[99_000:99_002]
    assert_close(gradient, share * (1 - share) * np.array([1, -1]))


def test_a_long_sum_does_not_drift():
    assert_close(jm.soft_argmin(jnp.full(2**22, 0.3).at[0].set(0)), 2**21 - 0.5, 1e-6)


def test_the_position_of_a_masked_bin_reaches_nothing():
    def locate(costs, positions):
        return jm.soft_argmin(costs, positions=positions, where=[0, 1, 1])

    result = jax.value_and_grad(locate, (0, 1))(jnp.zeros(3), jnp.array([nan, 2, 4]))
    assert_close(result, (3, (np.array([0, 0.5, -0.5]), np.array([0, 0.5, 0.5]))))


@pytest.mark.parametrize("options", [{}, {"window": 0}, {"top_k": 1}])
def test_a_nan_shows_wherever_it_lies(options, schedule):
    result = jm.soft_argmin([[0, 1, nan], [nan, 1, 0], [nan, inf, inf], [0, 1, 2]], **options)
    assert np.isnan(result[:3]).all()
    assert_finite(result[3])


def test_a_temperature_that_is_not_positive_gives_nan():
    result = jm.soft_argmin(np.ones((4, 3)), temperature=[[-1], [0], [nan], [2]])
    assert np.isnan(result[:3]).all()
    assert result[3] == 1


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"axis": 2}, ValueError, "out of range"),
        ({"axis": ()}, ValueError, "names no axis"),
        ({"window": -1}, ValueError, "`window` must be at least 0"),
        ({"window": 1.5}, TypeError, "`window` must be an integer"),
        ({"top_k": 0}, ValueError, "`top_k` must be at least 1"),
        ({"positions": [1, 2]}, ValueError, "one position per bin"),
        ({"positions": np.ones((3, 3))}, ValueError, "`positions` has shape"),
        ({"axis": (0, 1), "positions": np.ones(3)}, ValueError, "one array for each of the 2"),
        ({"temperature": np.ones((2, 3))}, ValueError, "one per result"),
        ({"temperature": np.ones(2)}, ValueError, "`temperature` has shape"),
        ({"empty": [0, 0]}, ValueError, "`empty` must be a scalar"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        jm.soft_argmin(np.ones((2, 3)), **options)
