"""No intermediate overflows where the result would not, and no row sets another's scale."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

import jaxmask as jm
from tests.data import normal
from tests.diversity import reference as diversity
from tests.helpers import assert_close
from tests.information.sources import hamming, hamming_rate
from tests.losses import reference


def test_a_huge_row_beside_a_small_one():
    np.testing.assert_array_equal(
        jm.pairwise_distances([[0, 0]], [[1e30, 0], [3, 4]]), np.float32([[1e30, 5]])
    )
    assert jm.pairwise_distances([[1e30, 0], [1e30, 3]])[0, 1] == 3


@pytest.mark.slow
@pytest.mark.parametrize("metric", diversity.METRICS)
@pytest.mark.parametrize("shape", [(6, 3), (60, 40)])
def test_an_unrelated_row_changes_no_distance(metric, shape):
    def among_the_rest(x):
        distances = jm.pairwise_distances(x, metric=metric)[1:, 1:]
        return distances.sum(), distances

    step = jax.jit(jax.grad(among_the_rest, has_aux=True))
    for size, outlier in ((1, 1e30), (1e-12, 1e18), (1, 1e-30)):
        x = size * normal(*shape)
        expected = step(x)
        x[0] = outlier
        assert_close(step(x), expected)


@pytest.mark.parametrize("size", [1e-36, 1e-20, 1e20, 1e37])
def test_euclidean_distances_and_gradients_at_the_ends_of_the_range(size):
    cotangent = 1e-6 if size > 1 else 1e6
    step = jax.value_and_grad(lambda x: cotangent * jm.pairwise_distances(x)[0, 1])
    x = np.round(normal(60, 40) * 2)
    value, gradient = step(x)
    assert_close(step(np.float32(size) * x), (size * float(value), gradient))


@pytest.mark.slow
def test_an_outlier_leaves_the_diversity_of_the_others():
    x = np.concatenate([diversity.collapsed("pairs", 1e-4, 40, 16), np.full((1, 16), 1e30, "f")])
    value, gradient = jax.value_and_grad(jm.log_dpp_diversity)(x)
    assert_close((value, gradient[:-1]), diversity.log_det_and_gradient(x[:-1]), 1e-4)
    picks = jm.select_diverse(x, 9)[0].tolist()
    assert [each for each in picks if each < 40] == jm.select_diverse(x[:-1], 8)[0].tolist()
    assert_close(
        jm.vendi_score(x), diversity.vendi(diversity.kernel_matrix(x, jm.CosineKernel()), 1)
    )


@pytest.mark.parametrize("copies", [1, 20_000])
@pytest.mark.parametrize(
    "mean",
    [
        jm.masked_mean,
        jm.nonzero_mean,
        lambda x: jm.masked_mean(x, x > 0, weights=jnp.full_like(x, 1e30)),
        lambda x: jm.soft_nonzero_mean(x, eps=1.0),
    ],
    ids=["masked", "nonzero", "weighted", "soft"],
)
def test_a_sum_that_overflows(mean, copies, schedule):
    x = np.tile(np.float32([2e38, 3e38]), copies)
    value, gradient = jax.value_and_grad(mean)(x)
    assert_close((value, gradient), (2.5e38, np.full(len(x), 1 / len(x))))


def test_an_overflow_in_one_mean_or_between_devices():
    x = np.float32([[3e38, 3e38], [1e-37, 3e-37]])
    np.testing.assert_allclose(jm.masked_mean(x, axis=1), [3e38, 2e-37], 1e-6)
    across = jax.vmap(lambda row: jm.masked_mean(row, axis_name="i"), axis_name="i")
    assert_close(across(np.float32([[2e38], [3e38]])), np.full(2, 2.5e38))


def test_tiny_weights_on_tiny_values():
    assert_close(
        jm.masked_mean([1e-30, 3e-30], weights=[1e-30, 1e-30], return_count=True), (2e-30, 2e-30)
    )


def test_pair_losses_whose_sums_overflow():
    x, labels = reference.batch(41, 6, 4)
    x *= np.float32(1e37)
    (loss, _), gradient = reference.triplet(x, labels)
    assert_close(jax.value_and_grad(jm.triplet_loss)(x, labels), (loss, gradient))
    (loss, _), gradient = reference.contrastive(x, labels, neg_margin=4e37)
    assert_close(
        jax.value_and_grad(jm.contrastive_loss)(x, labels, neg_margin=4e37), (loss, gradient)
    )


def test_a_negative_that_is_infinitely_far_is_inactive():
    x = [[0.0], [2.0], [3.0], [1e30]]
    assert jm.triplet_loss(x, [7, 7, 4, 5], margin=0.5, metric="sqeuclidean") == 3.5


def test_logits_masked_with_the_lowest_float():
    logits = normal(4, 10)
    logits[:, 5:] = np.finfo(np.float32).min
    log_p = log_softmax(logits.astype(float), 1)
    expected = -(0.1 * log_p[:, 0] + 0.9 * log_p.mean(1)).mean()
    assert_close(jm.cross_entropy(logits, [0] * 4, label_smoothing=0.9), expected)


@pytest.mark.slow
def test_samples_and_matrices_near_the_largest_float():
    x = np.abs(normal(6, 8)) / 4
    for measure in (jm.vendi_score, lambda x: jm.log_dpp_diversity(x, kernel=jm.CosineKernel())):
        assert_close(measure(np.float32(3e38) * x), measure(x))
    cosine = {"kernel": jm.CosineKernel()}
    assert_close(
        jm.select_diverse(np.float32(3e38) * x, 4, **cosine), jm.select_diverse(x, 4, **cosine)
    )
    matrix = np.float32(3e38) * np.eye(3, dtype=np.float32)
    assert_close(jm.vendi_score(matrix, kernel="precomputed"), 3)
    assert_close(jm.log_dpp_diversity(matrix, kernel="precomputed"), 3 * np.log(3e38))


@pytest.mark.parametrize("source", [[0.2, 0.8], [0.001, 0.999]])
def test_the_gap_is_a_bound_at_any_limit(source):
    limits = np.logspace(-37, -4, 100).astype(np.float32)
    points = jax.vmap(jm.solve_rate_distortion, (None, None, 0))(
        np.array(source), hamming(2), limits
    )
    errors = np.asarray(points.rate, float) - [hamming_rate(source, float(each)) for each in limits]
    assert np.all(np.abs(errors) <= points.gap)
    assert np.all(points.gap < 5e-6)
    assert np.all(points.distortion <= limits * (1 + 1e-5))
    point = jm.solve_rate_distortion([0.2, 0.8], hamming(2), 1e-25)
    assert abs(point.rate - 0.7219281) <= point.gap < 5e-6


def test_positions_near_the_largest_float():
    assert_close(jm.soft_argmin([0.0] * 4, positions=[-3e38, 3e38, 3e38, 3e38]), 1.5e38)
