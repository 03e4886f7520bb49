import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxmask as jm
from tests.diversity import reference
from tests.helpers import assert_close, assert_finite, temporary_bytes

TRIANGLE = jnp.array([[0.0, 0.0], [1.0, 0.0], [0.0, 2.0]])
log_det = jax.jit(
    jax.value_and_grad(lambda x, kernel=jm.InverseKernel(): jm.log_dpp_diversity(x, kernel=kernel))
)


def assert_accurate(x, kernel=jm.InverseKernel()):
    value, gradient = log_det(x, kernel)
    expected, expected_gradient = reference.log_det_and_gradient(x, kernel)
    assert abs(float(value) - expected) < 1e-3 * len(x) / 100
    assert reference.relative_error(gradient, expected_gradient) < 1e-4


def test_triangle():
    assert_close(jm.dpp_diversity(TRIANGLE), 0.6464030508680118, 1e-6)
    gradient = [[-0.30707956, -0.06147689], [0.32588853, -0.03761792], [-0.01880896, 0.09909482]]
    assert_close(log_det(TRIANGLE)[1], np.array(gradient), 1e-6)


@pytest.mark.parametrize(
    ("kernel", "expected"), [(jm.InverseKernel, 0.65997989), (jm.ExponentialKernel, 0.84911225)]
)
def test_manhattan_with_jitter(kernel, expected):
    assert_close(
        jm.dpp_diversity(TRIANGLE, kernel=kernel("manhattan"), jitter=1e-4), expected, 1e-6
    )


def test_a_pair_closer_than_rounding():
    value, gradient = jax.value_and_grad(jm.dpp_diversity)(jnp.array([0, 1e-8, 1, 3]))
    assert_close((value, gradient[:2]), (1.31944442e-8, np.array([-1.3194444, 1.3194444])))


@pytest.mark.slow
@given(
    shape=st.sampled_from(["pairs", "clusters", "whole", "nested"]),
    features=st.sampled_from([3, 16]),
    gap=st.floats(-6, 0),
    kernel=st.sampled_from([jm.InverseKernel(), jm.ExponentialKernel("manhattan", 2.0)]),
    seed=st.integers(0, 100),
)
def test_collapsing_sets(shape, features, gap, kernel, seed):
    x = reference.collapsed(shape, 10.0**gap, d=features, seed=seed)
    assert_accurate(x, kernel)


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["pairs", "clusters", "whole", "nested"])
@pytest.mark.parametrize("gap", [1e-2, 1e-6])
def test_collapsed_sets_through_the_recursion(shape, gap, schedule):
    assert_accurate(reference.collapsed(shape, gap, n=401, d=24))


@pytest.mark.slow
def test_points_in_the_plane_underflow_only_the_determinant():
    x = np.random.default_rng(0).random((300, 2), np.float32)
    assert jm.dpp_diversity(x) == 0
    assert_accurate(x)


@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_any_scale(size):
    x = reference.collapsed("clusters", 1e-4) * np.float32(size)
    assert_accurate(x, jm.InverseKernel(scale=size))


@pytest.mark.slow
@pytest.mark.parametrize("size", [1e-14, 1e14])
def test_squared_distances_at_any_scale(size):
    x = reference.collapsed("pairs", 1e-2) * np.float32(size)
    assert_accurate(x, jm.InverseKernel("sqeuclidean", size**2))


def test_beyond_float64_against_mpmath():
    x = np.array([[0, 0], [3e-20, -4e-20], [1e-11, 2e-11], [1, 2]], np.float32)

    def exact(*flat):
        points = [mpmath.matrix(flat[i : i + 2]) for i in range(0, 8, 2)]
        rows = [[1 / (1 + mpmath.norm(a - b)) for b in points] for a in points]
        return mpmath.log(mpmath.det(mpmath.matrix(rows)))

    with mpmath.workdps(80):
        flat = [mpmath.mpf(float(each)) for each in x.ravel()]
        slopes = [mpmath.diff(exact, flat, order.tolist()) for order in np.eye(8, dtype=int)]
        expected = float(exact(*flat)), np.array(slopes, float).reshape(4, 2)
    assert_close(log_det(x), expected)


