import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxmask as jm
from tests.helpers import assert_close

rng = np.random.default_rng(0)
WHERE = np.array([[0, 1, 1], [1, 0, 0]], bool)
A, B = rng.uniform(0.1, 0.9, (2, 2, 3, 4)).astype(np.float32)
LABELS = rng.integers(4, size=(2, 3))


def test_a_missing_target():
    def loss(w):
        return jm.masked_loss(optax.squared_error)(w * jnp.ones(2), [3, np.nan], where=[1, 0])

    assert jax.value_and_grad(loss)(1.0) == (4, -4)


@pytest.mark.parametrize(
    ("fn", "first", "second"),
    [
        (optax.huber_loss, A[..., 0], B[..., 0]),
        (lambda x, y: jnp.log(x) / y, A[..., 0], B[..., 0]),
        (optax.cosine_distance, A, B),
        (optax.softmax_cross_entropy_with_integer_labels, A, LABELS),
    ],
    ids=["elementwise", "log and division", "trailing axis", "integers"],
)
def test_equals_the_loss_of_the_kept_examples(fn, first, second):
    def poisoned(array):
        array = array.copy()
        array[~WHERE] = np.nan if array.dtype.kind == "f" else 10**6
        return array

    step = jax.jit(jax.value_and_grad(jm.masked_loss(fn)))
    loss, gradient = step(poisoned(first), poisoned(second), where=WHERE)
    expected = jax.jit(jax.value_and_grad(lambda x: fn(x[WHERE], second[WHERE]).mean()))(first)
    assert_close((loss, gradient), expected)


@pytest.mark.parametrize("where", [[False, True, False], [False] * 3], ids=["one", "none"])
def test_parameters_get_no_nan_from_a_loss_with_a_narrow_domain(where):
    x = jnp.array([0.0, 12.0, jnp.nan])

    def loss(closed_over, scalar):
        fn = jm.masked_loss(lambda x, scalar: closed_over * scalar * jnp.log(x - 10))
        return fn(x, scalar, where=where)

    expected = np.log(2) * any(where)
    assert_close(jax.jit(jax.value_and_grad(loss, (0, 1)))(1.0, 1.0), [expected] * 3)
    assert_close(jax.grad(jax.jit(loss), (0, 1))(1.0, 1.0), [expected] * 2)


@pytest.mark.parametrize("where", [[False, True], [False, False]], ids=["one", "none"])
def test_no_nan_arises_on_the_way(where):
    loss = jm.masked_loss(lambda p, q: jnp.log(p / (1 - q)) / (p - q))
    with jax.debug_nans():
        gradient = jax.grad(loss)(jnp.array([0.0, 0.5]), jnp.array([1.0, 0.25]), where=where)
    assert gradient[0] == 0


def test_a_module_as_the_loss():
    class Scaled(eqx.Module):
        scale: jax.Array

        def __call__(self, x):
            return self.scale * jnp.log(x)

    def loss(module):
        return jm.masked_loss(module)([np.e, -1.0], where=[True, False])

    assert_close(jax.value_and_grad(loss)(Scaled(jnp.array(3.0))), (3, 1))


def test_masks_and_arrays_broadcast_and_options_reach_the_mean():
    x, y, rows = A[..., 0].copy(), B[:1, :, 0], np.array([[False], [True]])
    x[0] = np.nan
    loss = jm.masked_loss(jnp.subtract)
    means, counts = loss(x, y, where=rows, axis=1, empty=7.0, return_count=True)
    assert_close((means, counts), (np.array([7, (x[1] - y).mean()]), np.array([0, 3])))
    assert_close(loss(A[..., 0], y, where=WHERE), (A[..., 0] - y)[WHERE].mean())


def test_half_precision_is_widened_before_the_loss_runs():
    assert jm.masked_loss(jnp.square)(np.float16([300]), where=[True]) == 90_000


def test_no_mask_no_examples_and_one_example():
    loss = jm.masked_loss(jnp.square)
    assert loss([1.0, 3.0], where=None) == 5
    assert loss([], where=[]) == 0
    assert (loss(3.0, where=True), loss(np.nan, where=False)) == (9, 0)


@pytest.mark.parametrize("shape", [(3,), (2,), (2, 4), (2, 3, 1)])
def test_a_mask_that_does_not_fit_the_losses(shape):
    with pytest.raises(ValueError, match="`where` has shape"):
        jm.masked_loss(jnp.square)(A[..., 0], where=np.ones(shape, bool))


def test_a_loss_that_is_not_per_example():
    with pytest.raises(ValueError, match="one loss per example"):
        jm.masked_loss(jnp.mean)(A[..., 0], where=WHERE)
    with pytest.raises(TypeError, match="`fn` must be a function"):
        jm.masked_loss(A)


def test_it_can_be_pickled():
    loss = pickle.loads(pickle.dumps(jm.masked_loss(optax.squared_error)))
    assert loss([1.0, 1.0], [3.0, np.nan], where=[1, 0]) == 4


@pytest.mark.parametrize("transform", [lambda fn: fn, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_a_batch_as_a_training_step_has_it(transform, make_key):
    def per_example(batch, keys, k, *, matrix):
        noise = jax.vmap(lambda key: jax.random.uniform(key, (4,)))(keys)
        scores = (batch["x"] + noise) @ matrix * batch["pair"][0]
        return jax.lax.top_k(scores, k)[0].sum(-1), {"scores": scores}

    # The shared matrix has as many rows as there are examples.
    x, matrix, where = A.reshape(6, 4)[:4], jnp.asarray(B[0].T), np.arange(4) > 0
    keys, pair = jax.random.split(make_key(0), 4), (np.ones((4, 1), "f"), np.arange(4))
    poisoned = np.where(where[:, None], x, np.nan)

    def ours(matrix, where):
        batch = {"x": poisoned, "pair": pair}
        return jm.masked_loss(per_example)(
            batch, keys, 2, matrix=matrix, where=where, return_count=True
        )

    def plain(matrix):
        losses, aux = per_example({"x": x, "pair": pair}, keys, 2, matrix=matrix)
        return losses[where].mean(), aux

    (loss, (count, aux)), gradient = transform(jax.value_and_grad(ours, has_aux=True))(
        matrix, where
    )
    (expected, expected_aux), expected_gradient = jax.value_and_grad(plain, has_aux=True)(matrix)
    assert_close((loss, count, gradient), (expected, 3, expected_gradient))
    assert_close(aux["scores"][1:], expected_aux["scores"][1:])


def test_a_list_of_unlike_arrays_is_a_batch_with_parts():
    loss = jm.masked_loss(lambda batch: optax.softmax_cross_entropy_with_integer_labels(*batch[:2]))
    expected = optax.softmax_cross_entropy_with_integer_labels(A, LABELS)[WHERE].mean()
    assert_close(loss([A, LABELS, ()], where=WHERE), expected)
