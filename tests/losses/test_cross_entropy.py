import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax

import jaxmask as jm
from tests.helpers import assert_close, assert_finite, temporary_bytes
from tests.losses.token_reference import token_mean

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


@pytest.mark.parametrize(
    ("name", "values"),
    [("label_smoothing", [-0.1, 1.1, np.nan]), ("z_loss", [-1.0]), ("soft_cap", [0.0, -1.0])],
)
def test_an_option_out_of_range_gives_nan(name, values):
    for value in values:
        assert np.isnan(jm.cross_entropy([[0.0, 1.0]], [0], **{name: value}))


@given(seed=st.integers(0, 999), scale=st.sampled_from([1e-3, 1, 30]), soft=st.booleans())
def test_every_option_together(seed, scale, soft):
    logits, labels = tokens(3, 7, 40, seed=seed)
    rng, kept = np.random.default_rng(seed), labels >= 0
    options = {
        "class_weights": rng.random(40) * (rng.random(40) < 0.8),
        "weights": rng.random((3, 7)),
    }
    options |= {"label_smoothing": 0.1, "z_loss": 0.01, "soft_cap": 20.0, "where": kept}
    labels = rng.dirichlet(np.ones(40), (3, 7)) if soft else labels
    result = step(np.where(kept[..., None], scale * logits, np.nan), labels, **options)
    assert_close(result, token_mean(scale * logits, labels, **options), 3e-6)


def test_probabilities():
    logits = jnp.array([[0.0, 0.0, -jnp.inf], [1.0, 2.0, 3.0]])
    labels = jnp.array([[0.25, 0.75, 0.0], [jnp.nan, -1.0, 0.0]])
    value, gradients = jax.value_and_grad(jm.cross_entropy, (0, 1))(logits, labels, where=[1, 0])
    assert_close((value, gradients[0]), (np.log(2), np.array([[0.25, -0.25, 0], [0, 0, 0]])))
    assert_finite(gradients[1])
    assert np.isnan(jm.cross_entropy(logits[1], jnp.array([2.0, -1.0, 0.0])))


def test_a_cap_reaches_infinite_logits_too():
    def loss(logits, cap):
        return jm.cross_entropy(logits, 0, soft_cap=cap)

    result = jax.value_and_grad(loss, (0, 1))(jnp.array([-jnp.inf, jnp.inf]), 1.0)
    assert_close(result, (np.log1p(np.e**2), np.zeros(2), 2 / (1 + np.e**-2)))


def test_an_option_that_is_off_is_not_computed():
    def program(**options):
        return str(jax.make_jaxpr(lambda x: step(x, [0, 1], **options))(jnp.ones((2, 3))))

    assert program(label_smoothing=0.0, z_loss=0, soft_cap=None) == program()
    assert len(program(label_smoothing=0.1)) > len(program())


def test_the_one_pass_softmax_of_long_rows(accelerator_schedule):
    logits = np.tile(tokens(1, 2**13)[0], (4, 1))
    logits[0] += 1e6
    logits[1, :5000] = -np.inf
    logits[2].sort()
    labels = np.array([7, 6000, 9, -100])
    expected = token_mean(np.maximum(logits, -1e4), labels)
    logits[3] = np.nan
    assert_close(step(logits, labels), expected)
    assert np.isnan(step(logits, np.abs(labels))[0])
    assert step(np.full_like(logits, -np.inf), labels)[0] == np.inf


def test_behind_a_head_three_axes_take_no_more_memory_than_optax():
    def memory(loss):
        shapes = [jax.ShapeDtypeStruct(each, "f") for each in ((4, 256, 64), (8000, 64))]
        of_head = jax.value_and_grad(lambda h, table, y: loss(h @ table.T, y).mean(), (0, 1))
        return temporary_bytes(of_head, *shapes, np.zeros((4, 256), np.int32))

    assert memory(jm.cross_entropy) < 1.01 * memory(optax.softmax_cross_entropy_with_integer_labels)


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
        ({"labels": np.eye(2, 4, dtype=int)}, ValueError, "as floats if they are one-hot"),
        ({"labels": [0.0, 1.0]}, TypeError, "must be integers"),
        ({"class_weights": np.ones(2)}, ValueError, "one entry per class"),
        ({"soft_cap": [1.0, 2.0]}, ValueError, "`soft_cap` must be a scalar"),
        ({"weights": np.ones(4)}, ValueError, "`weights` has shape"),
        ({"reduce_axis": 1}, ValueError, "`reduce_axis=1`"),
        ({"ignore_index": 0.5}, TypeError, "`ignore_index` must be an integer"),
        ({"label_smoothing": [0.1, 0.2]}, ValueError, "must be a scalar"),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=message):
        jm.cross_entropy(**{"logits": np.ones((2, 4)), "labels": [0, 1]} | change)