@pytest.mark.slow
@pytest.mark.parametrize("jitter", [0.0, 1e-6, 0.3])
def test_quality_jitter_and_scale_on_a_collapsed_set(jitter):
    x = reference.collapsed("clusters", 1e-5, n=20)
    quality = np.exp(np.random.default_rng(0).normal(size=20)).astype(np.float32)

    def ours(quality, scale):
        kernel = jm.InverseKernel(scale=scale)
        return jm.log_dpp_diversity(x, kernel=kernel, quality=quality, jitter=jitter)

    similarity, outer = 1 / (1 + reference.distances(x)), np.outer(quality, quality.astype(float))
    matrix = outer * similarity + jitter * np.eye(20)
    weighted = np.linalg.inv(matrix) * outer * similarity
    slopes = 2 * weighted.sum(1) / quality, np.sum(weighted * (1 - similarity))
    result = jax.value_and_grad(ours, (0, 1))(quality, 1.0)
    assert_close(result, (np.linalg.slogdet(matrix)[1], slopes), 1e-4)


def test_extreme_and_zero_quality():
    base = jm.log_dpp_diversity(TRIANGLE)
    assert_close(jm.log_dpp_diversity(TRIANGLE, quality=[1e-25, 1e25, 1]), base, atol=1e-5)

    def of_quality(quality, jitter):
        return jm.dpp_diversity(TRIANGLE, quality=quality, jitter=jitter)

    dead = jnp.array([1.0, 1.0, 0.0])
    value, (gradient, of_jitter) = jax.value_and_grad(of_quality, (0, 1))(dead, 0.0)
    assert_close((value, gradient, of_jitter), (0, np.zeros(3), 0.75))
    assert_close(of_quality(dead, 1.0), 3.75)


@pytest.mark.parametrize("x", [[0, 0, 1, 3], [1, 3, 0, 0]])
@pytest.mark.parametrize("scale", [1.0, 50.0])
def test_duplicates_are_pushed_apart(x, scale):
    x = np.array(x, np.float32) * scale
    value, gradient = log_det(x, jm.InverseKernel(scale=scale))
    assert value == -np.inf
    first, second = gradient[x == 0] * scale
    assert 1 < abs(first - second) < 4
    value, gradient = jax.value_and_grad(jm.dpp_diversity)(x)
    assert value == 0
    assert_finite(gradient)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("features", "metric", "jitter"),
    [(1, "euclidean", 0.0), (3, "euclidean", 0.1), *((3, each, 0.0) for each in reference.METRICS)],
)
def test_copies_of_one_point_spread(features, metric, jitter):
    def diversity(x):
        return jm.log_dpp_diversity(x, kernel=jm.InverseKernel(metric), jitter=jitter)

    x, step = jnp.ones((4, features)), jax.jit(jax.grad(diversity))
    for _ in range(20):
        x += 0.05 * jnp.clip(step(x), -5, 5)
    assert np.sort(reference.distances(x))[:, 1].min() > 0.1


def test_singular_matrix_has_the_adjugate_as_gradient():
    def det(matrix):
        return jm.dpp_diversity(matrix, kernel="precomputed")

    matrix, adjugate = np.eye(4, dtype=np.float32), np.zeros((4, 4))
    matrix[:2, :2], adjugate[:2, :2] = 1, [[1, -1], [-1, 1]]
    assert_close(jax.value_and_grad(det)(matrix), (0, adjugate))
    assert_close(jax.value_and_grad(det)(jnp.ones((4, 4))), (0, np.zeros((4, 4))))


@pytest.mark.slow
@pytest.mark.parametrize(
    "kernel", [jm.CosineKernel(), jm.ExponentialKernel("sqeuclidean"), jm.InverseKernel("cosine")]
)
def test_singular_to_working_precision(kernel):
    for seed in range(5):
        value, gradient = log_det(np.random.default_rng(seed).random((80, 2), np.float32), kernel)
        assert value == -np.inf
        assert_finite(gradient)


@pytest.mark.slow
def test_rank_short_by_one_is_seen():
    x = np.random.default_rng(0).normal(size=(200, 6, 5))
    values = jax.vmap(lambda x: jm.log_dpp_diversity(x, kernel=jm.CosineKernel()))(x)
    assert np.all(values == -np.inf)


