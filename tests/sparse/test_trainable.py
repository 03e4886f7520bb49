import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxmask as jm
from tests.helpers import assert_close, temporary_bytes
from tests.sparse.reference import RAGGED, dense, random_matrix

ways = pytest.mark.parametrize("way", ["partition", "train_only"])


def train(way, optimizer, params, trainable, loss, steps=1):
    if way == "partition":
        values, frozen = jm.partition(params, trainable)
        whole = jm.combine
    else:
        values, frozen, optimizer = params, None, jm.train_only(optimizer, trainable)

        def whole(values, frozen):
            return values

    @jax.jit
    def step(values, state, frozen):
        gradient = jax.grad(lambda values: loss(whole(values, frozen)))(values)
        updates, state = optimizer.update(gradient, state, values)
        return optax.apply_updates(values, updates), state

    state = jax.jit(optimizer.init)(values)
    for _ in range(steps):
        values, state = step(values, state, frozen)
    return whole(values, frozen)


@ways
def test_weight_decay_leaves_a_frozen_entry(way):
    result = train(way, optax.adamw(0.1, weight_decay=0.1), jnp.ones(2), [True, False], jnp.sum)
    assert_close(result[0], 0.89)
    assert result[1] == 1


@ways
def test_a_frozen_nan_is_as_if_absent(way):
    optimizer = optax.chain(
        optax.add_decayed_weights(0.1), optax.clip_by_global_norm(1), optax.lamb(0.1)
    )

    def loss(p):
        return jnp.sum(p**3)

    result = train(way, optimizer, jnp.array([1.0, np.nan, 2.0]), [True, False, True], loss, 3)
    assert_close(result[::2], train("partition", optimizer, jnp.array([1.0, 2.0]), True, loss, 3))


OPTIMIZERS = {
    "adamw": optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1, weight_decay=0.1)),
    "lion": optax.lion(0.1, weight_decay=0.1),
    "adafactor": optax.adafactor(0.1, min_dim_size_to_factor=2, weight_decay_rate=0.1),
    "muon": optax.contrib.muon(0.1, weight_decay=0.1),
}


@ways
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_frozen_entries_keep_their_bits(way, name):
    rng = np.random.default_rng(0)
    params = {key: rng.normal(size=(4, 3)).astype(np.float32) for key in ("all", "none", "some")}
    mask = np.tri(4, 3, -1, dtype=bool)
    params["some"][0, :2] = params["none"][0, :2] = -0.0, np.inf
    trainable = {"all": True, "none": False, "some": mask}

    def loss(params):
        return sum(jnp.sin(leaf).sum() for leaf in params.values())

    result = train(way, OPTIMIZERS[name], params, trainable, loss, 3)
    for key, moves in trainable.items():
        assert np.isfinite(np.where(moves, result[key], 0)).all()
        changed = np.asarray(result[key]).view(np.uint32) != params[key].view(np.uint32)
        np.testing.assert_array_equal(changed, moves)


@ways
def test_entries_of_a_block_sparse_matrix(way):
    w, mask = random_matrix(RAGGED), np.tri(14, 11, dtype=bool)
    result = train(
        way, optax.sgd(1.0), {"w": w}, {"w": mask}, lambda p: (jnp.ones(14) @ p["w"]).sum()
    )
    assert_close(dense(result["w"]), dense(w) - (mask & RAGGED.to_mask()))


def test_a_line_search_sees_the_frozen_entries():
    def loss(p, offset):
        return (p[0] - p[1] - offset) ** 2

    optimizer = jm.train_only(optax.lbfgs(), [True, False])

    @jax.jit
    def step(p, state):
        value, grad = jax.value_and_grad(loss)(p, 1.0)
        updates, state = optimizer.update(
            grad, state, p, value=value, grad=grad, value_fn=loss, offset=1.0
        )
        return optax.apply_updates(p, updates), state

    start = jnp.array([0.0, 3.0])
    assert_close(step(*step(start, optimizer.init(start)))[0], np.array([4, 3]))


def test_train_only_keeps_no_state_for_frozen_arrays_and_passes_integers_by():
    params = {"w": jnp.ones(2), "frozen": jnp.ones(100), "steps": jnp.array(2**30 + 1)}
    optimizer = jm.train_only(optax.adam(0.1), {"w": True, "frozen": False, "steps": True})
    gradient = jax.grad(lambda p: p["w"].sum(), allow_int=True)(params)
    updates, state = optimizer.update(gradient, optimizer.init(params), params)
    assert optax.tree.size(state[0].mu) == 2
    assert optax.apply_updates(params, updates)["steps"] == 2**30 + 1


