import equinox as eqx
import jax
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxmask as jm
from tests.helpers import assert_close, compilations
from tests.sparse.reference import KEY, dense, norms, spread, with_indices

rng = np.random.default_rng(0)
PARAMS = {
    "a": rng.normal(size=(8, 8)).astype(np.float32),
    "b": 1.2 * rng.normal(size=(8, 12)).astype(np.float32),
    "bias": np.ones(8, np.float32),
    "table": np.ones((4, 4), np.float32),
}
WHICH = {"a": True, "b": True, "bias": False, "table": False}
LAYERS = rng.normal(size=(3, 8, 8)).astype(np.float32)


def counts(params):
    return [len(w.blocks[0]) for w in jax.tree.leaves(params, jm.is_sparse) if jm.is_sparse(w)]


def best(scores, count):
    return scores >= np.sort(scores.reshape(*scores.shape[:-2], -1))[..., -count, None, None]


def test_one_budget_keeps_the_best_blocks_of_all_even_in_steps():
    pruned = jm.prune_model(PARAMS, 2, 0.75, which=WHICH)
    pruned = jm.prune_model(pruned, None, 0.5, which=lambda path, w: jm.is_sparse(w))
    side_by_side = np.hstack([PARAMS["a"], PARAMS["b"]])
    expected = side_by_side * spread(best(norms(side_by_side, 2), 20), 2)
    assert_close(np.hstack([dense(pruned["a"]), dense(pruned["b"])]), expected, 0)
    assert pruned["table"] is PARAMS["table"]


def test_a_budget_for_each():
    assert counts(jm.prune_model(PARAMS, 2, 0.25, which=WHICH, per_matrix=True)) == [4, 6]


def test_no_matrix_is_emptied():
    params = PARAMS | {"a": PARAMS["a"] / 1000}
    assert counts(jm.prune_model(params, 2, 0.25, which=WHICH)) == [1, 9]
    assert counts(jm.prune_model(params, 2, 0, which=WHICH)) == [1, 1]


@settings(max_examples=5)
@given(density=st.floats(0.2, 1), multiple=st.sampled_from([2, 4]))
def test_counts_that_devices_divide(density, multiple):
    pruned = jm.prune_model(PARAMS, 2, density, which=WHICH, multiple_of=multiple)
    assert all(count % multiple == 0 for count in counts(pruned))
    assert abs(sum(counts(pruned)) - round(40 * density)) <= multiple / 2
    again = jm.prune_model(pruned, 2, density, which=WHICH, multiple_of=multiple)
    assert counts(again) == counts(pruned)


def test_scores_of_ones_own_never_bring_a_block_back():
    scores = {"a": -np.arange(16).reshape(4, 4), "b": np.full((4, 6), -np.inf)}
    half = jm.prune(PARAMS["a"], 2, 0.5)
    pruned = jm.prune_model(PARAMS | {"a": half}, 2, 0.1, which=WHICH, scores=scores)
    assert counts(pruned) == [3, 1]
    first_three = np.flatnonzero(half.pattern.block_mask)[:3]
    np.testing.assert_array_equal(np.flatnonzero(pruned["a"].pattern.block_mask), first_three)


def test_stacked_layers_each_keep_their_own_best_and_their_moments():
    params = LAYERS
    state = optax.adam(0.1).update(params, optax.adam(0.1).init(params))[1]
    for count in (8, 4):
        previous, params = params, jm.prune_model(params, 2, count / 16, which=True, stacked=True)
        state = jm.repattern(state, params, previous=previous)
        expected = LAYERS * spread(best(norms(LAYERS, 2), count), 2)
        assert_close(dense(params), expected, 0)
        assert_close(dense(with_indices(state[0].mu, params)), 0.1 * expected)
    fresh = optax.adam(0.1).init(jm.partition(params, True)[0])
    assert jax.tree.structure(state) == jax.tree.structure(fresh)
    assert_close(
        dense(jm.prune(params, None, 1 / 8)), LAYERS * spread(best(norms(LAYERS, 2), 2), 2), 0
    )


def test_stacks_of_unequal_depth_share_a_budget():
    pruned = jm.prune_model([LAYERS, 9 * LAYERS[:1]], 2, 25 / 64, which=True, stacked=True)
    assert [w.blocks.shape[:2] for w in pruned] == [(3, 3), (1, 16)]


def test_stacked_static_layers_go_on_sharing_a_pattern():
    everything = jm.BlockPattern.from_block_mask(np.ones((4, 4), bool), 2)
    w = jm.prune(
        jax.vmap(lambda each: jm.BlockSparse.from_dense(each, everything))(LAYERS), 2, 0.25
    )
    assert_close(dense(w), LAYERS * spread(best((norms(LAYERS, 2) ** 2).sum(0), 4), 2), 0)


def test_an_equinox_model_of_bools_is_a_tree_and_not_a_function():
    model = eqx.nn.MLP(4, 4, 4, 1, key=KEY)
    which = jax.tree.map(lambda leaf: np.ndim(leaf) == 2, model)
    for choice in (which, lambda path, w: w.ndim == 2):
        assert counts(jm.prune_model(model, 2, 0.5, which=choice, per_matrix=True)) == [2, 2]


def test_twelve_matrices_and_their_moments_take_three_compilations():
    params = jax.device_put([rng.normal(size=(6, 4 + 2 * at)) for at in range(12)])
    state = optax.adam(0.1).init(params)
    with compilations() as seen:
        jm.repattern(state, jm.prune_model(params, 2, 0.5, which=True))
    assert len(seen) == 3


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"which": True}, ValueError, r"picks `params\['bias'\]`, of shape \(8,\)"),
        ({"which": False}, ValueError, "picks nothing"),
        ({"which": {"a": True}}, ValueError, "follow the structure"),
        ({"which": "a"}, TypeError, "must be bools"),
        ({"stacked": True}, ValueError, "layers, inputs, outputs"),
        ({"scores": PARAMS}, ValueError, r"shape \(4, 4\) for `params\['a'\]`"),
        ({"scores": {"a": np.ones((4, 4), complex)}}, TypeError, "must be real"),
        ({"multiple_of": 20}, ValueError, "at least 20"),
        ({"multiple_of": 2, "block_shape": 3}, ValueError, "divides the matrix"),
    ],
)
def test_mistakes(options, error, message):
    with pytest.raises(error, match=message):
        jm.prune_model(PARAMS, **{"block_shape": 2, "density": 0.5, "which": WHICH} | options)
