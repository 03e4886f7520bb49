import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxmask as jm
from tests.helpers import assert_close


def run(optimizer, params, gradients, counts, **extra):
    """The updates of each micro-batch, and the last state."""
    state, updates = optimizer.init(params), []
    for gradient, count in zip(gradients, counts, strict=True):
        update, state = optimizer.update(gradient, state, params, count=count, **extra)
        updates.append(update)
    return updates, state


def test_micro_batches_give_the_mean_of_all_terms():
    means, counts = zip(
        *(jm.nonzero_mean(each, return_count=True) for each in ([1, 1, 1], [5, 0, 0])), strict=True
    )
    assert run(jm.accumulate(optax.identity(), 2), 0.0, means, counts)[0] == [0, 2]


def test_training_on_padded_micro_batches_equals_training_on_the_whole_batch():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(5, 16, 6)).astype(np.float32)
    real = np.arange(16) < np.array([[16], [14], [2], [1], [0]])
    labels = np.where(real, rng.integers(3, size=(5, 16)), -100)
    schedule = optax.linear_schedule(0.1, 0.01, 3)
    inner = optax.chain(optax.clip_by_global_norm(0.2), optax.adamw(schedule, eps=0.1))
    start = {"w": jnp.ones((6, 3)), "b": jnp.zeros(3)}

    def train(optimizer, x, labels):
        def step(carry, batch):
            params, state = carry

            def loss(params):
                logits = batch[0] @ params["w"] + params["b"]
                return jm.cross_entropy(logits, batch[1], return_count=True)

            gradient, count = jax.grad(loss, has_aux=True)(params)
            updates, state = optimizer.update(gradient, state, params, count=count)
            return (optax.apply_updates(params, updates), state), None

        return jax.lax.scan(step, (start, optimizer.init(start)), (x, labels))[0][0]

    expected = train(inner, np.stack([x] * 3), np.stack([labels] * 3))
    result = train(jm.accumulate(inner, 5), np.concatenate([x] * 3), np.concatenate([labels] * 3))
    assert_close(result, expected)


def test_an_empty_window_moves_nothing():
    optimizer, ones = jm.accumulate(optax.adamw(0.1, weight_decay=0.1), 2), jnp.ones(2)
    _, before = run(optimizer, ones, [ones] * 2, [1, 1])
    updates, after = run(optimizer, ones, [ones, ones, ones, ones * jnp.nan], [1, 1, 0, 0])
    assert not np.any(updates[2:])
    chex.assert_trees_all_equal(after.inner_state, before.inner_state)


def test_a_fault_shows_in_its_own_window_alone():
    optimizer = jm.accumulate(optax.identity(), 1)
    updates, _ = run(optimizer, 0.0, [1.0, np.nan, 1.0, 3.0], [-1, 1, np.nan, 2])
    np.testing.assert_array_equal(updates, [np.nan, np.nan, np.nan, 3])


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_precision_totals_neither_overflow_nor_stall(dtype):
    one = jnp.ones(1, dtype)
    with jax.numpy_dtype_promotion("strict"):
        updates, _ = run(jm.accumulate(optax.sgd(1.0), 300), one, [one] * 300, [1000] * 300)
    assert (updates[-1].dtype, updates[-1][0]) == (dtype, -1)


def test_the_updates_have_the_precision_of_the_parameters(x64):
    gradients = [jnp.ones(1, jnp.bfloat16), jnp.zeros(1, jnp.bfloat16)]
    updates, _ = run(jm.accumulate(optax.identity(), 2), jnp.ones(1), gradients, [1, 2])
    assert_close(updates[1], np.array([1 / 3]), 1e-15)


def test_it_chains_and_passes_keywords_on():
    scale = optax.GradientTransformationExtraArgs(
        lambda params: (), lambda updates, state, params, *, factor: (factor * updates, state)
    )
    optimizer = optax.chain(jm.accumulate(scale, 2), optax.scale(-1.0))
    assert run(optimizer, 0.0, [1.0, 5.0], [3, 1], factor=10.0)[0] == [0, -20]


def test_a_state_that_holds_a_random_key():
    noisy = optax.add_noise(1.0, 0.5, key=0)
    updates, _ = run(jm.accumulate(noisy, 2), jnp.ones(2), [jnp.ones(2)] * 2, [1, 1])
    assert_close(updates[1], noisy.update(jnp.ones(2), noisy.init(jnp.ones(2)))[0])


def test_under_vmap_each_model_has_its_own_counts():
    optimizer = jm.accumulate(optax.identity(), 2)
    last = jax.vmap(lambda counts: run(optimizer, 0.0, [1.0, 5.0], counts)[0][1])
    assert last(jnp.array([[3, 1], [0, 0], [0, 2]])).tolist() == [2, 0, 5]


@pytest.mark.parametrize("transform", [lambda fn: fn, jax.jit], ids=["eager", "jit"])
def test_last_closes_a_short_window_and_the_next_starts_afresh(transform):
    optimizer = jm.accumulate(optax.identity(), 3)
    state, update, seen = optimizer.init(0.0), transform(optimizer.update), []
    assert not state.has_stepped
    calls = [(1, 3, 0), (5, 1, 1), (9, 0, 1), (1, 1, 0), (2, 1, 0), (6, 1, 1), (7, 2, 1)]
    for gradient, count, last in calls:
        updates, state = update(float(gradient), state, count=count, last=bool(last))
        seen.append(updates.item() if state.has_stepped else None)
    assert seen == [None, 2, None, None, None, 3, 7]


def test_a_schedule_sets_the_length_of_each_window():
    optimizer = jm.accumulate(optax.identity(), optax.linear_schedule(1, 3, 2), average="value")

    def step(state, batch):
        gradient, count = batch
        updates, state = optimizer.update(gradient, state, count=count, value=gradient)
        return state, (updates, state.has_stepped)

    counts = jnp.array([1, 0, 0, 1, 1, 1, 1, 1, 1])  # the second window is empty, and still counts
    state, (updates, stepped) = jax.lax.scan(
        step, optimizer.init(0.0), (jnp.arange(1.0, 10), counts)
    )
    assert updates.tolist() == [1, 0, 0, 0, 0, 5, 0, 0, 8]
    assert (stepped == (updates != 0)).all()
    assert state.window == 4
    assert np.isnan(run(jm.accumulate(optax.identity(), lambda _: 0), 0.0, [1.0], [1])[0])


def test_only_a_new_option_brings_new_state():
    def leaves(every, **options):
        return len(jax.tree.leaves(jm.accumulate(optax.identity(), every, **options).init(0.0)))

    assert [leaves(2), leaves(2, average=("value",)), leaves(lambda _: 2)] == [3, 4, 4]


def test_bad_input():
    with pytest.raises(ValueError, match="`every` must be at least 1"):
        jm.accumulate(optax.sgd(0.1), 0)
    with pytest.raises(TypeError, match="`optimizer` must be an optax transformation"):
        jm.accumulate(optax.sgd, 2)
    optimizer = jm.accumulate(optax.sgd(0.1), 2)
    with pytest.raises(TypeError, match="`count` is missing"):
        optimizer.update(1.0, optimizer.init(1.0))
    with pytest.raises(ValueError, match="`count` must be a scalar"):
        optimizer.update(1.0, optimizer.init(1.0), count=jnp.ones(2))
    with pytest.raises(ValueError, match="`last` must be a scalar"):
        optimizer.update(1.0, optimizer.init(1.0), count=1, last=[True, False])
