import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax

import jaxmask as jm
from tests.helpers import assert_close, assert_finite

step = jax.value_and_grad(jm.cross_entropy)


def reference(logits, labels, weights=1.0, smoothing=0.0):
    """The loss and its gradient in float64."""
    log_p = log_softmax(np.asarray(logits, np.float64), -1)
    classes = log_p.shape[-1]
    target = (1 - smoothing) * (labels[..., None] == np.arange(classes)) + smoothing / classes
    share = weights * (labels != -100)
    share = (share / (share.sum() or 1))[..., None]
    return -(share * target * log_p).sum(), share * (np.exp(log_p) - target)


def tokens(*shape, seed=0):
    rng = np.random.default_rng(seed)
    labels = np.where(rng.random(shape[:-1]) < 0.3, -100, rng.integers(shape[-1], size=shape[:-1]))
    return rng.normal(size=shape).astype(np.float32), labels


@given(
    seed=st.integers(0, 999),
    exponent=st.integers(-12, 12),
    offset=st.sampled_from([0.0, -1e4, 1e7]),
    smoothing=st.sampled_from([0.0, 0.1, 1.0]),
)
def test_any_scale_offset_and_smoothing(schedule, seed, exponent, offset, smoothing):
    logits, labels = tokens(3, 7, 13, seed=seed)
    logits = logits * np.float32(10.0**exponent) + np.float32(offset)
    weights = np.random.default_rng(seed).random((3, 1)).astype(np.float32)
    result = step(logits, labels, weights=weights, label_smoothing=smoothing)
    # With an even target and even logits, the gradient is what rounding leaves of p - 1 / 13.
    assert_close(result, reference(logits, labels, weights, smoothing), 2e-6, atol=5e-9)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_large_vocabulary(dtype):
    logits, labels = tokens(4, 262_147)
    logits = jnp.asarray(logits, dtype)
    loss, gradient = reference(logits, labels, smoothing=0.1)
    result = step(logits, labels, label_smoothing=0.1)
    assert_close(result[0], loss, 1e-6)
    np.testing.assert_allclose(np.float64(result[1]), gradient, 1e-4 + jnp.finfo(dtype).eps, 1e-12)


def test_small_probabilities_keep_their_digits(schedule):
    logits = np.linspace(-85, 0, 4001, dtype=np.float32)[None]
    expected = reference(logits, np.array([4000]))[1]
    np.testing.assert_allclose(step(logits, [4000])[1], expected, rtol=5e-7, atol=1e-37)


def test_a_mean_per_sequence():
    logits, labels = tokens(3, 7, 13)
    labels[1] = -100
    means, counts = jm.cross_entropy(logits, labels, reduce_axis=-1, empty=9.0, return_count=True)
    assert_close(
        means, np.array([reference(logits[0], labels[0])[0], 9, reference(logits[2], labels[2])[0]])
    )
    assert_close(counts, (labels != -100).sum(1), 0)
    assert jm.cross_entropy(logits, labels, reduce_axis=()).shape == labels.shape


def test_where_and_ignore_index_both_apply():
    logits, labels = tokens(3, 7, 13)
    where = np.array([[True], [False], [True]])
    result = step(logits, np.where(labels < 0, 13, labels), where=where, ignore_index=13)
    assert_close(result, reference(logits, np.where(where, labels, -100)))


@pytest.mark.parametrize("labels", [[-100, -100], []], ids=["ignored", "none"])
def test_no_tokens(labels):
    loss, gradient = step(jnp.full((len(labels), 3), jnp.nan), labels)
    assert loss == 0
    assert not gradient.any()


def test_a_single_token_and_a_single_class():
    assert_close(jm.cross_entropy([0.0, 0.0], 1), np.log(2))
    assert jm.cross_entropy([[3.0]], [0]) == 0


def test_labels_neither_wrap_nor_clamp():
    logits = np.zeros((2, 200), np.float32)
    assert_close(jm.cross_entropy(logits, [0, -100]), np.log(200))
    for label in (-1, 200):
        loss, gradient = step(logits, [0, label])
        assert np.isnan(loss)
        assert np.isnan(gradient[1]).all()
    assert np.isnan(jm.cross_entropy(logits, [0, -100], ignore_index=None))
    # In 8 and 32 unsigned bits, -100 reads as these.
    assert jm.cross_entropy(logits, np.uint8([0, 156]), return_count=True)[1] == 2
    assert np.isnan(jm.cross_entropy(logits, np.uint32([0, 2**32 - 100])))


@pytest.mark.parametrize("smoothing", [-0.1, 1.1, np.nan])
def test_smoothing_out_of_range_gives_nan(smoothing):
    assert np.isnan(jm.cross_entropy([[0.0, 1.0]], [0], label_smoothing=smoothing))


def test_classes_that_are_ruled_out(schedule):
    def loss(logits, smoothing):
        return jm.cross_entropy(logits, [1, -100], label_smoothing=smoothing)

    logits = jnp.array([[-jnp.inf, 0], [-jnp.inf, -jnp.inf]])
    with jax.debug_nans():
        value, gradients = jax.value_and_grad(loss, (0, 1))(logits, 0.0)
    assert_close((value, gradients), (0, np.zeros((2, 2)), 0))
    assert loss(logits, 0.1) == np.inf
    assert loss(logits[:, ::-1], 0.0) == np.inf


def test_smoothing_has_its_slope_at_zero():
    logits, labels = tokens(9, 5)
    slope = jax.grad(lambda s: jm.cross_entropy(logits, labels, label_smoothing=s))(0.0)
    assert_close(slope, reference(logits, labels, smoothing=1.0)[0] - reference(logits, labels)[0])


@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
def test_masked_nans_reach_no_second_derivative(outer):
    logits = jnp.array([[0.0, 0.0, -jnp.inf], [jnp.nan, jnp.inf, 1.0]])
    hessian = jax.jit(outer(jax.grad(lambda x: jm.cross_entropy(x, [0, -100]))))(logits)
    expected = np.zeros((2, 3, 2, 3))
    expected[0, :2, 0, :2] = [[0.25, -0.25], [-0.25, 0.25]]
    assert_finite(hessian)
    assert_close(hessian, expected)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_the_backward_pass_keeps_only_the_logits(dtype):
    logits, labels = jnp.zeros((64, 1000), dtype), jnp.zeros(64, int)
    _, pullback = jax.vjp(lambda logits: jm.cross_entropy(logits, labels), logits)
    (large,) = [leaf for leaf in jax.tree.leaves(pullback) if np.size(leaf) > len(labels)]
    assert large.dtype == dtype
    assert not large.any()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"logits": np.ones((4, 2))}, ValueError, "shape of `labels`"),
        ({"logits": np.ones((2, 0))}, ValueError, "axis of classes"),
        ({"labels": np.eye(2, 4)}, TypeError, "one-hot"),
        ({"weights": np.ones(4)}, ValueError, "`weights` has shape"),
        ({"reduce_axis": 1}, ValueError, "`reduce_axis=1`"),
        ({"ignore_index": 0.5}, TypeError, "`ignore_index` must be an integer"),
        ({"label_smoothing": [0.1, 0.2]}, ValueError, "must be a scalar"),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=message):
        jm.cross_entropy(**{"logits": np.ones((2, 4)), "labels": [0, 1]} | change)
