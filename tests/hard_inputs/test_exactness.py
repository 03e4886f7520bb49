"""What float32 holds exactly comes out exactly, and rounding makes no ties."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.datasets import load_digits

import jaxmask as jm
from tests.diversity import reference as diversity
from tests.helpers import assert_close
from tests.losses import reference

BITS = np.random.default_rng(0).random((100, 32)) < 0.5
LABELS = np.arange(100) % 5


def test_a_pair_at_the_margin_is_inactive():
    assert_close(jm.contrastive_loss(BITS, LABELS, pos_margin=100, neg_margin=3), 0.17157, 2e-5)


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "manhattan"])
def test_distances_between_small_integers(metric):
    rng = np.random.default_rng(0)
    for x in (BITS, rng.integers(-128, 128, (100, 32)), 10_000 + rng.integers(3, size=(100, 32))):
        expected = diversity.distances(x, metric=metric).astype(np.float32)
        np.testing.assert_array_equal(jm.pairwise_distances(np.float32(x), metric=metric), expected)


def test_triplet_ties_with_padding(schedule):
    x, where = BITS.astype(np.float32), np.arange(100) % 7 > 0
    options = {"margin": 1.0, "metric": "sqeuclidean"}
    expected, _ = reference.triplet(x, LABELS, where, **options)
    assert_close(
        jm.triplet_loss(x, LABELS, where=where, return_count=True, **options), expected, 1e-6
    )


def test_orthogonal_and_parallel_rows():
    x = np.random.default_rng(0).integers(1, 9, (100, 32)) * (
        np.arange(32) % 4 == LABELS[:, None] % 4
    )
    products = x @ x.T
    distances = jm.pairwise_distances(x, 3 * x, metric="cosine")
    assert np.all(distances[products == 0] == 1)
    assert not np.diagonal(distances).any()
    assert np.all(np.diagonal(jm.CosineKernel()(x)) == 1)
    # The orthogonal pairs lie exactly on the default margin.
    (expected, _), _ = reference.contrastive(x, LABELS, metric="cosine")
    assert_close(jm.contrastive_loss(x, LABELS, metric="cosine"), expected)


def test_one_triplet_count_however_it_is_called(schedule):
    x, labels = np.float32([[0], [1e-9], [-0.2]]), [0, 0, 1]
    loss = functools.partial(jm.triplet_loss, metric="manhattan", return_count=True)
    results = (
        loss(x, labels),
        loss(x, labels, margin=0.2),
        jax.jit(lambda: loss(x, labels, margin=0.2))(),
    )
    assert [count for _, count in results] == [2, 2, 2]


def test_where_gains_round_alike_the_farthest_wins():
    x = load_digits().data
    expected = diversity.farthest_first(x, 8)
    assert expected[:2] == [0, 623]
    assert jm.select_diverse(x, 8, kernel=jm.ExponentialKernel())[0].tolist() == expected

    def own(a, b):
        return jnp.exp(-jnp.linalg.norm(a[:, None] - b[None], axis=-1))

    assert jm.select_diverse(x, 8, kernel=own)[0].tolist() == expected
    assert (
        jm.select_diverse(jm.ExponentialKernel()(x), 8, kernel="precomputed")[0].tolist()
        == expected
    )


def test_gains_that_round_alike_are_still_ranked_by_their_size():
    x = 1e3 * load_digits().data[:300]
    expected = diversity.greedy(diversity.kernel_matrix(x, jm.InverseKernel()), 8)
    assert jm.select_diverse(x, 8)[0].tolist() == expected


def test_cosine_ties_among_sign_codes():
    x = np.random.default_rng(0).choice([-1, 1], (100, 96))
    expected, _ = reference.triplet(x, LABELS, margin=0.0, metric="sqeuclidean")
    _, active = jm.triplet_loss(x, LABELS, margin=0.0, metric="cosine", return_count=True)
    assert active == expected[1]
