"""Code that was written for arrays gives, on sparse matrices, what it gives on dense ones."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxmask as jm
from tests.helpers import assert_close, compilations, temporary_bytes
from tests.sparse.reference import KEY, dense, random_dynamic, random_matrix, stack, with_indices

rng = np.random.default_rng(0)
PATTERNS = [jm.BlockPattern.random(jax.random.key(seed), (6, 8), 2, 0.5) for seed in range(3)]
W = random_matrix(PATTERNS[0])
LAYERS = stack([random_dynamic(pattern, seed) for seed, pattern in enumerate(PATTERNS)])
X = rng.normal(size=(3, 6)).astype(np.float32)


@jax.custom_vjp
def straight_through(x):
    return jnp.round(x)


straight_through.defvjp(lambda x: (jnp.round(x), None), lambda _, g: (g,))


def check(fn, w):
    def run(fn, w):
        y, pullback = jax.vjp(fn, w, X)
        return y, *pullback(jnp.cos(y))

    y, dw, dx = jax.jit(lambda w: run(jm.sparsify(fn), w))(w)
    expected = jax.jit(lambda w: run(fn, w))(dense(w))
    assert y.dtype == expected[0].dtype
    assert_close((y, dx), expected[::2])
    assert_close(dense(with_indices(dw, w)), expected[1] * (dense(w) != 0))


def there_and_back(x, w):
    return jnp.tanh(x @ w) @ w.T


OF_A_MATRIX = {
    "dot": lambda w, x: jax.nn.relu(jnp.dot(x, w)),
    "on the left": lambda w, x: jnp.einsum("io,abi->oba", w, jnp.stack([x, 2 * x])),
    "vmap": lambda w, x: jax.vmap(lambda row: w.T @ row)(x),
    "heads": lambda w, x: jnp.einsum("bi,ihd->hbd", x, w.reshape(6, 4, 2)),
    "from heads": lambda w, x: jnp.einsum("bdh,ohd->bo", x.reshape(3, 3, 2), w.T.reshape(8, 2, 3)),
    "scaled": lambda w, x: x @ (-(2 * w * jnp.arange(8.0)) / x[0, :, None])[None],
    "a scale each": lambda w, x: jax.vmap(lambda row: row @ (row[0] * w))(x),
    "penalty": lambda w, x: x * (jnp.sum(w**2) + jnp.abs(w).mean() + jnp.linalg.norm(w)),
    "two matrices": lambda w, x: x @ (w @ lax.stop_gradient(w).T),
    "dense custom_vjp": lambda w, x: straight_through(x @ w) * jm.nonzero_mean(x),
    "jit": lambda w, x: jax.jit(there_and_back)(x, checkpoint_name(w, "w")),
    "checkpoint": lambda w, x: jax.checkpoint(there_and_back)(x, w),
    "scan": lambda w, x: lax.fori_loop(0, 2, lambda _, c: (there_and_back(*c), c[1]), (x, w))[0],
    "cond": lambda w, x: lax.switch(1, [lambda: x, lambda: there_and_back(x, w)]),
    "platform": lambda w, x: lax.platform_dependent(
        tpu=lambda: x, default=lambda: there_and_back(x, w)
    ),
    "inner gradient": lambda w, x: jax.grad(lambda x: jnp.sin(x @ w).sum())(x),
}
OF_A_STACK = {
    "scan": lambda w, x: lax.scan(
        jax.checkpoint(lambda x, w: (there_and_back(x, w), x)), x, w, reverse=True
    )[1],
    "index": lambda w, x: x @ w[1] + lax.fori_loop(0, 3, lambda i, y: 2 * y + x @ w[i], x @ w[0]),
    "experts": lambda w, x: jnp.einsum("ei,eio->oe", x, w) + jnp.einsum("ei,eio->o", x, w)[:, None],
    "all layers": lambda w, x: jnp.einsum("eoi,bi->beo", w.mT * x[:, None], x),
}


@pytest.mark.parametrize("name", OF_A_MATRIX)
def test_a_matrix(name):
    check(OF_A_MATRIX[name], W)


@pytest.mark.parametrize("name", OF_A_STACK)
def test_a_stack(name):
    check(OF_A_STACK[name], LAYERS)


def test_a_while_loop_eagerly():
    def grow(w, x):
        return lax.while_loop(lambda x: jnp.abs(x @ w).max() < 99, lambda x: x @ w @ w.T, x)

    sparse = jm.sparsify(jax.jit(grow))
    assert_close(sparse(W, X), grow(dense(W), X))
    with compilations() as seen:
        sparse(W, X)
    assert not seen


def test_types_follow_the_dense_call():
    def layer(w, x, result):
        return jnp.dot(
            x.astype(jnp.bfloat16), w.astype(jnp.bfloat16), preferred_element_type=result
        )

    for result, tolerance in ((jnp.float32, 1e-6), (jnp.bfloat16, 1e-2)):
        y = jm.sparsify(layer)(W, X, result)
        assert y.dtype == result
        assert_close(y, layer(jnp.asarray(dense(W)), X, result), tolerance)


def test_other_arguments_and_results_pass_through():
    def fn(params, *, train, name):
        return {"w": params["w"].T, "name": name, "rate": 0.5 if train else 0}

    result = jm.sparsify(fn)({"w": W}, train=True, name="a")
    assert (result["name"], result["rate"]) == ("a", 0.5)
    assert_close(dense(result["w"]), dense(W).T, 0)


@pytest.mark.parametrize(
    ("fn", "operation"),
    [
        (lambda w: w + 1, "add"),
        (jnp.exp, "exp"),
        (lambda w: 1 / w, "div"),
        (lambda w: w[np.array([0, 2])], "gather"),
        (lambda w: w[:2], "slice"),
        (lambda w: w.reshape(8, 6), "reshape"),
        (lambda w: w.sum(0), "reduce_sum"),
        (lambda w: jnp.einsum("io,io->i", w, np.ones((6, 8))), "dot_general"),
        (straight_through, "custom_vjp_call"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_needs_the_dense_matrix_names_itself(fn, operation):
    with pytest.raises(TypeError, match=f"`{operation}` would need all of BlockSparse"):
        jm.sparsify(fn)(W)


def test_no_dense_matrix_is_built():
    w = jax.eval_shape(jm.BlockSparse.init, KEY, jm.BlockPattern.banded(2**14, 64))

    def loss(w, x):
        return jax.checkpoint(lambda w: jnp.sum(jnp.einsum("bi,oi->bo", x, w * x[0]) ** 2))(w)

    x = jax.ShapeDtypeStruct((8, 2**14), jnp.float32)
    assert temporary_bytes(jax.grad(jm.sparsify(loss)), w, x) < 6 * 4 * w.blocks[0].size


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_on_a_mesh(kind):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (kind, kind), devices=jax.devices("cpu"))
    x = rng.normal(size=(4, 6)).astype(np.float32)

    def loss(w, x):
        return jnp.sum(there_and_back(x, w) * x)

    expected = jax.grad(loss)(dense(W), x) * W.pattern.to_mask()
    by_device = jax.shard_map(
        lambda w, x: lax.psum(jm.sparsify(loss)(w, x), "data"),
        mesh=mesh,
        in_specs=(P(), P("data")),
        out_specs=P(),
    )
    with jax.set_mesh(mesh):
        x = jax.device_put(x, NamedSharding(mesh, P("data")))
        w = jax.device_put(W, NamedSharding(mesh, P("model")))
        assert_close(dense(jax.jit(jax.grad(jm.sparsify(loss)))(w, x)), expected)
        assert_close(dense(jax.jit(jax.grad(by_device))(W, x)), expected)


TABLE = rng.normal(size=(20, 6)).astype(np.float32)
TOKENS = np.array([[3, 19, 0], [18, 3, -1]])
OF_A_TABLE = {
    "index": lambda table: table[TOKENS],
    "take": lambda table: jnp.take(table.astype(jnp.bfloat16), TOKENS + 1, 0, fill_value=7),
    "clipped": lambda table: jnp.take(table.T, TOKENS + 5, 1, mode="clip"),
    "one by one": lambda table: jax.vmap(lambda token: table[token])(TOKENS[0]),
    "in a loop": lambda table: lax.map(lambda token: table[token], TOKENS[0]),
    "tied head": lambda table: jnp.tanh(table[TOKENS]) @ table.T + (table @ X[0]),
    "whole": lambda table: jnp.exp(table).sum(0) + jnp.ones(20) @ table,
}


@pytest.mark.parametrize("name", OF_A_TABLE)
def test_a_lazy_table(name):
    rows = [18, 19] if name in ("index", "clipped") else [3, 7, 19]
    values, frozen = jm.partition(TABLE, np.isin(np.arange(20), rows)[:, None])

    def loss(values, lazy):
        table = jm.combine(values, frozen, lazy=lazy)
        fn = jm.sparsify(OF_A_TABLE[name]) if lazy and name != "index" else OF_A_TABLE[name]
        return jnp.sum(jnp.sin(fn(table)), dtype=jnp.float32)

    step = jax.jit(jax.value_and_grad(loss), static_argnums=1)
    assert_close(step(values + 1, True), step(values + 1, False))


@pytest.mark.parametrize("tied", [False, True])
def test_new_rows_train_with_no_temporary_of_the_tables_size(tied):
    table = jax.ShapeDtypeStruct((30_530, 384), jnp.float32)
    new = np.arange(30_530)[:, None] >= 30_522
    values, frozen = jax.eval_shape(lambda table: jm.partition(table, new), table)

    @jm.sparsify
    def model(table, tokens):
        hidden = jnp.take(table, tokens, 0)
        return jnp.sum(jnp.tanh(hidden @ table.T if tied else hidden))

    def loss(values, frozen, tokens):
        return model(jm.combine(values, frozen, lazy=True), tokens)

    used = temporary_bytes(jax.value_and_grad(loss), values, frozen, np.arange(8))
    assert used < (0.1 if tied else 0.005) * 4 * table.size