@pytest.mark.slow
def test_a_singular_set_leaves_its_batch_alone():
    x = np.random.default_rng(0).normal(size=(2, 4, 6)).astype(np.float32)
    x[1, 3] = x[1, 0]
    values, gradients = jax.vmap(lambda x: log_det(x, jm.CosineKernel()))(x)
    assert values[1] == -np.inf
    assert_close((values[0], gradients[0]), log_det(x[0], jm.CosineKernel()))


@pytest.mark.parametrize(
    "matrix",
    [
        [[1, 2], [2, 1]],
        [[0, 1], [1, 0]],
        [[-1, 0], [0, -1]],
        [[1, 0.5], [0, 1]],
        [[1, np.nan], [0, 1]],
    ],
)
@pytest.mark.parametrize("metric", [jm.dpp_diversity, jm.log_dpp_diversity, jm.vendi_score])
def test_a_matrix_that_is_no_kernel_gives_nan(matrix, metric):
    assert np.isnan(metric(np.array(matrix, np.float32), kernel="precomputed"))


@pytest.mark.parametrize("options", [{"jitter": -1e-3}, {"kernel": jm.InverseKernel(scale=-9.0)}])
def test_negative_options_give_nan(options):
    assert np.isnan(jm.dpp_diversity(TRIANGLE, **options))


@pytest.mark.slow
@pytest.mark.parametrize("metric", reference.METRICS)
def test_feature_weights_and_padding(metric):
    x = np.random.default_rng(1).normal(size=(6, 8)).astype(np.float32)
    x[5] = x[0] + 0.03 * x[5]
    kernel = jm.ExponentialKernel(metric, 3.0, [0, 1, 2, 1, 1, 0.5, 1, 1])
    expected = np.linalg.slogdet(reference.kernel_matrix(x, kernel))[1]
    padded = np.concatenate([np.full((2, 8), np.nan), x])
    assert_close(jm.log_dpp_diversity(padded, kernel=kernel, where=np.arange(8) > 1), expected)


@pytest.mark.slow
def test_own_and_precomputed_kernels_with_padding():
    x, where = jnp.concatenate([TRIANGLE + 1, jnp.full((1, 2), np.nan)]), [1, 1, 1, 0]

    def gaussian(a, b):
        return jnp.exp(-jnp.square(a[:, None] - b[None]).sum(-1))

    built_in, own = (
        jax.value_and_grad(jm.log_dpp_diversity)(x, kernel=kernel, where=where)
        for kernel in (jm.ExponentialKernel("sqeuclidean"), gaussian)
    )
    assert_close(own, built_in)
    assert_close(jm.log_dpp_diversity(gaussian(x, x), kernel="precomputed", where=where), own[0])


def test_own_kernel_is_read_afresh():
    scale = 1.0

    def kernel(a, b):
        return jm.InverseKernel(scale=scale)(a, b)

    wide = jm.dpp_diversity(TRIANGLE, kernel=kernel)
    scale = 10.0
    assert jm.dpp_diversity(TRIANGLE, kernel=kernel) < wide / 2


def test_sample_axis():
    x = np.random.default_rng(0).normal(size=(2, 3, 4))
    assert_close(jm.dpp_diversity(x, sample_axis=-1), jm.dpp_diversity(x.reshape(6, 4).T))


@pytest.mark.parametrize("where", [None, []])
def test_empty_set(where):
    assert jm.dpp_diversity(np.ones((0, 3)), where=where) == 1
    assert jm.log_dpp_diversity(np.ones((0, 3)), where=where) == 0
    assert jm.vendi_score(np.ones((0, 3)), where=where) == 0
    assert jm.coding_rate(np.ones((0, 3)), where=where) == 0
    assert jm.select_diverse(np.ones((0, 3)), 2, where=where)[0].tolist() == [-1, -1]


@pytest.mark.slow
def test_second_derivative_of_the_determinant_on_the_gram_path(x64):
    rng = np.random.default_rng(0)
    x, along = rng.normal(size=(2, 70, 12))
    gradient = jax.jit(jax.grad(jm.log_dpp_diversity))
    expected = (gradient(x + 1e-6 * along) - gradient(x - 1e-6 * along)) / 2e-6
    assert_close(jax.jit(jax.grad(lambda x: jnp.sum(gradient(x) * along)))(x), expected, 1e-6)


