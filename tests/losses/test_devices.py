"""The losses with a batch spread over devices. The contract suite covers the recipes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxmask as jm
from jaxmask._ops.tuning import CPU, PairSlab
from tests.helpers import assert_close, temporary_bytes
from tests.losses import reference


def make_mesh(shape=(4,), names=("data",)):
    return jax.make_mesh(shape, names, (AxisType.Auto,) * len(names), devices=jax.devices("cpu"))


def spread(loss, mesh, axis_name="data"):
    @jax.shard_map(mesh=mesh, in_specs=P(axis_name), out_specs=P())
    def call(x, labels, where):
        return loss(x, labels, where=where, axis_name=axis_name)

    return call


def uneven_batch():
    """Four shards of 12 rows, of which 12, 0, 1 and 7 are real."""
    x, labels = reference.batch(48, 5, 3)
    where = (np.arange(12) < np.array([[12], [0], [1], [7]])).ravel()
    return x, labels, where


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "definition"),
    [(jm.triplet_loss, reference.triplet), (jm.contrastive_loss, reference.contrastive)],
)
def test_uneven_and_empty_shards_over_two_mesh_axes(loss, definition, schedule):
    x, labels, where = uneven_batch()
    (value, _), gradient = definition(x, labels, where)
    step = jax.value_and_grad(spread(loss, make_mesh((2, 2), ("a", "b")), ("b", "a")))
    assert_close(
        jax.jit(step)(np.where(where[:, None], x, np.nan), labels, where), (value, gradient)
    )


@pytest.mark.slow
def test_anchors_in_several_slabs_on_each_device(monkeypatch, x64):
    monkeypatch.setattr(CPU, "PAIR_SLAB", PairSlab(0, 0, 4))
    x, labels = reference.batch(52, 3, 3)
    where = np.arange(52) % 5 > 0
    (value, _), gradient = reference.triplet(x, labels, where)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        step = jax.jit(jax.value_and_grad(spread(jm.triplet_loss, make_mesh())))
        assert_close(step(np.float64(x), labels, where), (value, gradient), 1e-13)


def test_sharded_references_are_gathered():
    (x, labels, where), (y, y_labels) = uneven_batch(), reference.batch(20, 5, 3, seed=1)
    bank = {"reference_labels": y_labels, "reference_where": np.arange(20) > 6}

    @jax.shard_map(mesh=make_mesh(), in_specs=P("data"), out_specs=P())
    def loss(x, y, labels, options):
        return jm.info_nce_loss(x, labels, references=y, axis_name="data", **options)

    (value, _), gradients = reference.info_nce(x, labels, where, references=y, **bank)
    result = jax.jit(jax.value_and_grad(loss, (0, 1)))(x, y, labels, bank | {"where": where})
    assert_close(result, (value, gradients))


@pytest.mark.parametrize("is_nested", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_sharded_jit_with_anchors_that_the_devices_do_not_divide(is_nested):
    (x, labels), mesh = reference.batch(26, 5, 3), make_mesh((2, 2), ("data", "model"))
    loss = functools.partial(jm.contrastive_loss, neg_margin=3.0)
    if is_nested:  # one axis is the user's, and the other the compiler's
        specs = {"in_specs": P("data"), "out_specs": P(), "axis_names": {"data"}}
        loss = jax.shard_map(functools.partial(loss, axis_name="data"), mesh=mesh, **specs)
    (value, _), gradient = reference.contrastive(x, labels, neg_margin=3.0)
    placed = jax.device_put(x, NamedSharding(mesh, P("data")))
    assert_close(jax.jit(jax.value_and_grad(loss))(placed, labels), (value, gradient))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_vmap_over_a_mesh_axis(kind):
    mesh = jax.make_mesh((4,), ("data",), (kind,), devices=jax.devices("cpu"))
    x, labels = reference.batch(48, 5, 3)
    batches, labels = x.reshape(4, 12, 5), labels[:12]
    losses = jax.vmap(lambda x: jm.contrastive_loss(x, labels), spmd_axis_name="data")
    expected = [reference.contrastive(each, labels)[0][0] for each in batches]
    with jax.set_mesh(mesh):
        assert_close(jax.jit(losses)(jax.device_put(batches, P("data"))), np.array(expected))


def test_counts_cover_all_devices():
    x, labels, where = uneven_batch()

    def counts(x, labels, **rest):
        active = jm.triplet_loss(x, labels, return_count=True, **rest)[1]
        return active, jm.count_triplets(labels, **rest)

    expected = [reference.triplet(x, labels, where, margin=each)[0][1] for each in (0.2, 100.0)]
    assert_close(jax.jit(spread(counts, make_mesh()))(x, labels, where), expected, 0)


@pytest.mark.slow
def test_each_device_holds_only_its_own_rows_of_pairs(accelerator_schedule):
    n, mesh = 4096, make_mesh()

    def memory(fn, sharding=None):
        shapes = ((n, 16), jnp.float32), ((n,), jnp.int32), ((n,), bool)
        arrays = [jax.ShapeDtypeStruct(*each, sharding=sharding) for each in shapes]
        return temporary_bytes(jax.value_and_grad(fn), *arrays)

    def loss(x, labels, where, **options):
        losses = jm.triplet_loss, jm.contrastive_loss, jm.info_nce_loss
        return sum(each(x, labels, where=where, **options) for each in losses)

    one_device, sharding = memory(loss), NamedSharding(mesh, P("data"))
    assert memory(spread(loss, mesh), sharding) < 0.35 * one_device
    assert memory(loss, sharding) < 0.35 * one_device


@pytest.mark.parametrize("spec", [P("data"), P(None, "data")], ids=["tokens", "classes"])
def test_sharded_logits_are_never_gathered(spec):
    logits, labels = reference.batch(64, 256, 4)[0], np.arange(64)
    placed = jax.device_put(logits, NamedSharding(make_mesh(), spec))
    step = jax.jit(jax.value_and_grad(jm.cross_entropy))
    assert "all-gather" not in step.lower(placed, labels).compile().as_text()
    assert_close(step(placed, labels), step(logits, labels))


def test_masked_loss_never_gathers_its_arrays():
    x, _, where = uneven_batch()
    loss = jm.masked_loss(lambda x: jnp.log(x**2).sum(-1))
    step = jax.jit(jax.value_and_grad(lambda x, where: loss(x, where=where)))
    placed = jax.device_put((x, where), NamedSharding(make_mesh(), P("data")))
    assert "all-gather" not in step.lower(*placed).compile().as_text()
    assert_close(step(*placed), step(x, where))


def test_an_empty_shard_spoils_no_shared_parameter():
    x, _, where = uneven_batch()

    def loss(w, x, where, **options):
        # The logarithm fails for any stand-in below 10.
        return jm.masked_loss(lambda x: w * jnp.log(x - 10))(x, where=where, **options)

    sharded = jax.shard_map(
        functools.partial(loss, axis_name="data"),
        mesh=make_mesh(),
        in_specs=(P(), P("data"), P("data")),
        out_specs=P(),
    )
    result = jax.jit(jax.value_and_grad(sharded))(1.0, x[:, 0] + 20, where)
    assert_close(result, [np.log(x[where, 0] + 10).mean()] * 2)


def test_accumulate_inside_shard_map():
    optimizer = jm.accumulate(optax.adam(0.1), 2)

    def train(w, x, where, **options):
        state = optimizer.init(w)
        for part in (0, 1):
            loss = functools.partial(jm.masked_mean, where=where, return_count=True, **options)
            gradient, count = jax.grad(lambda w: loss(w * x[:, part]), has_aux=True)(w)  # noqa: B023
            _, state = optimizer.update(gradient, state, w, count=count)
        return state.inner_state[0].mu

    x, _, where = uneven_batch()
    sharded = jax.shard_map(
        functools.partial(train, axis_name="data"),
        mesh=make_mesh(),
        in_specs=(P(), P("data"), P("data")),
        out_specs=P(),
    )
    assert_close(jax.jit(sharded)(jnp.ones(()), x, where), 0.1 * x[where, :2].mean())


def test_an_empty_shard_spoils_no_shared_parameter_without_an_axis_name():
    x, _, where = uneven_batch()

    @jax.shard_map(mesh=make_mesh(), in_specs=(P(), P("data"), P("data")), out_specs=P())
    def total(w, x, where):
        mean, count = jm.masked_loss(lambda x: w * jnp.log(x - 10))(
            x, where=where, return_count=True
        )
        return jax.lax.psum(mean * count, "data")

    result = jax.jit(jax.value_and_grad(total))(1.0, x[:, 0] + 20, where)
    assert_close(result, [np.log(x[where, 0] + 10).sum()] * 2)
