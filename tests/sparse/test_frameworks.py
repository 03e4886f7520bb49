"""A block-sparse layer in each framework trains as the masked dense one does."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen

import jaxmask as jm
from tests.helpers import assert_close
from tests.sparse.reference import KEY, dense, random_dynamic, random_matrix

PATTERN = jm.BlockPattern.banded((5, 6), (2, 2), lower=1)
X, Y = (np.random.default_rng(size).normal(size=(7, size)).astype(np.float32) for size in (5, 6))
OPTIMIZER = optax.adamw(0.1, weight_decay=0.1)


def expected_after_a_step(w):
    matrix = dense(w)
    gradient = X.T @ (X @ matrix - Y) * w.pattern.to_mask()
    return matrix - 0.1 * (np.sign(gradient) + 0.1 * matrix)


def test_linen():
    class Layer(linen.Module):
        pattern: jm.BlockPattern

        @linen.compact
        def __call__(self, x):
            return x @ self.param("w", jm.BlockSparse.init, self.pattern)

    model = Layer(PATTERN)
    params = model.init(KEY, X)
    gradient = jax.jit(jax.grad(lambda p: optax.l2_loss(model.apply(p, X), Y).sum()))(params)
    updates, _ = OPTIMIZER.update(gradient, OPTIMIZER.init(params), params)
    trained = optax.apply_updates(params, updates)["params"]["w"]
    assert_close(dense(trained), expected_after_a_step(params["params"]["w"]), 1e-4)


@pytest.fixture
def nnx():
    # NNX reads JAX's private modules, so it can lag behind the newest JAX.
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def test_nnx_with_its_own_optimizer(nnx):
    class Layer(nnx.Module):
        def __init__(self):
            self.w = nnx.data(jax.tree.map(nnx.Param, random_matrix(PATTERN)))

        def __call__(self, x):
            return x @ self.w

    @nnx.jit
    def step(model, optimizer):
        loss, gradient = nnx.value_and_grad(lambda model: optax.l2_loss(model(X), Y).sum())(model)
        optimizer.update(model, gradient)
        return loss

    model = Layer()
    optimizer = nnx.Optimizer(model, OPTIMIZER, wrt=nnx.Param)
    first = step(model, optimizer)
    assert_close(dense(nnx.as_pure(model.w)), expected_after_a_step(random_matrix(PATTERN)), 1e-4)
    assert step(model, optimizer) < first


def test_nnx_with_optax_and_pruning(nnx):
    class Layer(nnx.Module):
        def __init__(self):
            self.w = nnx.Param(random_matrix(PATTERN))

        def __call__(self, x):
            return x @ self.w.get_value()

    graph, params = nnx.split(Layer())

    @jax.jit
    def step(params, state):
        gradient = jax.grad(lambda p: optax.l2_loss(nnx.merge(graph, p)(X), Y).sum())(params)
        updates, state = OPTIMIZER.update(gradient, state, params)
        return optax.apply_updates(params, updates), state

    params, state = step(params, OPTIMIZER.init(params))
    assert_close(
        dense(params["w"].get_value()), expected_after_a_step(random_matrix(PATTERN)), 1e-4
    )

    pruned = jm.prune(params["w"].get_value(), (2, 2), 1 / 3)
    params["w"].set_value(pruned)
    params, _ = step(params, jm.repattern(state, params))
    moved = dense(params["w"].get_value()) != dense(pruned)
    np.testing.assert_array_equal(moved, pruned.pattern.to_mask())


def test_equinox():
    class Layer(eqx.Module):
        w: jm.BlockSparse

        def __call__(self, x):
            return x @ self.w

    model = Layer(random_matrix(PATTERN))
    gradient = eqx.filter_jit(eqx.filter_grad(lambda m: optax.l2_loss(jax.vmap(m)(X), Y).sum()))(
        model
    )
    updates, _ = OPTIMIZER.update(gradient, OPTIMIZER.init(model), model)
    assert_close(dense(eqx.apply_updates(model, updates).w), expected_after_a_step(model.w), 1e-4)


def masked(params):
    """The model that a pruned one should equal."""
    return jax.tree.map(
        lambda w: w.todense() if jm.is_sparse(w) else w, params, is_leaf=jm.is_sparse
    )


def check_stock_model(apply, params):
    """`apply(params)` under `sparsify` has the value and gradients of the masked dense model."""

    def run(apply, params):
        values, frozen = jm.partition(params, True)
        step = jax.value_and_grad(lambda v, f: jnp.sum(jnp.sin(apply(jm.combine(v, f)))))
        value, gradient = jax.jit(step)(values, frozen)
        return value, masked(jm.combine(gradient, frozen))

    value, gradient = run(jm.sparsify(apply), params)
    expected, whole = run(apply, masked(params))
    assert_close(value, expected, 1e-4)
    for got, want, w in zip(*map(jax.tree.leaves, (gradient, whole, masked(params))), strict=True):
        if np.ndim(w) > 1:
            assert_close(got * (w != 0), want * (w != 0), 1e-4, atol=1e-6)


def test_stock_linen_layers_under_scan_and_remat():
    class Block(linen.Module):
        @linen.compact
        def __call__(self, x, _):
            x = x + linen.MultiHeadDotProductAttention(2, use_bias=False)(x)
            return x + linen.gelu(linen.Dense(6)(linen.LayerNorm()(x))), None

    model = linen.scan(
        linen.remat(Block), variable_axes={"params": 0}, split_rngs={"params": True}, length=2
    )()
    whole = jax.jit(model.init)(KEY, Y, None)
    matrices = jax.tree.map(lambda w: w.reshape(2, 6, 6) if w.ndim == 4 else w, whole)
    params = jm.prune_model(matrices, 2, 0.5, which=lambda path, w: w.ndim == 3, stacked=True)

    def apply(params):
        return model.apply(
            jax.tree.map(lambda w, like: w.reshape(like.shape), params, whole), Y, None
        )[0]

    check_stock_model(apply, params)


def test_stock_nnx_layers(nnx):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(5, 6, rngs=rngs), nnx.relu, nnx.Linear(6, 4, rngs=rngs))
    graph, state = nnx.split(model)
    params = jm.prune_model(state, 2, 0.5, which=lambda path, w: w.ndim == 2)
    check_stock_model(lambda params: nnx.merge(graph, params)(X), params)


def test_nnx_state_changes_as_it_would_without_sparsify(nnx):
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(5, 6, rngs=rngs), nnx.BatchNorm(6, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
    sparse = jm.prune_model(nnx.Sequential(*layers), 2, 0.5, which=lambda path, w: w.ndim == 2)
    plain, call = masked(sparse), nnx.jit(jm.sparsify(lambda model: model(X)))
    assert_close([call(sparse), call(sparse)], [plain(X), plain(X)], 1e-4)
    assert_close(sparse.layers[1].mean[...], plain.layers[1].mean[...], 1e-4)


def test_stock_equinox_layers():
    model = eqx.nn.MLP(5, 6, 4, 1, key=KEY)
    params = jm.prune_model(model, 2, 0.5, which=lambda path, w: w.ndim == 2)
    check_stock_model(lambda model: jax.vmap(model)(X), params)


EVEN = jm.BlockPattern.random(KEY, (5, 6), (1, 2), 0.5)
SCORES = np.arange(15).reshape(5, 3)


def check_regrown(d, moment, moment_before):
    """After one step and one regrowth of two blocks."""
    first = random_dynamic(EVEN)
    stays = (d.block_rows == first.block_rows) & (d.block_cols == first.block_cols)
    assert (~stays).sum() == 2
    assert np.all(moment_before != 0)
    assert_close(moment, moment_before * stays[:, None, None], 0)
    assert_close(dense(d), expected_after_a_step(first) * (dense(d) != 0), 1e-4)


def test_regrowth_in_linen():
    class Layer(linen.Module):
        @linen.compact
        def __call__(self, x):
            return x @ self.param("w", jm.DynamicBlockSparse.init, EVEN)

    values, indices = jm.partition({"params": {"w": random_dynamic(EVEN)}}, True)

    @jax.jit
    def step(values, indices, state):
        def loss(values):
            return optax.l2_loss(Layer().apply(jm.combine(values, indices), X), Y).sum()

        updates, state = OPTIMIZER.update(jax.grad(loss)(values), state, values)
        before = jm.combine(optax.apply_updates(values, updates), indices)
        params = {"params": {"w": jm.regrow(before["params"]["w"], SCORES, 2)}}
        return params, jm.repattern(state, params, previous=before), state

    params, *states = step(values, indices, OPTIMIZER.init(values))
    check_regrown(params["params"]["w"], *(each[0].mu["params"]["w"].blocks for each in states))


def test_regrowth_in_equinox():
    model = eqx.nn.Linear(5, 6, use_bias=False, key=KEY)
    model = eqx.tree_at(lambda m: m.weight, model, random_dynamic(EVEN).T)

    @eqx.filter_jit
    def step(model, state):
        gradient = eqx.filter_grad(lambda m: optax.l2_loss(jax.vmap(m)(X), Y).sum())(model)
        updates, state = OPTIMIZER.update(gradient, state, eqx.filter(model, eqx.is_inexact_array))
        before = eqx.apply_updates(model, updates)
        model = eqx.tree_at(lambda m: m.weight, before, jm.regrow(before.weight, SCORES.T, 2))
        return model, jm.repattern(state, model, previous=before), state

    model, *states = step(model, OPTIMIZER.init(eqx.filter(model, eqx.is_inexact_array)))
    check_regrown(model.weight.T, *(each[0].mu.weight.blocks for each in states))


def test_regrowth_with_nnxs_own_optimizer(nnx):
    def as_variables(d):
        return nnx.data(jax.tree.map(lambda x: (nnx.Param if x.ndim == 3 else nnx.Variable)(x), d))

    @nnx.jit
    def step(model, optimizer):
        forward = jm.sparsify(lambda model: optax.l2_loss(model(X), Y).sum())
        optimizer.update(model, nnx.grad(forward)(model))

    @nnx.jit
    def regrow(model, optimizer):
        before = nnx.clone(model)
        model.kernel = as_variables(jm.regrow(model.kernel, SCORES, 2))
        optimizer.opt_state = jm.repattern(optimizer.opt_state, model, previous=before)

    model = nnx.Linear(5, 6, use_bias=False, rngs=nnx.Rngs(0))
    model.kernel = as_variables(random_dynamic(EVEN))
    optimizer = nnx.Optimizer(model, OPTIMIZER, wrt=nnx.Param)
    step(model, optimizer)
    (before,) = jax.tree.leaves(optimizer.opt_state[0].mu)
    regrow(model, optimizer)
    check_regrown(nnx.as_pure(model.kernel), *jax.tree.leaves(optimizer.opt_state[0].mu), before)
    step(model, optimizer)


def test_one_row_of_an_equinox_model():
    model = eqx.nn.MLP(5, 6, 4, 1, key=KEY)
    nothing = jax.tree.map(lambda _: False, model)
    trainable = eqx.tree_at(lambda m: m.layers[1].weight, nothing, np.arange(6)[:, None] == 2)
    values, frozen = jm.partition(model, trainable)

    def loss(model):
        return optax.l2_loss(jax.vmap(model)(X), Y).sum()

    gradient = jax.jit(jax.grad(lambda *parts: loss(jm.combine(*parts))))(values, frozen)
    assert_close(gradient, eqx.filter_jit(eqx.filter_grad(loss))(model).layers[1].weight[2:3])


def test_muon_orthogonalises_each_block_with_the_manuals_recipe():
    def matrix_axes(params):
        axes = optax.contrib.MuonDimensionNumbers(-2, -1)
        return jax.tree.map(lambda leaf: axes if leaf.ndim >= 2 else None, params)

    def first_update(optimizer, params):
        return jax.jit(lambda p: optimizer.update(p, optimizer.init(p), p)[0])(params)

    w = random_matrix(jm.BlockPattern.banded((6, 8), (3, 4)))
    by_default = first_update(optax.contrib.muon(0.1), w)
    assert_close(by_default, first_update(optax.nadam(0.1), w), 1e-4)
    by_recipe = first_update(optax.contrib.muon(0.1, muon_weight_dimension_numbers=matrix_axes), w)
    assert_close(
        list(by_recipe.blocks[0]), first_update(optax.contrib.muon(0.1), list(w.blocks[0])), 1e-4
    )


@pytest.mark.parametrize(("count", "factored"), [(2, (2, 128)), (200, (128, 128))])
def test_adafactor_factors_across_blocks_once_they_outnumber_their_rows(count, factored):
    w = jax.eval_shape(jm.BlockSparse.init, KEY, jm.BlockPattern.banded(128 * count, 128))
    state = jax.eval_shape(optax.adafactor(0.1).init, w)[0]
    assert state.v_row.blocks[0].shape == factored
    assert jax.eval_shape(optax.adafactor(0.1, factored=False).init, w)[0].v.blocks == w.blocks
