import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse

import jaxmask as jm
from tests.helpers import assert_close
from tests.sparse.reference import KEY, MIXED, RAGGED, dense, random_matrix

patterns = pytest.mark.parametrize("pattern", [RAGGED, MIXED], ids=["ragged", "mixed"])


@patterns
def test_dense_and_transposed_forms(pattern):
    w = random_matrix(pattern)
    with jax.debug_nans(), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert_close((w.todense(), dense(w.T)), (dense(w), dense(w).T), 0)
    poisoned = np.where(pattern.to_mask(), dense(w), np.nan)
    assert_close(jm.BlockSparse.from_dense(poisoned, pattern), w, 0)


def test_conversions_are_differentiable():
    def total(matrix):
        return jnp.sum(jm.BlockSparse.from_dense(matrix, RAGGED).T.todense() ** 2) / 2

    matrix = np.arange(154.0).reshape(14, 11)
    assert_close(jax.jit(jax.grad(total))(matrix), matrix * RAGGED.to_mask(), 0)


def test_init_gives_every_output_unit_variance():
    pattern = jm.BlockPattern.from_sizes([[1, 1, 0], [0, 1, 1]], [16, 400], [300, 300, 300])
    variances = (dense(jm.BlockSparse.init(KEY, pattern)) ** 2).sum(0).reshape(3, 300).mean(1)
    assert_close(variances, np.ones(3), 0.06)
    assert (
        jax.eval_shape(lambda: jm.BlockSparse.init(KEY, pattern, jnp.bfloat16)).dtype == "bfloat16"
    )


def test_an_optimizer_moves_only_the_stored_floats():
    w = jm.BlockSparse.from_scipy(scipy.sparse.csr_array([[0, 2], [3, 0]]), (1, 1))
    optimizer = optax.sgd(0.1)
    gradient = jax.grad(lambda w: (w @ jnp.ones(2)).sum())(w)
    updates, _ = optimizer.update(gradient, optimizer.init(w))
    assert_close(optax.apply_updates(w, updates).todense(), np.array([[0, 1.9], [2.9, 0]]), 1e-7)
    assert optax.tree.size(optax.adam(0.1).init(w)[0].mu) == 2


@patterns
def test_to_scipy_stores_exactly_the_pattern(pattern):
    w = random_matrix(pattern)
    matrix = w.to_scipy()
    assert_close(matrix.toarray(), dense(w), 0)
    assert matrix.nnz == pattern.to_mask().sum()


@pytest.mark.parametrize("kind", ["csr", "csc", "coo", "bsr", "dia", "lil"])
def test_from_scipy(kind):
    w = random_matrix(RAGGED)
    matrix = scipy.sparse.csr_matrix(dense(w)).asformat(kind)
    assert_close(dense(jm.BlockSparse.from_scipy(matrix, (4, 3))), dense(w), 0)


def test_scipy_duplicates_add_and_zero_blocks_survive():
    repeated = scipy.sparse.coo_array(([1.0, 2.0], ([0, 0], [1, 1])), shape=(3, 3))
    assert_close(dense(jm.BlockSparse.from_scipy(repeated, 2)), repeated.toarray(), 0)
    zeros = jax.tree.map(np.zeros_like, random_matrix(RAGGED, dtype=jnp.bfloat16))
    assert jm.BlockSparse.from_scipy(zeros.to_scipy(), (4, 3)).pattern == RAGGED
    empty = jm.BlockSparse.from_scipy(scipy.sparse.csr_array((3, 3)), 2)
    assert (empty.pattern.density, empty.to_scipy().nnz) == (0, 0)


def test_equal_blocks_are_scipys_own():
    w = random_matrix(jm.BlockPattern.random(KEY, (8, 12), (2, 3), 0.5))
    assert_close(
        w.blocks, scipy.sparse.bsr_array(dense(w), blocksize=(2, 3)).sorted_indices().data, 0
    )


def test_the_tree_can_hold_anything():
    labels = jax.tree.map(lambda _: "label", random_matrix(RAGGED))
    assert repr(labels) == "BlockSparse(str, BlockPattern(14×11, 7 of 4×4 blocks))"


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jm.BlockSparse.from_dense(np.eye(3), RAGGED), ValueError, "`dense` has shape"),
        (lambda: jm.BlockSparse.from_dense(np.eye(3), np.eye(3)), TypeError, "a BlockPattern"),
        (lambda: jm.BlockSparse.init(KEY, RAGGED, int), TypeError, "`dtype` must be a float"),
        (lambda: jm.BlockSparse([np.ones((7, 4, 3))], RAGGED), ValueError, "one array per block"),
        (lambda: jm.BlockSparse.from_scipy(np.eye(3), 1), TypeError, "from_dense"),
        (lambda: jax.jit(jm.BlockSparse.to_scipy)(random_matrix(RAGGED)), TypeError, "outside"),
        (lambda: np.asarray(random_matrix(RAGGED)), TypeError, "todense"),
        (lambda: jnp.matmul(jnp.ones(14), random_matrix(RAGGED)), TypeError, "BlockSparse"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
