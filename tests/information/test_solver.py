import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize
from scipy.special import logsumexp, softmax
from scipy.stats import entropy

import jaxmask as jm
from tests.helpers import assert_close, assert_finite
from tests.information.sources import gaussian, hamming, hamming_rate
from tests.information.test_measures import reference

inf = np.inf
SKEWED = np.array([0.25, 0.75])
FAIR = np.array([0.5, 0.5])
curve = jax.jit(jax.vmap(jm.solve_rate_distortion, (None, None, 0)))
rate_gradient = jax.jit(jax.grad(lambda *args: jm.solve_rate_distortion(*args).rate, (0, 1, 2)))


def assert_proven(point, rate):
    assert np.all(point.converged)
    assert np.all(np.abs(np.asarray(point.rate, np.float64) - rate) <= point.gap)
    assert np.all(point.gap < 5e-6)


@pytest.mark.parametrize(
    ("source", "rate"),
    [([0.5, 0.5], 0.531004406), ([0.2, 0.8], 0.252932501), ([0.25] * 4, 1.372508156)],
)
def test_hamming_distortion(source, rate):
    point = jm.solve_rate_distortion(source, hamming(len(source)), 0.1)
    assert_proven(point, rate)
    assert_close(point.slope, -np.log2(9 * (len(source) - 1)))
    assert_close(point.distortion, 0.1)
    assert_close(jm.mutual_information(source, point.channel), rate)


def test_a_whole_bernoulli_curve(schedule):
    limits = np.float32([0, 1e-20, 1e-6, *np.linspace(0.01, 0.24, 8), 0.24999])
    rates = [hamming_rate(SKEWED, float(limit)) for limit in limits]
    assert_proven(curve(SKEWED, hamming(2), limits), rates)


def test_gaussian_source(schedule):
    limits = np.array([0.05, 0.25, 0.5, 0.9])
    points = curve(*gaussian(), limits)
    assert points.converged.all()
    assert_close(points.rate, -np.log2(limits) / 2, 0, atol=2e-6)
    assert_close(points.slope * limits, np.full(4, -0.5 / np.log(2)), 1e-4)


def test_float64_reaches_a_tight_tolerance(x64):
    point = jm.solve_rate_distortion([0.2, 0.8], hamming(2), 0.1, base=np.e, tol=1e-13)
    assert point.gap <= 1e-13
    assert_proven(point, hamming_rate([0.2, 0.8], 0.1) * np.log(2))


@pytest.mark.parametrize("limit", [0.25, 0.3, 1e30, inf])
def test_right_end(limit):
    point = jm.solve_rate_distortion(SKEWED, hamming(2), limit)
    assert_close(point, (0, 0.25, np.array([[0, 1], [0, 1]]), 0, 0, True), 0)
    assert not any(leaf.any() for leaf in rate_gradient(SKEWED, hamming(2), limit))


def test_left_end():
    point = jm.solve_rate_distortion(SKEWED, hamming(2), 0.0)
    assert_proven(point, entropy(SKEWED, base=2))
    assert_close((point.distortion, point.channel, point.slope), (0, np.eye(2), -inf), 0)
    assert_finite(rate_gradient(SKEWED, hamming(2), 0.0))


def test_left_end_where_symbols_may_share_an_output():
    distortion = np.array([[0, 0, 1], [1, 0, 0], [0, 1, 0]]) + np.array([[0.5], [0.25], [0.75]])
    assert_proven(jm.solve_rate_distortion(np.ones(3) / 3, distortion, 0.5), np.log2(1.5))


@pytest.mark.parametrize("limit", [-1e-9, -inf])
def test_an_infeasible_limit_has_an_infinite_rate(limit):
    point = jm.solve_rate_distortion(SKEWED, hamming(2), limit)
    assert (point.rate, point.distortion) == (inf, 0)
    assert not any(leaf.any() for leaf in rate_gradient(SKEWED, hamming(2), limit))


def test_a_symbol_with_no_allowed_output():
    distortion = np.array([[0, 1], [inf, inf]])
    assert jm.solve_rate_distortion(FAIR, distortion, 0.5).rate == inf
    assert jm.solve_rate_distortion([1.0, 0.0], distortion, 0.5).rate == 0


def test_erasure_is_one_straight_piece():
    limits = np.linspace(0, 1, 6)
    points = curve(FAIR, np.array([[0, inf, 1], [inf, 0, 1]]), limits)
    assert_proven(points, 1 - limits)
    assert_close(points.slope[1:-1], -np.ones(4))


