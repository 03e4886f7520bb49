import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxmask as jm
from tests.helpers import assert_close, temporary_bytes
from tests.sparse.reference import KEY, RAGGED, dense, random_dynamic, random_matrix, stack

BAND = jm.BlockPattern.banded((6, 6), 2, lower=1)


@pytest.mark.parametrize("make", [random_matrix, random_dynamic])
def test_scalars_and_arrays(make):
    w, identity = make(BAND), np.eye(6, dtype=np.uint8)
    matrix = dense(w)
    scaled = 2 * w, w * np.float32(2), jnp.array(2.0) * w, w / 0.5, -2 * -w
    assert all(type(each) is type(w) for each in scaled)
    assert_close(list(map(dense, scaled)), [2 * matrix] * 5, 0)
    sums = identity + w, jnp.eye(6) + w, w + identity, identity - w, w - identity
    assert_close(sums, (identity + matrix,) * 3 + (identity - matrix, matrix - identity))
    assert not np.signbit(w - identity)[matrix == identity].any()
    assert (2 * w.astype(jnp.bfloat16)).dtype == jnp.bfloat16


def test_the_subdiagonal_block_is_nilpotent_so_its_exponential_is_one_sum():
    w = random_matrix(jm.BlockPattern.subdiagonal(3, 2))
    assert (w @ w).pattern.density == 0
    assert_close((np.eye(5) + w) @ (np.eye(5) - w), np.eye(5))
    assert_close(np.eye(5) + (w + w @ w / 2), jax.scipy.linalg.expm(w.todense()))


def random_grid(rng, rows, cols):
    heights, widths = (np.diff(np.union1d(rng.integers(0, n, 3), [0, n])) for n in (rows, cols))
    mask = rng.random((len(heights), len(widths))) < 0.5
    mask[0, -1] = True
    return random_matrix(jm.BlockPattern.from_sizes(mask, heights, widths), rng.integers(99))


@settings(max_examples=4)
@given(seed=st.integers(0, 2**16))
def test_any_two_grids(seed):
    rng = np.random.default_rng(seed)
    a, b, c = random_grid(rng, 6, 7), random_grid(rng, 6, 7), random_grid(rng, 7, 5)
    difference, product = jax.jit(lambda a, b, c: (a - b, a @ c))(a, b, c)
    for result, expected in ((difference, dense(a) - dense(b)), (product, dense(a) @ dense(c))):
        assert_close(result.todense(), expected)
        np.testing.assert_array_equal(result.pattern.to_mask(), expected != 0)


def test_gradient_of_a_polynomial():
    def loss(w):
        return jnp.sum((np.eye(6) + (w + w @ w @ w.T)) ** 2)

    w = random_matrix(BAND)
    expected = jax.grad(loss)(jnp.asarray(dense(w))) * BAND.to_mask()
    assert_close(dense(jax.jit(jax.grad(loss))(w)), expected)


def test_stacked_layers_add():
    a, b = (
        stack([random_matrix(pattern, 0), random_matrix(pattern, 1)]) for pattern in (BAND, BAND.T)
    )
    assert_close(dense(a + b), dense(a) + dense(b))


def test_a_product_holds_neither_the_matrix_nor_every_pair():
    pattern = jm.BlockPattern.banded(2**15, 8, lower=10, upper=10)
    w = jax.eval_shape(jm.BlockSparse.init, KEY, pattern)
    gradient = jax.grad(lambda w: jnp.sum((w @ w).blocks[0] ** 2))
    assert temporary_bytes(gradient, w) < 20 * 4 * w.blocks[0].size


def test_mistakes():
    w, d = random_matrix(BAND), random_dynamic(BAND)
    with pytest.raises(TypeError, match="scalar only"):
        w * np.ones(6)
    with pytest.raises(TypeError, match="scalar only"):
        w * w
    with pytest.raises(ValueError, match="cannot be added"):
        w + random_matrix(RAGGED)
    with pytest.raises(TypeError, match="float type"):
        w.astype(int)
    for call in (lambda: w + d, lambda: d - d, lambda: d @ w):
        with pytest.raises(TypeError, match="to_static"):
            call()
