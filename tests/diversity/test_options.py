"""`given`, `log_quality`, a jitter for selection, and `scale="auto"`."""

import pickle

import jax
import numpy as np
import pytest

import jaxmask as jm
from tests.data import normal
from tests.diversity import reference
from tests.helpers import assert_close

X, COSINE, INVERSE = normal(30, 6), jm.CosineKernel(), jm.InverseKernel()


def test_given_samples_may_repeat_and_a_copy_adds_nothing():
    def added(x):
        return jm.log_dpp_diversity(x, given=X[[10, 11, 10, 12]])

    expected = np.linalg.slogdet(reference.conditional(X[:5], X[10:13], INVERSE))[1]
    of_all = reference.log_det_and_gradient(X[[0, 1, 2, 3, 4, 10, 11, 12]])[1]
    assert_close(jax.value_and_grad(added)(X[:5]), (expected, of_all[:5]))
    assert jax.value_and_grad(added)(X[[0, 1, 2, 3, 12]])[0] == -np.inf


def test_a_little_added_to_many_given_samples_keeps_its_digits():
    given = normal(20_000, 6, seed=1)
    old, new = (x / np.linalg.norm(x.astype(float), axis=1)[:, None] for x in (given, X[:2]))
    inverse = np.linalg.inv(old.T @ old + 0.5 * np.eye(6))
    expected = np.linalg.slogdet(0.5 * (np.eye(2) + new @ inverse @ new.T))[1]
    assert_close(jm.log_dpp_diversity(X[:2], kernel=COSINE, given=given, jitter=0.5), expected)


@pytest.mark.parametrize("kernel", [INVERSE, COSINE], ids=["inverse", "dual"])
@pytest.mark.parametrize("spread", [1, 300])
def test_scores_of_any_size(kernel, spread):
    """The determinant with a jitter is a sum over the subsets, of which none cancels."""
    x, scores, subsets = X[:7, :3], spread * normal(7), reference.all_subsets(7)
    shifted = scores.astype(float) - np.log(0.1) / 2
    logs = reference.log_probabilities(reference.kernel_matrix(x, kernel), shifted)
    result = jax.value_and_grad(
        lambda scores: jm.log_dpp_diversity(x, kernel=kernel, log_quality=scores, jitter=0.1)
    )(scores)
    assert_close(result, (7 * np.log(0.1) - logs[0], 2 * np.exp(logs) @ subsets))


def test_the_next_page_goes_on_from_the_last(schedule):
    scores = 0.2 * normal(30, seed=1)
    matrix = reference.kernel_matrix(X, INVERSE) * np.exp(scores[:, None] + scores[None])
    expected = reference.greedy(matrix, 10)
    page, _ = jm.select_diverse(
        X, 5, log_quality=scores + 100, given=X[expected[:5] + expected[:1]]
    )
    assert page.tolist() == expected[5:]
    page, _ = jm.select_diverse(X, 5, log_quality=1e4 * scores, given=X[[7] * 6])
    assert page.tolist() == [each for each in np.argsort(-scores) if each != 7][:5]


@pytest.mark.parametrize("jitter", [1e-2, 1e-7])
def test_with_a_jitter_selection_goes_past_the_rank(jitter, schedule):
    quality, where = np.exp(0.3 * normal(30, seed=1)), np.arange(30) != 4
    quality[2] = 0
    matrix = reference.kernel_matrix(X, COSINE) * np.outer(*[quality.astype(float) * where] * 2)
    expected = reference.greedy(matrix + jitter * np.eye(30), 28)
    picks, _ = jm.select_diverse(X, 30, kernel=COSINE, quality=quality, where=where, jitter=jitter)
    assert picks.tolist() == [*expected, 2, -1]


@pytest.mark.slow
def test_rounds_with_given_samples_and_a_jitter():
    x, given = normal(8200, 12).astype(float), normal(20, 12, seed=1).astype(float)
    rows, chosen = (each / np.linalg.norm(each, axis=1)[:, None] for each in (x, given))
    expected = []
    for _ in range(40):
        gains = np.sum(rows @ np.linalg.inv(chosen.T @ chosen + 0.1 * np.eye(12)) * rows, 1)
        gains[expected] = 0
        expected.append(gains.argmax())
        chosen = np.vstack([chosen, rows[expected[-1]]])
    assert jm.select_diverse(x, 40, kernel=COSINE, given=given, jitter=0.1)[0].tolist() == expected


def test_given_samples_with_your_own_kernel():
    options = {"kernel": lambda a, b: a @ b.T, "given": X[:2], "where": np.arange(4) != 1}
    rows = X[[0, 1, 2, 4, 5]].astype(float)
    volumes = [np.linalg.det(each @ each.T) for each in (rows, rows[:2])]
    assert_close(jm.dpp_diversity(X[2:6], **options), volumes[0] / volumes[1])
    assert sorted(jm.select_diverse(X[1:5], 3, **options)[0].tolist()) == [-1, 2, 3]


@pytest.mark.parametrize("metric", reference.METRICS)
def test_the_automatic_scale(metric):
    points = X / np.linalg.norm(X, axis=1)[:, None] if metric == "cosine" else X
    scale = reference.distances(points, points.mean(0)[None], metric).mean()
    kernel = pickle.loads(pickle.dumps(jm.InverseKernel(metric, "auto")))
    assert (kernel.scale, jax.tree.leaves(kernel)) == ("auto", [])
    for unit in (1, 1e6):
        assert_close(kernel(unit * X), reference.kernel_matrix(X, jm.InverseKernel(metric, scale)))
    assert np.all(kernel(X[[0] * 30]) == 1)


def test_the_automatic_scale_counts_weights_as_copies():
    kernel = jm.ExponentialKernel(scale="auto")
    expected = reference.vendi(np.asarray(kernel(X[[0, 0, 0, 2, 3]]), float), 1)
    assert_close(jm.vendi_score(X[:4], kernel=kernel, weights=[3, 0, 1, 1]), expected)


@pytest.mark.parametrize(
    "call", [jm.log_dpp_diversity, lambda x, **_: jm.select_diverse(x, 2, **_)]
)
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quality": [1], "log_quality": [0]}, "not both"),
        ({"kernel": "precomputed", "given": X}, "Schur complement"),
        ({"given": [0, 1]}, r"such as `x\[indices\]`"),
    ],
)
def test_errors(call, options, message):
    with pytest.raises(ValueError, match=message):
        call(X, **options)


def test_a_scale_is_a_number_or_auto():
    with pytest.raises(ValueError, match='a number or "auto"'):
        jm.InverseKernel(scale="median")