@pytest.mark.slow
def test_memory_has_no_term_in_n_squared_d():
    n = 256
    assert temporary_bytes(jax.grad(jm.log_dpp_diversity), jnp.ones((n, 200))) < 16 * 4 * n * n


@pytest.mark.parametrize(
    ("shape", "options", "error", "message"),
    [
        ((2, 3, 4), {}, ValueError, "`sample_axis`, or use `jax.vmap`"),
        ((), {}, ValueError, "got a scalar"),
        ((2, 3), {"sample_axis": 2}, ValueError, "out of range"),
        ((2, 3), {"quality": np.ones(3)}, ValueError, "`quality` has shape"),
        ((2, 3), {"kernel": "rbf"}, ValueError, "precomputed"),
        ((2, 3), {"kernel": np.eye(2)}, TypeError, "passed as `x`"),
        ((2, 3), {"kernel": jm.InverseKernel}, TypeError, "Pass an instance"),
        ((2, 3), {"kernel": "precomputed"}, ValueError, "square matrix"),
        ((2, 3), {"kernel": lambda a, b: jnp.sum(a * b)}, ValueError, "whole matrix"),
    ],
)
def test_errors(shape, options, error, message):
    with pytest.raises(error, match=message):
        jm.dpp_diversity(np.ones(shape), **options)


@pytest.mark.slow
def test_manhattan_hessian_where_points_share_a_coordinate():
    """With the slope at a corner held at 0, the distances are linear in the points."""
    signs = np.sign(TRIANGLE[:, None] - TRIANGLE[None])

    def linear(x):
        return jnp.linalg.slogdet(1 / (1 + jnp.sum(signs * (x[:, None] - x[None]), -1)))[1]

    hessian = jax.hessian(jm.log_dpp_diversity)(TRIANGLE, kernel=jm.InverseKernel("manhattan"))
    assert_close(hessian, jax.hessian(linear)(TRIANGLE))


@pytest.mark.parametrize("jitter", [1e-2, 1e-8])
def test_cosine_kernel_with_jitter_and_more_samples_than_features(jitter):
    x = np.random.default_rng(0).normal(size=(100, 16))
    length = np.linalg.norm(x, axis=1, keepdims=True)
    unit = x / length
    small = unit.T @ unit + jitter * np.eye(16)
    of_unit = 2 * unit @ np.linalg.inv(small)
    gradient = (of_unit - unit * np.sum(unit * of_unit, 1, keepdims=True)) / length
    value = np.linalg.slogdet(unit @ unit.T + jitter * np.eye(100))[1]
    result = jax.value_and_grad(jm.log_dpp_diversity)(x, kernel=jm.CosineKernel(), jitter=jitter)
    assert_close(result, (value, gradient))


@pytest.mark.parametrize("x", [[[np.nan, 1]], [[0, 0], [1, 0], [np.inf, 0]]])
@pytest.mark.parametrize("metric", [jm.log_dpp_diversity, jm.vendi_score])
def test_a_sample_that_is_not_finite_shows(x, metric):
    assert np.isnan(metric(x, kernel=jm.InverseKernel()))


@pytest.mark.slow
@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_gradient_of_an_extreme_scale(size):
    def slope(size):
        kernel = jm.ExponentialKernel("sqeuclidean", size**2)
        return jax.grad(lambda k: jm.log_dpp_diversity(TRIANGLE * size, kernel=k))(kernel).scale

    assert_close(slope(size) * size**2, slope(1.0))


def test_kernels_compare_by_content():
    kernels = [
        jm.InverseKernel(feature_weights=each) for each in ((1, 2), np.array([1.0, 2]), [1, 3])
    ]
    assert len({*kernels, jm.ExponentialKernel(feature_weights=(1, 2))}) == 3


def test_valid_but_singular_input_makes_no_nan_under_debug_nans():
    with jax.debug_nans():
        for kernel in (jm.InverseKernel(), jm.CosineKernel()):
            assert jax.value_and_grad(jm.dpp_diversity)(jnp.ones((3, 2)), kernel=kernel)[0] == 0
