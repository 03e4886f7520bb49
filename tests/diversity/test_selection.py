import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmask as jm
from tests.diversity import reference
from tests.helpers import temporary_bytes

rng = np.random.default_rng(0)
KERNELS = [
    jm.CosineKernel(),
    *(jm.InverseKernel(metric, 2.0) for metric in reference.METRICS),
    jm.ExponentialKernel(feature_weights=np.linspace(0, 1, 12)),
]


@pytest.mark.parametrize("kernel", KERNELS, ids=range(len(KERNELS)))
def test_picks_are_greedy(kernel):
    rng = np.random.default_rng(0)
    x, quality = rng.normal(size=(60, 12)), rng.uniform(0.8, 1.2, 60)
    matrix = reference.kernel_matrix(x, kernel) * np.outer(quality, quality)
    indices, valid = jm.select_diverse(x, 10, kernel=kernel, quality=quality)
    assert indices.tolist() == reference.greedy(matrix, 10)
    assert valid.all()


@pytest.mark.slow
@pytest.mark.parametrize("kernel", KERNELS[:2], ids=["cosine", "inverse"])
def test_rounds_pick_what_single_steps_would(kernel, x64):
    """Enough samples for the rounds, with every one there twice to make ties."""
    rng = np.random.default_rng(0)
    x, quality = rng.normal(size=(4200, 40)), rng.uniform(0.99, 1.01, 4200)
    expected = jm.select_diverse(x, 45, kernel=kernel, quality=quality)
    x, quality = np.tile(x, (2, 1)), np.tile(quality, 2)
    picks, valid = jm.select_diverse(x, 45, kernel=kernel, quality=quality)
    # A matmul rounds its last columns in another way, so either of two copies may be ahead.
    np.testing.assert_array_equal((np.where(valid, picks % 4200, -1), valid), expected)


def test_rounds_break_ties_by_distance_and_respect_the_mask():
    x, where = 1000.0 * np.arange(9000), np.arange(9000) % 3 > 0
    indices, _ = jm.select_diverse(x, 40, kernel=jm.ExponentialKernel(), where=where)
    assert indices.tolist() == reference.farthest_first(x[:, None], 40, where)


def test_no_picks_past_the_rank(schedule):
    indices, valid = jm.select_diverse(rng.normal(size=(4, 2)), 4, kernel=jm.CosineKernel())
    assert valid.tolist() == [True, True, False, False]
    assert indices[2:].tolist() == [-1, -1]


@pytest.mark.slow
@pytest.mark.parametrize("rank", [2, 20])
@pytest.mark.parametrize("count", [300, 9000])
def test_rank_is_found_inside_a_wider_space(rank, count):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(count, rank)) @ rng.normal(size=(rank, 64))
    quality = np.exp(rng.normal(size=count))
    assert jm.select_diverse(x, 30, kernel=jm.CosineKernel(), quality=quality)[1].sum() == rank


def test_more_picks_than_samples_and_none():
    assert jm.select_diverse([0.0, 1.0], 3)[0].tolist() == [0, 1, -1]
    assert jm.select_diverse([0.0, 1.0], 0)[0].shape == (0,)


def test_own_and_precomputed_kernels():
    x, scale = rng.normal(size=(30, 3)), 1.0

    def own(a, b):
        return jm.InverseKernel(scale=scale)(a, b)

    results = []
    for scale in (0.1, 30.0):
        expected = jm.select_diverse(x, 12, kernel=jm.InverseKernel(scale=scale))
        np.testing.assert_array_equal(jm.select_diverse(x, 12, kernel=own), expected)
        np.testing.assert_array_equal(
            jm.select_diverse(own(x, x), 12, kernel="precomputed"), expected
        )
        results.append(expected[0].tolist())
    assert results[0] != results[1]


@pytest.mark.parametrize(
    "kernel", [*KERNELS[:2], "precomputed"], ids=["cosine", "inverse", "given"]
)
def test_a_nan_voids_the_picks(kernel):
    x = np.eye(3)
    x[2, 1] = np.nan
    assert not jm.select_diverse(x, 2, kernel=kernel)[1].any()


@pytest.mark.slow
def test_memory_is_linear_in_the_samples():
    x = jax.ShapeDtypeStruct((100_000, 128), jnp.float32)
    assert temporary_bytes(lambda x: jm.select_diverse(x, 100), x) < 6 * 4 * x.size


def test_k_must_be_a_count():
    with pytest.raises(ValueError, match="`k` must be at least 0"):
        jm.select_diverse([0.0, 1.0], -1)
