import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxmask as jm
from tests.helpers import assert_close
from tests.sparse.reference import KEY, dense, random_dynamic, random_matrix, with_indices

rng = np.random.default_rng(0)
PATTERN = jm.BlockPattern.random(KEY, (24, 16), (3, 2), 0.3, multiple_of=4)
kinds = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)


def make_mesh(kind, shape=(2, 2)):
    return jax.make_mesh(shape, ("data", "model"), (kind, kind), devices=jax.devices("cpu"))


def place(tree, mesh, axes):
    def one(leaf):
        divides = axes and len(leaf) % 2 == 0
        return jax.device_put(leaf, NamedSharding(mesh, P(axes) if divides else P()))

    return jax.tree.map(one, tree)


def loss(x, w):
    return jnp.sum((x @ w) ** 2) / 2


step = jax.value_and_grad(loss, (0, 1), allow_int=True)


def check(w, mesh, batch_axes, block_axes):
    x = rng.normal(size=(8, w.shape[0])).astype(np.float32)
    with jax.set_mesh(mesh):
        sharded = place(w, mesh, block_axes)
        value, (dx, dw) = jax.jit(step)(place(x, mesh, batch_axes), sharded)
    y = x @ dense(w)
    expected = (y**2).sum() / 2, y @ dense(w).T, x.T @ y * (dense(w) != 0)
    assert_close((value, dx, dense(with_indices(dw, w))), expected)
    assert jax.tree.leaves(dw)[0].sharding.is_equivalent_to(jax.tree.leaves(sharded)[0].sharding, 3)


@kinds
@pytest.mark.parametrize(
    ("make", "batch", "blocks"),
    [
        (random_matrix, "data", "model"),
        (random_dynamic, None, ("data", "model")),
        (random_matrix, "data", "data"),
        pytest.param(random_dynamic, "data", ("data", "model"), marks=pytest.mark.slow),
        pytest.param(random_matrix, "data", None, marks=pytest.mark.slow),
    ],
)
def test_the_one_device_result(kind, make, batch, blocks):
    check(make(PATTERN), make_mesh(kind), batch, blocks)


@pytest.mark.slow
def test_every_route_with_stacks_that_the_devices_do_not_divide(route):
    pattern = jm.BlockPattern.from_block_mask(np.ones((3, 4), bool), (4, 3), shape=(10, 11))
    assert [len(each) % 2 for each in random_matrix(pattern).blocks] == [0, 0, 1, 1]
    check(random_matrix(pattern), make_mesh(AxisType.Auto), "data", "model")


@kinds
def test_each_device_holds_and_multiplies_only_its_share(kind):
    pattern = jm.BlockPattern.random(KEY, 8192, 128, 0.1, multiple_of=4)
    mesh = make_mesh(kind, (1, 4))

    def compiled(spec):
        def typed(like, spec):
            return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=NamedSharding(mesh, spec))

        w = jax.tree.map(
            lambda s: typed(s, spec), jax.eval_shape(jm.BlockSparse.init, KEY, pattern)
        )
        with jax.set_mesh(mesh):
            return jax.jit(step).lower(typed(np.empty((8, 8192), "f"), P()), w).compile()

    whole, share = compiled(P()), compiled(P("model"))
    assert "while" not in whole.as_text() + share.as_text()  # XLA would count its flops once
    assert share.cost_analysis()["flops"] < 0.3 * whole.cost_analysis()["flops"]
    assert "all-gather" not in share.as_text()
    assert share.memory_analysis().temp_size_in_bytes < 4 * 128**2 * len(pattern.block_rows) / 2


@pytest.mark.slow
def test_other_transformations_of_sharded_weights():
    mesh, w = make_mesh(AxisType.Auto), random_matrix(PATTERN)
    x, sharded = rng.normal(size=(8, 24)).astype(np.float32), place(w, mesh, "model")

    def everything(w, multiply):
        def of_x(x):
            return jnp.sum(multiply(x, w) ** 3)

        return jax.jvp(jax.grad(of_x), (x,), (x,)), jax.vmap(jax.grad(of_x))(x)

    expected = everything(dense(w), jnp.matmul)
    assert_close(jax.jit(everything, static_argnums=1)(sharded, jm.sparse_matmul), expected, 1e-4)
    assert_close((x @ sharded, sharded.T.todense()), (x @ dense(w), dense(w).T))
    exported = jax.export.export(jax.jit(loss))(x, sharded)
    assert_close(exported.call(place(x, mesh, None), sharded), loss(x, dense(w)))


def test_a_shard_of_a_dynamic_matrix_is_a_dynamic_matrix():
    mesh, d, x = make_mesh(AxisType.Auto), random_dynamic(PATTERN), np.ones((2, 24), np.float32)
    product = jax.shard_map(
        lambda d: jax.lax.psum(x @ d, "model"), mesh=mesh, in_specs=P("model"), out_specs=P()
    )
    assert_close(jax.jit(product)(d), x @ dense(d))


@kinds
def test_a_pruned_model_stays_sharded(kind):
    mesh = make_mesh(kind)
    params = place(
        {"a": rng.normal(size=(12, 12)), "b": 2 * rng.normal(size=(12, 12))}, mesh, "model"
    )
    pruned = jm.prune_model(params, 2, 0.29, which=True, multiple_of=2)
    for w in pruned.values():
        assert w.blocks[0].sharding.shard_shape(w.blocks[0].shape)[0] == len(w.blocks[0]) / 2
