import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxmask as jm
from tests.helpers import assert_close
from tests.sparse.reference import (
    KEY,
    RAGGED,
    dense,
    norms,
    random_dynamic,
    random_matrix,
    spread,
    stack,
    with_indices,
)

rng = np.random.default_rng(0)
PATTERNS = [jm.BlockPattern.random(jax.random.key(seed), (8, 8), 2, 0.4) for seed in range(3)]
D = random_dynamic(PATTERNS[0])
LAYERS = stack([random_dynamic(pattern, seed) for seed, pattern in enumerate(PATTERNS)])
X = rng.normal(size=(3, 8)).astype(np.float32)


def test_conversions():
    matrix = dense(D)
    assert D.pattern == PATTERNS[0]
    assert_close((D.todense(), dense(D.T), D.to_scipy().toarray()), (matrix, matrix.T, matrix), 0)
    assert_close((dense(D.to_static()), dense(D.to_static().to_dynamic())), (matrix, matrix), 0)
    assert_close(dense(jm.DynamicBlockSparse.from_dense(matrix, PATTERNS[0])), matrix, 0)
    made = jax.jit(jm.DynamicBlockSparse.init)(KEY, PATTERNS[0])
    assert_close(dense(made), dense(jm.BlockSparse.init(KEY, PATTERNS[0])), 0)


def test_stacked_layers_have_a_pattern_each():
    a, b, c = matrices = dense(LAYERS)
    assert (LAYERS.shape, LAYERS.ndim) == ((3, 8, 8), 3)
    assert_close((LAYERS.todense(), dense(LAYERS.T)), (matrices, matrices.mT), 0)
    assert_close(jax.lax.scan(lambda x, d: (x @ d, None), X, LAYERS)[0], X @ a @ b @ c)
    assert_close(jax.vmap(lambda d: X @ d)(LAYERS), X @ matrices)
    with pytest.raises(ValueError, match="differ in pattern"):
        LAYERS.to_static()


def test_stacked_static_matrices():
    w = stack([random_matrix(PATTERNS[0], seed) for seed in range(2)])
    assert w.shape == (2, 8, 8)
    assert_close((w.todense(), dense(w.T)), (dense(w), dense(w).mT), 0)
    assert_close(dense(w.to_dynamic().to_static()), dense(w), 0)


@pytest.mark.parametrize("row", [-1, 4, "repeated"])
def test_a_bad_index_gives_nan(row):
    rows, cols = np.array(D.block_rows), np.array(D.block_cols)
    rows[0], cols[0] = (rows[1], cols[1]) if row == "repeated" else (row, 0)
    d = jm.DynamicBlockSparse(D.blocks, rows, cols, 8)
    gradient = jax.grad(lambda x: (x @ d).sum())(X)
    for result in (
        X @ d,
        d.todense(),
        jm.block_norms(d, 2),
        jm.regrow(d, X[:2].reshape(4, 4), 1).blocks,
    ):
        assert np.isnan(result).all()
    assert np.isnan(gradient).any()
    with pytest.raises(ValueError, match="distinct blocks"):
        d.to_static()


def test_no_blocks(route):
    d = jm.DynamicBlockSparse(np.zeros((0, 2, 2)), [], [], 8)
    assert_close((X @ d, d.todense()), (0 * X, np.zeros((8, 8))), 0)
    assert d.to_static().pattern.density == 0


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: random_matrix(RAGGED).to_dynamic(), ValueError, "must be equal"),
        (
            lambda: jm.DynamicBlockSparse(D.blocks, D.block_rows, D.block_cols, 9),
            ValueError,
            "fill",
        ),
        (
            lambda: jm.DynamicBlockSparse(D.blocks, [0], [0], 8),
            ValueError,
            "one row and one column",
        ),
        (lambda: jm.DynamicBlockSparse([[[1.0]]], [0.5], [0], 8), TypeError, "must be integers"),
        (lambda: X @ jm.partition(D, True)[0], ValueError, "`combine`"),
        (lambda: X @ jax.tree.map(jnp.bfloat16, D), TypeError, "have become bfloat16"),
        (lambda: jm.partition(D, np.eye(8, dtype=bool)), TypeError, "one bool"),
        (lambda: jax.jit(lambda d: d.to_static())(D), TypeError, "outside"),
        (lambda: jm.regrow(D.to_static(), np.ones((4, 4)), 1), TypeError, "to_dynamic"),
        (lambda: jm.regrow(D, np.ones((8, 8)), 1), ValueError, "block_norms"),
        (lambda: jm.regrow(D, np.ones((4, 4)), 0.3), TypeError, "one integer"),
        (lambda: jm.repattern(jm.partition(D, True)[0], D), ValueError, "`previous`"),
    ],
)
def test_mistakes(call, error, message):
    with pytest.raises(error, match=message):
        call()


def regrown(matrix, scores, k):
    """The block mask after RigL's step, and that of the blocks which stay."""
    sizes = norms(matrix, 2).ravel()
    stored, free = np.flatnonzero(sizes), np.flatnonzero(sizes == 0)
    k = min(k, len(stored), len(free))
    kept, grown = np.zeros((2, 16), bool)
    kept[sorted(stored, key=sizes.__getitem__)[k:]] = True
    grown[sorted(free, key=lambda at: -scores.flat[at])[:k]] = True
    return (kept | grown).reshape(4, 4), kept.reshape(4, 4)


