import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxmask as jm
from tests.helpers import assert_close
from tests.sparse.reference import RAGGED, dense, random_matrix, sparse

MATRIX = np.random.default_rng(0).normal(size=(14, 11)).astype(np.float32)
BAND = jm.BlockPattern.banded((6, 6), (2, 2), lower=1)


def largest_blocks(matrix, count):
    padded = np.pad(matrix.astype(float), ((0, 2), (0, 1)))
    norms = np.linalg.norm(padded.reshape(4, 4, 4, 3), axis=(1, 3))
    return norms >= np.sort(norms, axis=None)[-count]


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_prune_keeps_the_largest_blocks(scale):
    w = jm.prune(MATRIX * np.float32(scale), (4, 3), 0.3)
    np.testing.assert_array_equal(w.pattern.block_mask, largest_blocks(MATRIX, 5))
    assert_close(dense(w), MATRIX * np.float32(scale) * w.pattern.to_mask(), 0)


def test_pruning_in_steps_equals_pruning_at_once():
    stepwise = jm.prune(jm.prune(jm.prune(MATRIX, (4, 3), 1.0), (4, 3), 0.75), None, 0.3)
    assert_close(dense(stepwise), dense(jm.prune(MATRIX, (4, 3), 0.3)), 0)


def test_prune_to_another_block_shape():
    w = jm.prune(random_matrix(BAND), (1, 1), 0.25)
    kept = np.abs(dense(random_matrix(BAND))) >= np.abs(w.blocks[0]).min()
    assert kept.sum() == 9
    np.testing.assert_array_equal(w.pattern.block_mask, kept)


def test_ties_nan_and_nothing():
    assert jm.prune(np.ones((2, 2), jnp.bfloat16), 1, 0.5).pattern.block_rows.tolist() == [0, 0]
    assert np.isnan(jm.prune([[9.0, np.nan]], 1, 0.5).blocks[0]).all()
    assert jm.prune([[1, 2j]], 1, 0.5).blocks[0].item() == 2j
    assert not jm.prune(np.ones((2, 2)), 1, 0).todense().any()


def test_prune_refuses():
    with pytest.raises(ValueError, match="asks for 9 blocks"):
        jm.prune(random_matrix(BAND), (2, 2), 1.0)
    with pytest.raises(ValueError, match="must be a matrix"):
        jm.prune(np.ones(4), 2, 0.5)
    with pytest.raises(TypeError, match="`block_shape`"):
        jm.prune(MATRIX, None, 0.5)
    with pytest.raises(TypeError, match="outside"):
        jax.jit(lambda w: jm.prune(w, 2, 0.5))(MATRIX)


def stepped(optimizer, params):
    """The state after one step, with the parameters standing in for their gradient."""
    return jax.jit(lambda p: optimizer.update(p, optimizer.init(p), p)[1])(params)


def test_only_the_pruned_layers_moments_move():
    params = {"a": random_matrix(BAND), "b": {"a": random_matrix(BAND, seed=1)}}
    before = stepped(optax.adam(0.1), params)
    params["b"]["a"] = jm.prune(params["b"]["a"], (2, 2), 1 / 3)
    after = jm.repattern(before, params)
    assert after[0].count == 1
    for old, new in [(before[0].mu, after[0].mu), (before[0].nu, after[0].nu)]:
        assert new["a"] is old["a"]
        assert_close(
            dense(new["b"]["a"]), dense(old["b"]["a"]) * params["b"]["a"].pattern.to_mask(), 0
        )


@pytest.mark.parametrize(
    "pattern",
    [jm.BlockPattern.banded((14, 11), (4, 3), upper=1), jm.BlockPattern.banded((14, 11), 7)],
    ids=["same grid", "another grid"],
)
def test_new_blocks_start_at_zero(pattern):
    before = stepped(optax.adam(0.1), random_matrix(RAGGED))
    after = jm.repattern(before, sparse(MATRIX, pattern))
    assert after[0].mu.pattern == pattern
    assert_close(dense(after[0].mu), dense(before[0].mu) * pattern.to_mask(), 0)


def test_dense_to_sparse_and_back():
    before, w = stepped(optax.adam(0.1), MATRIX), sparse(MATRIX, RAGGED)
    back = jm.repattern(jm.repattern(before, w), MATRIX)
    assert_close((back[0].count, back[0].mu), (1, before[0].mu * RAGGED.to_mask()), 0)


OPTIMIZERS = {
    "chain": optax.chain(optax.clip_by_global_norm(1.0), optax.lion(0.1)),
    "adafactor": optax.adafactor(0.1, factored=False),
    "muon": optax.contrib.muon(0.1),
    "novograd": optax.novograd(0.1),
    "multi_steps": optax.MultiSteps(optax.adam(0.1), 2),
    "train_only": jm.train_only(optax.adam(0.1), {"w": True, "frozen": False}),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_state_fits_the_new_parameters(name):
    optimizer, params = (
        OPTIMIZERS[name],
        {"w": random_matrix(RAGGED), "frozen": random_matrix(RAGGED)},
    )
    state = optimizer.init(params)
    params = {key: jm.prune(w, (4, 3), 0.2) for key, w in params.items()}
    moved, fresh = jm.repattern(state, params), jax.eval_shape(optimizer.init, params)
    assert jax.tree.structure(moved) == jax.tree.structure(fresh)
    assert list(map(np.shape, jax.tree.leaves(moved))) == list(
        map(np.shape, jax.tree.leaves(fresh))
    )


def test_repattern_refuses_what_cannot_follow():
    params = {"w": random_matrix(BAND)}
    pruned = {"w": jm.prune(params["w"], (2, 2), 1 / 3)}
    with pytest.raises(ValueError, match="factored=False"):
        jm.repattern(optax.adafactor(0.1, min_dim_size_to_factor=2).init(params), pruned)
    with pytest.raises(ValueError, match=r"mu\['w'\].*no matrix of that shape"):
        jm.repattern(optax.adam(0.1).init(params), {"other": pruned["w"]})
