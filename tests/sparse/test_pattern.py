import copy
import json
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxmask import BlockPattern
from tests.sparse.reference import KEY, MIXED, RAGGED, random_matrix


def test_attributes():
    assert (RAGGED.shape, RAGGED.density) == ((14, 11), 7 / 16)
    assert (RAGGED.row_sizes, RAGGED.col_sizes) == ((4, 4, 4, 2), (3, 3, 3, 2))
    np.testing.assert_array_equal(
        RAGGED.to_mask(), np.kron(RAGGED.block_mask, np.ones((4, 3)))[:14, :11]
    )
    np.testing.assert_array_equal(RAGGED.T.to_mask(), RAGGED.to_mask().T)


def test_subdiagonal():
    expected = np.zeros((5, 5), bool)
    expected[-2:, :3] = True
    np.testing.assert_array_equal(BlockPattern.subdiagonal(2, 3).to_mask(), expected)


@pytest.mark.parametrize(("lower", "upper"), [(0, 0), (2, 0), (1, 3), (10**9, 0)])
def test_banded_counts_blocks(lower, upper):
    pattern = BlockPattern.banded((9, 20), (2, 3), lower=lower, upper=upper)
    expected = np.triu(np.tril(np.ones((5, 7), bool), upper), -min(lower, 5))
    np.testing.assert_array_equal(pattern.block_mask, expected)


@given(rows=st.integers(1, 12), cols=st.integers(1, 12), density=st.floats(0, 1))
def test_random_reaches_every_line_or_says_that_it_cannot(rows, cols, density):
    count = round(density * rows * cols)
    if count < max(rows, cols):
        with pytest.raises(ValueError, match="cannot reach every block row"):
            BlockPattern.random(KEY, (rows, cols), 1, density)
        count, density = max(rows, cols), 1 / min(rows, cols)
    mask = BlockPattern.random(KEY, (rows, cols), 1, density).block_mask
    assert (mask.sum(), mask.any(0).all(), mask.any(1).all()) == (count, True, True)


def test_random_is_uniform_and_fixed_by_its_key():
    patterns = [BlockPattern.random(key, (4, 6), 1, 0.5) for key in jax.random.split(KEY, 400)]
    assert np.abs(np.mean([each.block_mask for each in patterns], 0) - 0.5).max() < 0.1
    assert BlockPattern.random(KEY, (8, 8), 2, 0.5) == BlockPattern.random(
        jax.random.PRNGKey(0), 8, 2, 0.5
    )


def test_equal_patterns_built_apart_compile_once():
    traces = []
    total = jax.jit(lambda w: traces.append(w) or (jnp.ones(4) @ w).sum())
    total(random_matrix(BlockPattern.banded((4, 4), (2, 2))))
    total(random_matrix(BlockPattern.from_sizes(np.eye(2, dtype=int), [2, 2], [2, 2])))
    assert len(traces) == 1
    total(random_matrix(BlockPattern.from_block_mask([[0, 1], [1, 0]], 2)))
    assert len(traces) == 2


def test_a_pattern_cannot_be_changed():
    mask = np.eye(2, dtype=bool)
    pattern = BlockPattern.from_block_mask(mask, 2)
    mask[0, 1] = pattern.block_mask[0, 1] = True
    assert pattern.block_mask.sum() == 2
    with pytest.raises(ValueError, match="read-only"):
        pattern.block_rows[0] = 1


@pytest.mark.parametrize(
    "pattern", [RAGGED, MIXED, BlockPattern.from_block_mask([[0]], 2)], ids=str
)
def test_round_trips(pattern):
    assert BlockPattern.from_dict(json.loads(json.dumps(pattern.to_dict()))) == pattern
    assert copy.deepcopy(pattern) == pattern


@pytest.mark.parametrize(
    "change",
    [
        {"version": 2},
        {"block_rows": [0]},
        {"block_cols": [0, 2, 3, 0, 0, 2, 4]},
        {"block_cols": [2, 0, 3, 0, 0, 2, 3]},
    ],
)
def test_damaged_data_is_refused(change):
    with pytest.raises(ValueError, match="`data`"):
        BlockPattern.from_dict(RAGGED.to_dict() | change)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: BlockPattern.from_block_mask(np.eye(2), 2), TypeError, "block_mask != 0"),
        (lambda: BlockPattern.from_block_mask([1, 0], 2), ValueError, "must be a matrix"),
        (lambda: BlockPattern.from_block_mask([[1]], 2, shape=(4, 4)), ValueError, "2×2 blocks"),
        (lambda: BlockPattern.from_sizes([[1]], [0], [2]), ValueError, "`row_sizes` must be at"),
        (lambda: BlockPattern.banded((4, 4), (2.0, 2)), TypeError, "`block_shape` must be an int"),
        (lambda: BlockPattern.banded((4, 4, 4), 2), ValueError, "`shape` must be"),
        (lambda: BlockPattern.banded((4, 4), 2, lower=-1), ValueError, "`lower`"),
        (lambda: BlockPattern.random(KEY, (4, 4), 2, 50), ValueError, "from 0 to 1"),
        (lambda: BlockPattern.random(0, (4, 4), 2, 1), TypeError, "key"),
        (
            lambda: jax.jit(lambda m: BlockPattern.from_block_mask(m, 2))([[1]]),
            TypeError,
            "outside",
        ),
        (lambda: jax.jit(lambda k: BlockPattern.random(k, 4, 2, 1))(KEY), TypeError, "outside"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_the_picture_shows_the_blocks_and_stays_small():
    picture = ElementTree.fromstring(BlockPattern.subdiagonal(1, 3)._repr_svg_())
    assert picture[1].get("d") == "M0 192H192V256H0z"
    assert len(BlockPattern.banded((2**16, 2**16), 4, lower=1)._repr_svg_()) < 20_000
