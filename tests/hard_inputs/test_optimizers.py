"""Any optax transformation goes through the wrappers, through pruning and into a checkpoint."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxmask as jm
from tests.contract.test_devices import make_mesh
from tests.data import normal
from tests.devices.test_meshes import any_mesh
from tests.helpers import assert_close
from tests.sparse.recipes import load_recipes

recipes = load_recipes()
eager_or_jit = pytest.mark.parametrize("transform", [lambda fn: fn, jax.jit], ids=["eager", "jit"])


@eager_or_jit
def test_a_window_passes_on_its_mean_value(transform):
    inner = optax.contrib.reduce_on_plateau()
    optimizer = jm.accumulate(inner, 2, average=("value",))
    state, update = optimizer.init(jnp.ones(2)), transform(optimizer.update)
    for values, counts, best in (([5.0, 0.0], [9, 0], 5), ([1.0, 5.0], [3, 1], 2)):
        for value, count in zip(values, counts, strict=True):
            _, state = update(jnp.ones(2), state, count=count, value=value)
        assert state.inner_state.best_value == best
    with pytest.raises(TypeError, match=r"names \['value'\]"):
        update(jnp.ones(2), state, count=1)
    plain = jm.accumulate(inner, 2)
    with pytest.raises(TypeError, match=r'average=\("value",\)'):
        plain.update(jnp.ones(2), plain.init(jnp.ones(2)), count=1, value=5.0)


@eager_or_jit
@pytest.mark.parametrize(
    ("wrap", "steps", "slow"),
    [
        (lambda inner: jm.accumulate(inner, 2), 4, [0, 1]),
        (lambda inner: jm.train_only(inner, [True, False]), 2, [0, 2]),
        (lambda inner: jm.train_only(jm.accumulate(inner, 2), [True, False]), 4, [0, 2]),
    ],
    ids=["accumulate", "train_only", "both"],
)
def test_lookahead(wrap, steps, slow, transform):
    optimizer = wrap(optax.lookahead(optax.sgd(1), 2, 0.5))
    params = optax.LookaheadParams.init_synced(jnp.array([1.0, 2.0]))
    state, update = optimizer.init(params), transform(optimizer.update)
    for _ in range(steps):
        updates, state = update(jnp.ones(2), state, params, count=1)
        params = optax.apply_updates(params, updates)
    assert params.slow.tolist() == slow


@eager_or_jit
def test_a_line_search_gets_the_windows_gradient(transform):
    def loss(w):
        return jnp.sum((w - 3) ** 2)

    def step(optimizer, w, state, grad, **count):
        return optimizer.update(grad, state, w, value=loss(w), grad=grad, value_fn=loss, **count)

    inner, w = optax.lbfgs(), jnp.zeros(2)
    optimizer = jm.accumulate(inner, 2, average=("value",))
    state, micro_step = optimizer.init(w), transform(lambda *args: step(optimizer, *args, count=1))
    for grad in (-14.0, 2.0):
        updates, state = micro_step(w, state, jnp.full(2, grad))
    assert_close(updates, step(inner, w, inner.init(w), jax.grad(loss)(w))[0])


def matrix_axes(params):
    axes = optax.contrib.MuonDimensionNumbers(reduction_axis=-2, output_axis=-1)
    return jax.tree.map(lambda leaf: axes if leaf.ndim >= 2 else None, params)


def by_leaf(params):
    return {name: jax.tree.map(lambda _: name == "b", node) for name, node in params.items()}  # noqa: B023


OPTIMIZERS = {
    "train_only": jm.train_only(optax.adam(0.1), {"a": False, "b": True}),
    "muon": optax.contrib.muon(0.02, muon_weight_dimension_numbers=matrix_axes),
    "masked": optax.masked(optax.adam(0.1), {"a": False, "b": True}),
    "masked by leaf": optax.masked(optax.adam(0.1), by_leaf),
    "adafactor": optax.adafactor(0.1, factored=False),
    "novograd": optax.novograd(0.1),
    "accumulate": jm.accumulate(optax.adam(0.1), 2),
}


def model():
    return {"a": jnp.asarray(normal(7, 5)), "b": jnp.ones(5)}


def pruned_in_training(name):
    optimizer, params = optax.with_extra_args_support(OPTIMIZERS[name]), model()
    step = jax.jit(lambda params, state: optimizer.update(params, state, params, count=1))
    _, state = step(params, optimizer.init(params))
    params["a"] = jm.prune(params["a"], 2, 0.75)
    hint = {"optimizer": optimizer} if name == "masked by leaf" else {}
    return step, params, jm.repattern(state, params, **hint)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_goes_on_after_pruning_and_after_going_dense(name):
    step, params, state = pruned_in_training(name)
    updates, state = step(params, state)
    assert updates["b"].all()
    params["a"] = params["a"].todense()
    moved, fresh = jm.repattern(state, params), OPTIMIZERS[name].init(params)
    assert jax.tree.map(np.shape, moved) == jax.tree.map(np.shape, fresh)


def assert_reopens(library, folder, tree, template):
    getattr(recipes, f"save_{library}")(folder / library, tree)
    restored = getattr(recipes, f"load_{library}")(folder / library, template)
    assert jax.tree.structure(restored) == jax.tree.structure(tree)
    assert_close(restored, tree, 0)


@pytest.mark.parametrize("name", ["train_only", "muon", "adafactor", "novograd"])
def test_a_pruned_state_reopens(name, tmp_path):
    _, params, state = pruned_in_training(name)
    fresh = model(), OPTIMIZERS[name].init(model())
    for library in ("orbax", "flax", "equinox"):
        assert_reopens(library, tmp_path, (params, state), fresh)


@pytest.mark.parametrize("abstract", [False, True])
@pytest.mark.parametrize("library", ["orbax", "flax", "equinox"])
def test_stacked_matrices_reopen(library, abstract, tmp_path):
    optimizer, dense = optax.adam(0.1), {"w": jnp.asarray(normal(3, 7, 5))}
    pattern = jm.BlockPattern.banded((7, 5), 2, lower=1)
    params = {"w": jax.vmap(lambda w: jm.BlockSparse.from_dense(w, pattern))(dense["w"])}
    state = jm.repattern(optimizer.update(dense, optimizer.init(dense))[1], params)
    assert_close(state[0].mu, optax.tree.scale(0.1, params))
    fresh = dense, optimizer.init(dense)
    assert_reopens(
        library, tmp_path, (params, state), jax.eval_shape(lambda: fresh) if abstract else fresh
    )


@any_mesh
@pytest.mark.parametrize("start", ["dense", "sparse"])
def test_pruning_keeps_the_blocks_sharded(kind, start):
    def run(w):
        optimizer, history = optax.adam(0.1), []
        _, state = optimizer.update(w, optimizer.init(w))
        for density in (0.5, 6 / 16):
            w = jm.prune(w, 2, density)
            state = jm.repattern(state, w)
            history.append((w, state[0].mu))
        return history

    w = jnp.asarray(normal(8, 8)) if start == "dense" else jm.prune(normal(8, 8), 2, 1.0)
    divides, does_not = run(jax.device_put(w, NamedSharding(make_mesh(kind), P("data"))))
    assert_close([divides, does_not], run(w), 0)
    assert [leaf.addressable_shards[0].data.shape[0] for leaf in jax.tree.leaves(divides)] == [2, 2]
    assert all(leaf.is_fully_replicated for leaf in jax.tree.leaves(does_not))