@given(seed=st.integers(0, 2**16), k=st.integers(0, 8), density=st.sampled_from([0.375, 0.75, 1]))
def test_regrow(seed, k, density):
    d = random_dynamic(jm.BlockPattern.random(jax.random.key(seed), 8, 2, density), seed)
    scores = np.random.default_rng(seed).choice([-np.inf, -2, 0, 1, np.inf], (4, 4))
    new = jm.regrow(d, scores, k)
    mask, kept = regrown(dense(d), scores, k)
    np.testing.assert_array_equal(new.pattern.block_mask, mask)
    assert_close(dense(new), dense(d) * spread(kept, 2), 0)
    stays = kept[np.asarray(d.block_rows), np.asarray(d.block_cols)]
    np.testing.assert_array_equal(np.asarray(new.blocks)[stays], np.asarray(d.blocks)[stays])


def test_regrow_shows_faults():
    scores = np.where(PATTERNS[0].block_mask, np.nan, 1.0)
    assert np.isfinite(jm.regrow(D, scores, 2).blocks).all()
    assert np.isnan(jm.regrow(D, scores, -1).blocks).all()
    assert np.isnan(jm.regrow(D, scores * np.nan, 1).blocks).any((1, 2)).sum() == 1


def test_a_whole_rigl_run_is_one_program_and_equals_the_masked_dense_run():
    optimizer, target = optax.adam(0.05), rng.normal(size=(3, 3, 8)).astype(np.float32)

    def loss(layers):
        return jnp.sum((jax.vmap(lambda w: X @ w)(layers) - target) ** 2)

    def step(carry, k):
        before, state = carry
        d = jm.regrow(before, jm.block_norms(jax.grad(loss)(before.todense()), 2), k)
        state = jm.repattern(state, d, previous=before)
        values, indices = jm.partition(d, True)
        gradient = jax.grad(lambda values: loss(jm.combine(values, indices)))(values)
        updates, state = optimizer.update(gradient, state)
        return (jm.combine(optax.apply_updates(values, updates), indices), state), None

    moved = [0, 2, 0, 3, 0]
    first = LAYERS, optimizer.init(jm.partition(LAYERS, True)[0])
    (d, state), _ = jax.jit(lambda first: jax.lax.scan(step, first, np.array(moved)))(first)
    assert len(jax.tree.leaves(state)) == 3

    w, mu, nu = dense(LAYERS), 0, 0
    for count, k in enumerate(moved, 1):
        scores = norms(2 * X.T @ (X @ w - target), 2)
        mask, kept = spread(
            [regrown(*each, k) for each in zip(w, scores, strict=True)], 2
        ).swapaxes(0, 1)
        w, mu, nu = w * kept, mu * kept, nu * kept
        gradient = 2 * X.T @ (X @ w - target) * mask
        mu, nu = 0.9 * mu + 0.1 * gradient, 0.999 * nu + 0.001 * gradient**2
        w = w - 0.05 * mu / (1 - 0.9**count) / (np.sqrt(nu / (1 - 0.999**count)) + 1e-8)
    assert_close((dense(d), dense(with_indices(state[0].mu, d))), (w, mu), 1e-4)


def test_moments_follow_between_the_two_types():
    moment = jm.partition(D * 3, True)[0]
    static = jm.repattern({"mu": moment}, D.to_static(), previous=D)
    assert_close(dense(static["mu"]), 3 * dense(D), 1e-6)
    assert_close(jm.repattern(static, D)["mu"], moment, 0)
    assert_close(jm.repattern({"mu": moment}, dense(D), previous=D)["mu"], 3 * dense(D), 1e-6)


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_block_norms(scale):
    matrix = (scale * rng.normal(size=(2, 7, 5))).astype(np.float32)
    assert_close(
        jm.block_norms(matrix, 2), norms(np.pad(matrix, ((0, 0), (0, 1), (0, 1))), 2), 1e-6
    )


@pytest.mark.parametrize("scale", [1.0, 2.0**80])
def test_whole_numbers_of_equal_norm_tie_exactly(scale):
    pairs = scale * np.array([[6, 7, 2, 9], [1, 13, 7, 11], [5, 14, 10, 11]])
    first, second = jm.block_norms(pairs, (1, 2)).T
    np.testing.assert_array_equal(first, second)


def test_block_norms_of_sparse_matrices():
    assert_close(jm.block_norms(LAYERS, None), norms(dense(LAYERS), 2))
    assert_close(jm.block_norms(D, 4), norms(dense(D), 4))
    w = random_matrix(RAGGED)
    assert_close(jm.block_norms(w, (4, 3)), jm.block_norms(dense(w), (4, 3)))


def test_a_group_lasso_has_no_gradient_on_a_block_of_zeros():
    gradient = jax.grad(lambda w: jm.block_norms(w, (1, 2)).sum())(jnp.array([[3.0, 4, 0, 0]]))
    assert_close(gradient, np.array([[0.6, 0.8, 0, 0]]))
