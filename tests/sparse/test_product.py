import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxmask as jm
from jaxmask._ops.block_matmul import by_line
from jaxmask._ops.block_matmul import schedule as schedules
from jaxmask._ops.block_matmul.plan import Plan
from jaxmask._ops.block_matmul.runs import runs
from jaxmask._ops.block_matmul.tiling import Axis, TracedTiling
from jaxmask._ops.tuning import CPU
from jaxmask._sparse.storage import layout
from tests.contract.sparse_cases import ROUTES
from tests.helpers import assert_close, temporary_bytes
from tests.sparse.reference import (
    KEY,
    MIXED,
    RAGGED,
    dense,
    random_dynamic,
    random_matrix,
    with_indices,
)

rng = np.random.default_rng(0)
UNEVEN = jm.BlockPattern.from_block_mask(np.tri(9, 7) * (rng.random((9, 7)) < 0.7) > 0, (3, 2))
LONG_ROWS = jm.BlockPattern.from_block_mask(
    np.tri(30, 16, -2) * (rng.random((30, 16)) < 0.9) > 0, (3, 2)
)


def check_against_float64(
    pattern, batch, on_left, dtype=np.float32, tol=1e-5, scale=1.0, make=random_matrix
):
    w = make(pattern, dtype=dtype)
    matrix = dense(w).T if on_left else dense(w)
    x, g = ((scale * rng.normal(size=(batch, size))).astype(dtype) for size in matrix.shape)

    @jax.jit
    def run(x, w, g):
        y, pullback = jax.vjp(lambda x, w: (w @ x.T).T if on_left else x @ w, x, w)
        return y, *pullback(g)

    y, dx, dw = run(x, w, g)
    assert y.dtype == dx.dtype == dw.dtype == dtype
    x, g = x.astype(float), g.astype(float)
    outer = g.T @ x if on_left else x.T @ g
    assert_close(
        (y, dx, dense(with_indices(dw, w))),
        (x @ matrix, g @ matrix.T, outer * pattern.to_mask()),
        tol,
    )


@pytest.mark.parametrize(
    ("pattern", "on_left"), [(RAGGED, False), (MIXED, True), (UNEVEN, False)], ids=str
)
def test_value_and_gradients(route, pattern, on_left):
    check_against_float64(pattern, 5, on_left)


@pytest.mark.parametrize("on_left", [False, True])
def test_a_traced_pattern(route, on_left):
    check_against_float64(LONG_ROWS, 5, on_left, make=random_dynamic)


@pytest.mark.parametrize("route", ["line"], indirect=True)
def test_lines_on_an_accelerator(route, accelerator_schedule):
    check_against_float64(UNEVEN, 5, True)
    check_against_float64(LONG_ROWS, 5, True, make=random_dynamic)


@pytest.mark.slow
@settings(max_examples=3)
@given(seed=st.integers(1, 2**16), exponent=st.sampled_from([-12, 12, 0]), on_left=st.booleans())
def test_any_grid_at_any_scale(route, seed, exponent, on_left):
    rng = np.random.default_rng(seed)
    heights, widths = (rng.choice([1, 5, 24], rng.integers(1, 6)) for _ in range(2))
    mask = rng.random((len(heights), len(widths))) < 0.5
    mask[-1, 0] = True
    pattern = jm.BlockPattern.from_sizes(mask, heights, widths)
    check_against_float64(pattern, rng.integers(1, 9), on_left, scale=10.0**exponent)


@pytest.mark.parametrize("make", [random_matrix, random_dynamic])
def test_half_floats_are_rounded_once(route, make):
    long_lines = jm.BlockPattern.from_block_mask(np.ones((200, 1), bool), (2, 2))
    check_against_float64(long_lines, 3, False, jnp.bfloat16, 2**-8, make=make)


def test_float64(route, x64):
    check_against_float64(jm.BlockPattern.subdiagonal(5, 3), 4, False, np.float64, 1e-14)