def test_a_curve_that_turns_into_a_straight_piece():
    """An erasure at 0.3 makes the curve follow its tangent through (0.3, 0)."""
    errors = np.linspace(0.1, 0.2, 2001)
    steepness = min(hamming_rate(FAIR, error) / (0.3 - error) for error in errors)
    limits = np.array([0.05, 0.1, 0.15, 0.2, 0.25, 0.29])
    rates = [hamming_rate(FAIR, D) if D < 0.14 else steepness * (0.3 - D) for D in limits]
    assert_proven(curve(FAIR, np.array([[0, 1, 0.3], [1, 0, 0.3]]), limits), rates)


def test_forbidden_pairs_can_keep_the_rate_above_zero():
    ring = np.array([[0, 1, inf], [inf, 0, 1], [1, inf, 0]])
    for limit in (0.7, inf):
        point = jm.solve_rate_distortion(np.ones(3) / 3, ring, limit)
        assert_proven(point, np.log2(1.5))
        assert point.slope == 0


def test_an_offset_changes_nothing():
    distortion = np.array([[0, 1, 0.3], [1, 0, 0.3]])
    plain, shifted = (
        jm.solve_rate_distortion([0.3, 0.7], distortion + c, 0.1 + c) for c in (0, 400)
    )
    assert_close(shifted.rate, plain.rate, 0, atol=1e-4)


def point_with_slope(source, distortion, beta):
    """The dual problem, by a general optimizer in float64: `(D, R)` in bits."""

    def tilted(logits):
        return logits - logsumexp(logits) - beta * distortion

    def dual(logits):
        gradient = softmax(logits) - source @ softmax(tilted(logits), 1)
        return -source @ logsumexp(tilted(logits), 1), gradient

    best = minimize(dual, np.zeros(distortion.shape[1]), jac=True, options={"gtol": 1e-10})
    channel = softmax(tilted(best.x), 1)
    return np.einsum("x,xy,xy", source, channel, distortion), reference(source, channel)


@settings(max_examples=40)
@given(st.integers(0, 9999), st.floats(1, 100), st.sampled_from([1e-12, 1.0, 1e12]))
def test_any_rectangular_problem(seed, beta, scale):
    rng = np.random.default_rng(seed)
    source, distortion = np.append(rng.dirichlet(np.ones(6)), 0), rng.random((7, 4))
    limit, rate = point_with_slope(source, distortion, beta)
    with jax.debug_nans():
        point = jm.solve_rate_distortion(source, scale * distortion, scale * limit)
    assert point.converged
    # Rounding the input to float32 moves the answer by about `beta * limit * eps`.
    assert abs(point.rate - rate) <= point.gap + 3e-7 * beta * limit
    assert point.distortion <= scale * limit * (1 + 1e-6)
    assert_close(reference(source, np.asarray(point.channel, np.float64)), rate, 0, atol=1e-5)


def test_the_gap_bounds_the_error_before_convergence(schedule):
    source, distortion = gaussian()
    for steps in (1, 2, 3):
        point = jm.solve_rate_distortion(source, distortion, 0.25, max_steps=steps)
        assert not point.converged
        assert 0 < point.rate - 1 <= point.gap


def test_gradient_of_the_bernoulli_rate():
    d_source, d_distortion, d_limit = rate_gradient(SKEWED, hamming(2), 0.1)
    assert_close(d_source[0] - d_source[1], np.log2(3))
    assert_close(d_limit, -np.log2(9))
    # Scaling the distortion is scaling the limit the other way.
    assert_close((d_distortion * hamming(2)).sum(), 0.1 * np.log2(9))


def test_only_the_rate_can_be_differentiated():
    def solve(limit):
        point = jm.solve_rate_distortion(SKEWED, hamming(2), limit)
        return point.rate, point

    slope, point = jax.grad(solve, has_aux=True)(0.1)
    assert_close(slope, point.slope)
    with pytest.raises(TypeError, match="not `slope`"):
        jax.grad(lambda limit: solve(limit)[1].slope)(0.1)


@pytest.mark.parametrize(
    ("source", "distortion", "limit"),
    [
        ([2.0, 8.0], hamming(2), 0.1),
        ([np.nan, 1.0], hamming(2), 0.1),
        (FAIR, [[0, np.nan], [1, 0]], 0.1),
        (FAIR, [[0, -inf], [1, 0]], 0.1),
        (FAIR, hamming(2), np.nan),
    ],
)
def test_faults_give_nan(source, distortion, limit):
    point = jm.solve_rate_distortion(source, distortion, limit)
    assert np.isnan(point.rate)
    assert not point.converged


def test_several_limits_need_vmap():
    with pytest.raises(ValueError, match=r"`max_distortion` must be a scalar.*vmap"):
        jm.solve_rate_distortion(FAIR, hamming(2), jnp.array([0.1, 0.2]))
