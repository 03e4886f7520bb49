"""Real data that a tolerance could discard, or that float32 cannot hold."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxmask as jm
from jaxmask._core.dispatch import as_if_on
from tests.contract.test_devices import make_mesh
from tests.data import KINDS, normal, of_kind
from tests.diversity import reference
from tests.diversity.test_spectra import exact_coding_rate
from tests.helpers import assert_close

GAUSSIAN = jm.ExponentialKernel("sqeuclidean")
gaussian = jax.jit(jax.value_and_grad(functools.partial(jm.log_dpp_diversity, kernel=GAUSSIAN)))


@pytest.fixture(params=["cpu", "tpu"])
def with_or_without_float64(request):
    with as_if_on(request.param):
        yield


def test_a_dominant_feature_hides_no_others_from_the_vendi_score(with_or_without_float64):
    x = normal(2048, 768)
    x[:, 0] += 100
    assert_close(jm.vendi_score(x), 2.0458, 5e-5)


def test_jitter_holds_a_determinant_up():
    x, kernel = normal(500, 2), jm.ExponentialKernel("sqeuclidean", 2.0)
    assert_close(jm.log_dpp_diversity(x, kernel=kernel, jitter=1e-5), -5077.08, 1e-6)
    plain = 2 * jnp.log(jnp.diagonal(jnp.linalg.cholesky(kernel(x) + 1e-5 * jnp.eye(500)))).sum()
    with as_if_on("tpu"):
        in_float32 = jm.log_dpp_diversity(x, kernel=kernel, jitter=1e-5)
    assert abs(in_float32 + 5077.08) < 10 * abs(plain + 5077.08)


def test_a_gaussian_kernel_on_close_points(schedule):
    x = normal(64, 2)
    assert_close(gaussian(x)[0], -324.088, 1e-6)
    assert_close(gaussian(x), reference.log_det_and_gradient(x, GAUSSIAN), 1e-4)


def test_a_tpu_keeps_the_float32_route():
    traced = gaussian.trace(normal(64, 2))
    assert "f64" in traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "f64" not in traced.lower(lowering_platforms=("tpu",)).as_text()


@pytest.mark.slow
def test_float64_under_every_transformation():
    x, direction = normal(40, 2), normal(40, 2, seed=1)
    expected, stack = reference.log_det_and_gradient(x, GAUSSIAN), np.stack([x] * 4)
    log_det = functools.partial(jm.log_dpp_diversity, kernel=GAUSSIAN)
    sharded = jax.shard_map(
        jax.vmap(gaussian), mesh=make_mesh(), in_specs=P("data"), out_specs=P("data")
    )
    for results in (jax.lax.map(gaussian, stack), jax.jit(sharded)(stack)):
        assert_close(jax.tree.map(lambda leaf: np.asarray(leaf)[3], results), expected)
    assert_close(jax.value_and_grad(jax.checkpoint(log_det))(x), expected)
    assert_close(jax.export.export(gaussian, platforms=["cpu", "cuda", "tpu"])(x).call(x), expected)
    assert_close(jax.jvp(log_det, (x,), (direction,))[1], np.sum(expected[1] * direction), 1e-4)

    ahead, behind = (
        reference.log_det_and_gradient(x + step * direction.astype(float), GAUSSIAN)[1]
        for step in (1e-5, -1e-5)
    )
    curvature = jax.jvp(jax.grad(log_det), (x,), (direction,))[1]
    assert_close(curvature, (ahead - behind) / 2e-5, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kernel", [jm.CosineKernel(), jm.InverseKernel("cosine")], ids=["cos", "inv"]
)
def test_cosine_kernels_on_close_points(kernel):
    x = reference.collapsed("clusters", 1e-4, 40, 64)
    expected = np.linalg.slogdet(reference.kernel_matrix(x, kernel))[1]
    assert_close(jm.log_dpp_diversity(x, kernel=kernel), expected, 1e-6)


def test_a_given_matrix_is_taken_as_it_is():
    near = np.float32(1 - 2**-23)
    matrix = np.array([[1, near], [near, 1]], np.float32)
    assert_close(jm.log_dpp_diversity(matrix, kernel="precomputed"), np.log(2.0**-22))
    tiny = np.diag(np.float32([1, 1e-8]))
    assert_close(jm.vendi_score(tiny, kernel="precomputed", order=0.5), 1.0002, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("order", [0.5, 1.0])
def test_vendi_of_eigenvalues_far_below_the_largest(order):
    x = normal(150, 200) * np.logspace(-2, 0, 200, dtype=np.float32)
    x[:, 0] += 100
    matrix = reference.kernel_matrix(x, jm.CosineKernel())
    expected = reference.vendi(matrix, order)
    assert_close(jm.vendi_score(x, order=order), expected, 2e-6)
    given = jm.vendi_score(matrix.astype(np.float32), kernel="precomputed", order=order)
    assert_close(given, expected, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [jm.CosineKernel(), jm.InverseKernel()], ids=["cos", "inv"])
def test_vendi_pushes_a_collapsed_set_apart(kernel):
    x = reference.collapsed("whole", 1e-6 if isinstance(kernel, jm.InverseKernel) else 1e-4, 12, 16)
    along = 1e-3 * (x - x.mean(0, dtype=float))
    ahead, behind = (
        reference.vendi(reference.kernel_matrix(x + s * along, kernel), 1) for s in (1, -1)
    )
    slope = np.sum(jax.grad(jm.vendi_score)(x, kernel=kernel) * along)
    assert_close(slope, (ahead - behind) / 2, 1e-3)


def test_coding_rate_of_large_copies():
    x = np.tile(1e7 * normal(2, 8), (75, 1))
    assert_close(jm.coding_rate(x), exact_coding_rate(x, 0.5)[0])


def test_selection_goes_on_where_float32_runs_out():
    x = normal(64, 2)
    indices, valid = jm.select_diverse(x, 56, kernel=GAUSSIAN)
    assert valid.all()
    matrix = reference.kernel_matrix(x, GAUSSIAN)
    for made in range(1, 56):
        picks = np.asarray(indices[:made])
        explained = matrix[picks] * np.linalg.solve(matrix[np.ix_(picks, picks)], matrix[picks])
        gains = 1 - explained.sum(0)
        assert gains[indices[made]] > 0.999 * gains.max()
    assert jm.select_diverse([0, 1e-9, 1], 3)[1].all()


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [jm.InverseKernel, jm.ExponentialKernel])
@pytest.mark.parametrize("kind", KINDS)
def test_float32_holds_any_euclidean_determinant(kernel, kind):
    log_det = functools.partial(
        jm.log_dpp_diversity, jitter=1e-6 * (kind in ("quantised", "duplicated"))
    )
    x = of_kind(kind, 300, 2)
    for scale in (1.0, 1e2, 1e5):
        matrix = reference.kernel_matrix(x, kernel(scale=scale)) + log_det.keywords[
            "jitter"
        ] * np.eye(300)
        assert_close(log_det(x, kernel=kernel(scale=scale)), np.linalg.slogdet(matrix)[1])


def test_manhattan_distances_on_a_fine_grid():
    """The corners of a rectangle are dependent to first order, whichever rows are subtracted."""
    x, kernel = np.indices((6, 6)).reshape(2, -1).T * 2.0**-16, jm.ExponentialKernel("manhattan")
    assert_close(jm.log_dpp_diversity(x, kernel=kernel), 60 * np.log(-np.expm1(-(2.0**-15))))