@pytest.mark.parametrize("name", ROUTES)
def test_contract_cases_take_their_routes(name):
    pattern, batch, _ = ROUTES[name]
    assert schedules.fastest_route(layout(pattern), batch, CPU.PRODUCT) == name


@given(seed=st.integers(0, 2**16), step_tiles=st.integers(1, 200))
def test_buckets_hold_every_tile_once(seed, step_tiles):
    rng = np.random.default_rng(seed)
    mask = rng.random((60, 50)) < rng.random((60, 1)) ** 4
    tiling = layout(jm.BlockPattern.from_block_mask(mask, (8, 8))).whole
    found = []
    for bucket in schedules.buckets(tiling, CPU.PRODUCT.step_bytes // step_tiles, CPU.PRODUCT):
        rows = np.broadcast_to(bucket.lines[..., None], bucket.tiles.shape)
        found += np.stack([bucket.tiles, rows, bucket.crossings], -1)[bucket.tiles >= 0].tolist()
    assert sorted(found) == [[place, *at] for place, at in enumerate(np.argwhere(mask).tolist())]


@given(seed=st.integers(0, 2**16), skew=st.sampled_from([0, 1, 8]))
def test_runs_hold_every_tile_once(seed, skew):
    rng = np.random.default_rng(seed)
    chance = np.repeat(rng.random(12) ** skew + 1e-9, 60)
    rows, cols = divmod(rng.choice(720, 301, replace=False, p=chance / chance.sum()), 60)
    found = []
    for run in jax.device_get(all_runs(rows, cols)):
        lines = np.broadcast_to(run.lines[..., None], run.tiles.shape)
        found += np.stack([run.tiles, lines, run.crossings], -1)[run.tiles >= 0].tolist()
    assert sorted(found) == np.stack([np.arange(301), rows, cols], 1).tolist()


@jax.jit
def all_runs(rows, cols):
    tiling = TracedTiling(Axis.even(12, 1), Axis.even(60, 1), rows, cols)
    return runs(tiling, CPU.PRODUCT.step_bytes // 50, CPU.PRODUCT)


def test_loops_and_padding_stay_few_when_every_row_has_its_own_length():
    tiling = layout(jm.BlockPattern.from_block_mask(np.tri(500, dtype=bool), (8, 8))).whole
    buckets = schedules.buckets(tiling, 2**10, CPU.PRODUCT)
    assert len(buckets) <= 8
    assert sum(bucket.tiles.size for bucket in buckets) < 1.25 * len(tiling.rows)


def test_identity_in_blocks_that_do_not_divide():
    w = jm.BlockSparse.from_dense(np.eye(5), jm.BlockPattern.banded((5, 5), (2, 2)))
    x = rng.normal(size=(3, 5)).astype(np.float32)
    np.testing.assert_array_equal(jm.sparse_matmul(x, w, precision="highest"), x)
    assert sum(leaf.size for leaf in jax.tree.leaves(w)) == 9


def test_empty_lines_give_exact_zeros_and_read_nothing(route):
    w = jm.BlockSparse([np.ones((1, 2, 2))], jm.BlockPattern.from_block_mask([[1, 0], [0, 0]], 2))
    x = jnp.array([1.0, 2.0, np.nan, np.inf])
    y, pullback = jax.vjp(jm.sparse_matmul, x, w)
    dx, dw = pullback(x)
    assert_close(
        (y, dx, dw), (x.at[:2].set(3).at[2:].set(0),) * 2 + (np.array([[[1, 2], [2, 4]]]),), 0
    )


@pytest.mark.parametrize("size", [4, 4000])
def test_no_blocks(size):
    w = jm.BlockSparse.init(KEY, jm.BlockPattern.from_block_mask(np.zeros((2, 2), bool), size // 2))
    y, pullback = jax.vjp(jm.sparse_matmul, jnp.ones((3, size)), w)
    dx, dw = pullback(jnp.ones_like(y))
    assert_close((y, dx), (np.zeros((3, size)),) * 2, 0)
    assert dw.pattern == w.pattern


def test_operands_as_matmul_takes_them():
    w = random_matrix(RAGGED)
    for shape in [(14,), (2, 3, 14), (0, 14)]:
        x = rng.normal(size=shape)
        assert_close(x @ w, x @ dense(w))
    for shape in [(11,), (2, 11, 3)]:
        x = rng.normal(size=shape)
        assert_close(w @ x, dense(w) @ x)
    assert_close(list(range(14)) @ w, np.arange(14) @ dense(w))


@pytest.mark.parametrize("x_type", [jnp.bfloat16, jnp.float32, jnp.int32, jnp.complex64])
def test_dtype_follows_matmul(x_type):
    w, x = random_matrix(RAGGED, dtype=jnp.bfloat16), jnp.ones(14, x_type)
    assert jax.eval_shape(jm.sparse_matmul, x, w).dtype == jnp.result_type(x, w.dtype)


def test_precision_reaches_every_product(route):
    def loss(x, w):
        return jm.sparse_matmul(x, w, precision="highest").sum()

    traced = jax.jit(jax.value_and_grad(loss, (0, 1))).trace(
        jnp.ones((2, 27)), random_matrix(UNEVEN)
    )
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert len(products) >= 3
    assert all("HIGHEST" in line for line in products)


def test_bad_operands():
    w = random_matrix(RAGGED)
    with pytest.raises(ValueError, match=r"shape \(2, 11\) and `b` has shape \(14, 11\)"):
        np.ones((2, 11)) @ w
    with pytest.raises(ValueError, match=r"`b` has shape \(\)"):
        w @ 2.0
    with pytest.raises(ValueError, match=r"`b` has shape \(14, 11\)"):
        w @ w
    with pytest.raises(ValueError, match="`implementation` must be one of 'xla'"):
        jm.sparse_matmul(np.ones(14), w, implementation="triton")
    with pytest.raises(TypeError, match="got none"):
        jm.sparse_matmul(np.eye(2), np.eye(2))
    with pytest.raises(ValueError, match="stacked matrices"):
        np.ones(14) @ jax.tree.map(lambda leaf: np.stack([leaf, leaf]), w)


def test_vmap_and_scan_over_stacked_matrices(route):
    pattern = jm.BlockPattern.banded((6, 6), (2, 2), upper=1)
    layers, x = [random_matrix(pattern, seed) for seed in range(2)], rng.normal(size=(3, 6))
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *layers)
    assert_close(jax.vmap(lambda w: x @ w)(stacked), np.stack([x @ dense(w) for w in layers]))
    deep, _ = jax.lax.scan(lambda x, w: (x @ w, None), jnp.asarray(x), stacked)
    assert_close(deep, x @ dense(layers[0]) @ dense(layers[1]))


@pytest.mark.parametrize("mapped", [False, True], ids=["batch", "vmap"])
def test_memory_is_that_of_the_blocks_and_the_activations(mapped):
    pattern = jm.BlockPattern.random(KEY, (8192, 8192), (64, 64), 0.05)
    w = jax.eval_shape(jm.BlockSparse.init, KEY, pattern)
    x = jax.ShapeDtypeStruct((256, 8192), jnp.float32)

    def loss(x, w):
        return jnp.sum((jax.vmap(lambda row: row @ w)(x) if mapped else x @ w) ** 2)

    assert temporary_bytes(jax.grad(loss, (0, 1)), x, w) < 4 * (w.blocks[0].size + 4 * x.size)


@pytest.mark.slow
def test_a_banded_matrix_of_side_65536_trains():
    pattern = jm.BlockPattern.banded((2**16, 2**16), (8, 8), lower=1, upper=1)
    w = jm.BlockSparse([np.zeros((len(pattern.block_rows), 8, 8), np.float32)], pattern)
    x = rng.normal(size=(4, 2**16)).astype(np.float32)

    @jax.jit
    def step(w, x):
        value, gradient = jax.value_and_grad(lambda w: jnp.sum((x @ w - jnp.roll(x, 1, 1)) ** 2))(w)
        return optax.tree.add_scale(w, -0.01, gradient), value

    losses = []
    for _ in range(10):
        w, value = step(w, x)
        losses.append(value)
    assert losses[-1] < 0.01 * losses[0]


@pytest.mark.slow
def test_a_sharded_batch_is_never_gathered(route, schedule):
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,), devices=jax.devices("cpu"))
    w, x = random_matrix(jm.BlockPattern.banded((8, 8), (2, 2), lower=1)), rng.normal(size=(12, 8))
    sharded = jax.device_put(x.astype(np.float32), NamedSharding(mesh, P("data")))
    step = jax.jit(jax.grad(lambda x, w: jnp.sum((x @ w) ** 2) / 2, (0, 1)))
    compiled = step.lower(sharded, w).compile()
    assert not any(name in compiled.as_text() for name in ("all-gather", "all-to-all"))
    dx, dw = compiled(sharded, w)
    y = x @ dense(w)
    assert_close((dx, dense(dw)), (y @ dense(w).T, x.T @ y * w.pattern.to_mask()))


def test_the_product_transposes(route):
    w, x, g = random_matrix(RAGGED), rng.normal(size=(3, 14)), rng.normal(size=(3, 11))
    x, g = jnp.asarray(x), jnp.asarray(g)
    assert_close(jax.linear_transpose(lambda x: x @ w, x)(g)[0], g @ dense(w).T)
    assert_close(dense(*jax.linear_transpose(lambda w: x @ w, w)(g)), x.T @ g * RAGGED.to_mask())


@pytest.mark.slow
def test_gmres_and_its_gradient():
    w = random_matrix(jm.BlockPattern.banded((6, 6), (2, 2), lower=1))

    def solve(w):
        return jax.scipy.sparse.linalg.gmres(lambda v: 5 * v + w @ v, jnp.ones(6), tol=1e-7)[
            0
        ].sum()

    def exact(w):
        return jnp.linalg.solve(5 * jnp.eye(6) + w.todense(), jnp.ones(6)).sum()

    assert_close(jax.value_and_grad(solve)(w), jax.value_and_grad(exact)(w), 1e-4)


@pytest.mark.slow
def test_no_scatter_repeats_an_index_that_it_promises_is_unique(monkeypatch):
    scatter, seen = jax.lax.scatter_p.impl, []

    def spy(array, indices, updates, **params):
        if params["unique_indices"]:
            seen.append(np.reshape(indices, (-1, indices.shape[-1])))
        return scatter(array, indices, updates, **params)

    w = random_dynamic(jm.BlockPattern.banded(13, 1))
    plan = Plan(w._layout()[0], False, None, CPU.PRODUCT._replace(step_bytes=60))
    monkeypatch.setattr(jax.lax.scatter_p, "impl", spy)
    with jax.disable_jit():
        jax.grad(lambda blocks: by_line.multiply(jnp.ones((2, 13)), blocks, plan).sum())(w._stacks)
    assert any(0 < (each >= 0).sum() < len(each) - 1 for each in seen)
    assert all(len(np.unique(each, axis=0)) == len(each) for each in seen)


def test_the_dense_route_never_holds_the_matrix_beside_its_gradient():
    pattern = jm.BlockPattern.random(KEY, (2048, 2048), (64, 64), 0.9)
    w = jax.eval_shape(jm.BlockSparse.init, KEY, pattern)
    x = jax.ShapeDtypeStruct((256, 2048), jnp.float32)
    step = jax.value_and_grad(lambda x, w: jnp.sum((x @ w) ** 2), (0, 1))
    assert temporary_bytes(step, x, w) < 1.5 * 4 * 2048**2
