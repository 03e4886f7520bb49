import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxmask as jm
from tests.helpers import assert_close
from tests.losses.token_reference import token_mean


@given(seed=st.integers(0, 999), axis=st.sampled_from([None, 1, (2, 0), ()]))
def test_each_segment_is_a_masked_mean(seed, axis):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(3, 300, 2)) * (rng.random((3, 300, 2)) < 0.7)
    ids, where = rng.integers(-2, 4, (3, 300, 1)), rng.random((1, 300, 2)) < 0.8
    weights = rng.random(x.shape)
    member = (ids[..., None] == np.arange(5)) & where[..., None]
    axes = (0, 1, 2) if axis is None else axis

    def expected(weights):
        count = (member * weights[..., None]).sum(axes)
        total = (member * (weights * x)[..., None]).sum(axes)
        return np.where(count > 0, total / np.where(count > 0, count, 1), 9), count

    dirty = np.where(member.any(-1), x, np.nan)
    options = {"segments": ids, "num_segments": 5, "axis": axis, "empty": 9.0, "return_count": True}
    assert_close(jm.nonzero_mean(dirty, where=where, **options), expected(x != 0))
    assert_close(jm.masked_mean(dirty, where, weights=weights, **options), expected(weights))


def test_an_id_that_is_too_large_spoils_its_own_row_unless_it_is_masked():
    ids, where = np.uint32([[0, 1], [0, 2**32 - 1], [0, 2]]), [[1, 1], [1, 1], [1, 0]]
    result = jm.masked_mean(
        np.ones((3, 2)), where, segments=ids, num_segments=2, axis=1, keepdims=True
    )
    np.testing.assert_array_equal(result, [[[1, 1]], [[np.nan, np.nan]], [[1, 0]]])


def test_a_segment_depends_on_its_own_data_alone():
    options = {"segments": [0, 0, 1, 1, 2, 2], "num_segments": 3}
    x = [2e38, 3e38, 1, 3, np.nan, 1]
    np.testing.assert_allclose(jm.masked_mean(x, **options), [2.5e38, 2, np.nan], 1e-6)
    weights = [1e30, 1e30, 3e-30, 1e-30, np.nan, 1]
    result = jm.masked_mean(x, weights=weights, **options)
    np.testing.assert_allclose(result, [2.5e38, 1.5, np.nan], 1e-6)


@pytest.mark.parametrize("number", [2, 100_000])
def test_a_long_segment_does_not_drift(number):
    x, ids = np.full(2**21, 0.1, np.float32), np.zeros(1, np.int8)
    mean, count = jm.nonzero_mean(x, segments=ids, num_segments=number, return_count=True)
    assert count[0] == 2**21
    assert_close(mean[0], 0.1, 3e-6)


def test_the_documents_of_packed_rows():
    rng = np.random.default_rng(0)
    logits, labels = rng.normal(size=(2, 6, 5)), np.array([[-100, 1, 2, -100, 4, 99], [3] * 6])
    ids = np.array([[0, 0, 0, 1, 1, -1], [0, 0, 0, 0, 0, 0]])
    means, counts = jm.cross_entropy(
        logits, labels, segments=ids, num_segments=2, reduce_axis=1, return_count=True
    )
    expected = [
        [token_mean(logits[row], labels[row], where=ids[row] == each)[0] for each in range(2)]
        for row in range(2)
    ]
    assert_close(means, np.array(expected))
    assert counts.tolist() == [[2, 1], [6, 0]]


@pytest.mark.parametrize("where", [None, [True]])
def test_masked_loss_keeps_padding_from_its_function(where):
    def total(x):
        return jm.masked_loss(jnp.log)(x, where=where, segments=[1, -1, 0], num_segments=2).sum()

    assert jax.grad(total)(jnp.array([2.0, 0.0, 4.0])).tolist() == [0.5, 0, 0.25]


def test_no_entries():
    assert jm.masked_mean([], weights=[], segments=[], num_segments=2, empty=3).tolist() == [3, 3]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"segments": [0, 1]}, TypeError, "go together"),
        ({"num_segments": 2}, TypeError, "go together"),
        ({"segments": [0.0, 1.0], "num_segments": 2}, TypeError, "must be integers"),
        ({"segments": [[0, 1]], "num_segments": 2}, ValueError, "`segments` has shape"),
        ({"segments": [0, 1], "num_segments": 0}, ValueError, "at least 1"),
    ],
)
def test_bad_input(options, error, message):
    with pytest.raises(error, match=message):
        jm.nonzero_mean([1.0, 2.0], **options)