@given(seed=st.integers(0, 2**16), rectangular=st.booleans())
def test_any_mask_round_trips_and_differentiates(seed, rectangular):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(2, 6, rng.integers(1, 4)))
    mask = rng.random([size if rng.random() < 0.8 else 1 for size in shape]) < 0.6
    if rectangular:
        lines = [np.r_[True, rng.random(size - 1) < 0.6] for size in mask.shape]
        mask = np.prod(np.meshgrid(*lines, indexing="ij"), 0)
    mask.flat[0] = True
    array, weights = rng.normal(size=(2, *shape)).astype(np.float32)
    values, frozen = jm.partition(array, mask)
    full = np.broadcast_to(mask, shape).astype(bool)
    assert_close(np.ravel(values), array[full], 0)
    assert not rectangular or values.ndim == array.ndim

    @jax.jit
    def run(values, frozen):
        whole, pullback = jax.vjp(lambda values: jm.combine(2 * values, frozen), values)
        return whole, pullback(weights)[0].ravel()

    with jax.debug_nans(), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert_close(run(values, frozen), (np.where(full, 2 * array, array), 2 * weights[full]), 0)


def test_combine_has_second_and_forward_derivatives():
    values, frozen = jm.partition(jnp.arange(4.0), [False, True, False, True])
    curvature = jax.hessian(lambda values: jnp.sum(jm.combine(values, frozen) ** 3))(values)
    assert_close(curvature, np.diag([6, 18]))


def test_a_prefix_covers_subtrees_and_odd_leaves_are_frozen():
    params = {
        "layers": [{"w": np.ones((2, 3)), "act": jnp.tanh}] * 2,
        "gap": None,
        "n": np.array(3),
    }
    values, frozen = jm.partition(params, {"layers": [False, True], "gap": True, "n": True})
    assert list(map(np.shape, jax.tree.leaves(values))) == [(2, 3)]

    @jax.jit
    def apply(values, frozen):
        params = jm.combine(values, frozen)
        return params["layers"][0]["act"](params["layers"][1]["w"]) * params["n"]

    assert_close(apply(values, frozen), np.full((2, 3), 3 * np.tanh(1)))


def test_ten_rows_of_a_large_table():
    rows = np.zeros((20_000, 1), bool)
    rows[::2000] = True
    table = jax.ShapeDtypeStruct((20_000, 256), jnp.float32)
    values, frozen = jax.eval_shape(lambda table: jm.partition(table, rows), table)
    assert values.shape == (10, 256)

    def loss(values, frozen, tokens):
        return jnp.sum(jm.combine(values, frozen)[tokens] ** 2)

    arguments, size = (values, frozen, np.arange(64)), 4 * table.size
    assert temporary_bytes(loss, *arguments) < 0.02 * size
    assert temporary_bytes(jax.value_and_grad(loss), *arguments) < 1.02 * size


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@ways
def test_sharded_parameters(way, kind):
    mesh = jax.make_mesh((4,), ("model",), (kind,), devices=jax.devices("cpu"))
    table, rows = np.arange(16.0, dtype=np.float32).reshape(8, 2), np.arange(8)[:, None] % 3 == 0
    with jax.set_mesh(mesh):
        sharded = jax.device_put(table, NamedSharding(mesh, P("model")))
        result = train(way, optax.sgd(0.25), sharded, rows, lambda p: jnp.sum(p**2))
    assert_close(result, np.where(rows, table / 2, table), 0)
    assert result.sharding.is_equivalent_to(sharded.sharding, 2)


def test_combine_in_shard_map():
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,), devices=jax.devices("cpu"))
    values, frozen = jm.partition(jnp.ones(3), [True, False, True])

    @jax.shard_map(mesh=mesh, in_specs=(P(), P(), P("data")), out_specs=P())
    def loss(values, frozen, x):
        return jax.lax.psum((x @ jm.combine(values, frozen)).sum(), "data")

    x = np.arange(12.0).reshape(4, 3)
    assert_close(jax.jit(jax.grad(loss))(values, frozen, x), x.sum(0)[::2])


@pytest.mark.parametrize(
    ("trainable", "error", "message"),
    [
        ({"w": np.ones((2, 2))}, TypeError, r"trainable\['w'\] != 0"),
        ({"w": [True, False]}, ValueError, "must have its rank"),
        ({"w": np.ones((3, 2), bool)}, ValueError, "Each axis must match"),
        ({"v": True}, ValueError, "structure of `params`"),
        ({"w": None}, ValueError, "structure of `params`"),
    ],
)
def test_bad_masks(trainable, error, message):
    params = {"w": jnp.ones((2, 2))}
    with pytest.raises(error, match=message):
        jm.partition(params, trainable)
    with pytest.raises(error, match=message):
        jm.train_only(optax.sgd(0.1), trainable).init(params)


def test_other_mistakes():
    values, frozen = jm.partition(jnp.ones(3), [True, False, True])
    with pytest.raises(TypeError, match="outside"):
        jax.jit(jm.partition)(jnp.ones(2), jnp.array([True, False]))
    with pytest.raises(TypeError, match="float array"):
        jm.partition(jnp.arange(2), [True, False])
    with pytest.raises(ValueError, match=r"must have shape \(2,\), got \(1,\)"):
        jm.combine(values[:1], frozen)
    with pytest.raises(TypeError, match="The order is"):
        jm.combine(frozen, values)
