"""The loop over slabs, which the contract's small cases do not enter."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxmask as jm
from jaxmask._losses.kept_rows import over_kept
from tests.helpers import assert_close, compilations, temporary_bytes
from tests.losses.token_reference import head, head_mean

SEGMENTS = np.arange(600) * 7 % 4 - 1
OPTIONS = {
    "weights": np.linspace(0, 3, 600),
    "class_weights": np.linspace(0.1, 2, 2100),
    "label_smoothing": 0.1,
    "z_loss": 0.01,
    "soft_cap": 5.0,
}


def mean(hidden, table, bias, labels, **options):
    return jm.linear_cross_entropy(hidden, table, labels, bias=bias, **options)


def from_logits(hidden, table, bias, labels, **options):
    return jm.cross_entropy(hidden @ table.T + bias, labels, **options)


def by_segment(*args, loss=mean, **options):
    return loss(*args, segments=SEGMENTS, num_segments=3, **options) @ jnp.array([1.0, -2.0, 3.0])


def in_one_segment(*args, **options):
    """The same mean, by the rule that makes the logits again."""
    return mean(*args, segments=[0], num_segments=1, **options)[0]


either_rule = pytest.mark.parametrize("loss", [mean, in_one_segment])


def differentiated(loss):
    return jax.jit(jax.value_and_grad(loss, (0, 1, 2)))


step = differentiated(mean)


def poisoned(hidden, table, bias, labels):
    return np.where(labels[:, None] < 0, np.nan, hidden), table, bias, labels


def test_any_number_of_kept_tokens_in_one_compilation():
    step(*head())
    with compilations() as seen:
        for kept in (0, 1, 96, 97, 256, 257, 352, 353, 599, 600):
            batch = head(kept=kept, seed=kept)
            assert_close(step(*poisoned(*batch)), head_mean(*batch), 3e-6)
    assert not seen


def test_the_rows_that_are_worked_on_follow_those_that_are_kept():
    @jax.jit
    def visited(kept):
        return over_kept(lambda _, live, x: (jnp.ones_like(x).sum(), x), 256, (), kept, kept * 1)

    for count, expected in ((0, 0), (96, 96), (97, 256), (600, 608), (4096, 4096)):
        kept = np.random.default_rng(0).permutation(4096) < count
        total, rows = visited(kept)
        assert total == expected
        assert (rows == kept).all()


def test_every_option_and_its_gradient():
    batch = head()
    value, gradient = jax.jit(jax.value_and_grad(lambda o: mean(*poisoned(*batch), **o)))(OPTIONS)
    assert_close(value, head_mean(*batch, **OPTIONS)[0], 1e-6)
    assert_close(gradient, jax.jit(jax.grad(lambda o: from_logits(*batch, **o)))(OPTIONS), 1e-4)


def test_a_mean_per_segment():
    batch = head()
    parts = [head_mean(*batch, where=each == SEGMENTS, **OPTIONS) for each in range(3)]
    expected = jax.tree.map(lambda a, b, c: a - 2 * b + 3 * c, *parts)
    assert_close(differentiated(by_segment)(*poisoned(*batch), **OPTIONS), expected)


def test_a_tied_table_and_two_axes_of_tokens():
    _, table, bias, labels = head()
    inputs, labels = np.arange(600).reshape(3, 200), labels.reshape(3, 200)
    result = jax.jit(jax.grad(lambda table: mean(table[inputs], table, bias, labels)))(table)
    of_hidden, expected, _ = head_mean(table[inputs], table, bias, labels)[1]
    expected[inputs] += of_hidden
    assert_close(result, expected)


@pytest.mark.parametrize(("loss", "forward"), [(mean, 1), (by_segment, 2)])
def test_only_the_gradients_that_are_asked_for_take_a_matmul(loss, forward):
    def matmuls(argnums, wrap=jnp.asarray):
        def wrapped(hidden, table, *rest):
            return loss(hidden, wrap(table), *rest)

        text = jax.jit(jax.value_and_grad(wrapped, argnums)).lower(*head()).as_text()
        return len(re.findall(r"dot_general.*2100x6", text))

    # Each is in a full step and a short one.
    assert matmuls((0, 1)) == 2 * (forward + 2)
    assert matmuls(0) == matmuls((0, 1), jax.lax.stop_gradient) == 2 * (forward + 1)


def test_matmuls_take_the_precision_around_the_call():
    def loss(*args):
        with jax.default_matmul_precision("highest"):
            return by_segment(*args)

    matmuls = re.findall(r"dot_general.*2100x6", differentiated(loss).lower(*head()).as_text())
    assert matmuls
    assert all("HIGHEST" in each for each in matmuls)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_with_a_loss_scale(dtype):
    hidden, table, bias, labels = head(dtype)
    table = (table / 8).astype(dtype)  # so every probability is small
    value, gradients = differentiated(lambda *args: 1024 * mean(*args))(hidden, table, bias, labels)
    expected = jax.tree.map(lambda x: 1024 * x, head_mean(hidden, table, bias, labels))
    assert [each.dtype for each in (value, *gradients)] == [jnp.float32, dtype, dtype, dtype]
    assert_close(value, expected[0], 1e-6)
    assert_close(gradients, expected[1], 2 * float(jnp.finfo(dtype).eps))
    unseen = np.setdiff1d(np.arange(2100), labels)
    assert_close(gradients[1][unseen], expected[1][1][unseen], 2 * float(jnp.finfo(dtype).eps))


def test_faults_show_and_a_bias_rules_classes_out():
    hidden, table, bias, labels = head(kept=600)
    assert np.isnan(step(hidden, table, bias, np.append(labels[1:], 2100))[0])
    assert np.isnan(step(np.append(hidden[1:], hidden[:1] * np.nan, 0), table, bias, labels)[0])
    bias[1000:], labels = -np.inf, labels % 1000
    expected = head_mean(hidden, table, np.maximum(bias, -1e4), labels)
    assert_close(step(hidden, table, bias, labels), expected)


def test_odd_input():
    table = np.eye(3, 2, dtype=int)
    assert_close(jm.linear_cross_entropy([0, 0], table, 1), np.log(3))
    none = jm.linear_cross_entropy(np.ones((0, 2)), table, [], empty=7.0, return_count=True)
    assert none == (7, 0)
    mixed = jax.grad(jm.linear_cross_entropy, (0, 1))(
        jnp.ones(2, jnp.bfloat16), jnp.ones((3, 2)), 1
    )
    assert [each.dtype for each in mixed] == [jnp.bfloat16, jnp.float32]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"table": np.ones((4, 3))}, ValueError, r"kernel\.T"),
        ({"labels": [0]}, ValueError, "shape of `labels`"),
        ({"labels": np.eye(2, 3)}, TypeError, "must be integers"),
        ({"bias": np.ones(4)}, ValueError, "one entry per class"),
        ({"hidden": np.ones((2, 4), complex)}, TypeError, "must be real"),
    ],
)
def test_bad_input(change, error, message):
    arguments = {"hidden": np.ones((2, 4)), "table": np.ones((3, 4)), "labels": [0, 1]}
    with pytest.raises(error, match=message):
        jm.linear_cross_entropy(**arguments | change)


@pytest.mark.parametrize("tokens", [4096, pytest.param(40_960, marks=pytest.mark.slow)])
def test_memory_at_the_size_of_gpt2(tokens):
    floats = [jax.ShapeDtypeStruct(each, "f") for each in ((tokens, 768), (50_257, 768), (50_257,))]
    assert temporary_bytes(step, *floats, np.zeros(tokens, np.int32)) < 400 * 2**20


@either_rule
def test_under_vmap_each_problem_has_its_own_mask(loss):
    hidden, table, bias, _ = head()
    labels = np.stack([head(kept=kept)[3] for kept in (0, 600, 50, 300)])
    result = jax.vmap(differentiated(loss), (None, None, None, 0))(hidden, table, bias, labels)
    each = [head_mean(hidden, table, bias, one) for one in labels]
    assert_close(result, jax.tree.map(lambda *leaves: np.stack(leaves), *each))


@pytest.mark.slow
@pytest.mark.parametrize("loss", [lambda *args, loss: loss(*args), by_segment], ids=["all", "each"])
def test_forward_mode_and_second_derivatives(loss):
    batch, direction = head(), head(seed=1)[:3]

    def derivatives(inner, *floats):
        def value(*floats):
            return loss(*floats, batch[3], loss=inner)

        def slope(*floats):
            return jax.jvp(value, floats, direction)[1]

        return jax.value_and_grad(slope, (0, 1, 2))(*floats)

    result = jax.jit(functools.partial(derivatives, mean))(*poisoned(*batch)[:3])
    assert_close(result, jax.jit(functools.partial(derivatives, from_logits))(*batch[:3]), 1e-4)


@pytest.mark.parametrize(
    ("shape", "kind"),
    [
        ((2, 2), AxisType.Auto),
        pytest.param((4, 1), AxisType.Explicit, marks=pytest.mark.slow),
    ],
)
def test_a_sharded_batch_and_vocabulary_are_never_gathered(shape, kind):
    mesh = jax.make_mesh(shape, ("data", "model"), (kind, kind), devices=jax.devices("cpu"))
    batch = head(kept=500)
    batch[3][:150] = -100  # a device with nothing to do
    shardings = tuple(NamedSharding(mesh, P(axis)) for axis in ("data", "model", "model", "data"))
    with jax.set_mesh(mesh):
        placed = jax.device_put(poisoned(*batch), shardings)
        compiled = step.lower(*placed).compile()
        assert_close(compiled(*placed), head_mean(*batch))
    assert not re.search("all-gather|all-to-all|collective-permute", compiled.as_text())


@either_rule
def test_in_shard_map_each_device_takes_as_many_steps_as_it_needs(loss):
    batch = head(kept=550)
    batch[3][:230] = -100
    mapped = jax.shard_map(
        functools.partial(loss, axis_name="data"),
        mesh=jax.make_mesh((4,), ("data",), (AxisType.Auto,), devices=jax.devices("cpu")),
        in_specs=(P("data"), P(), P(), P("data")),
        out_specs=P(),
    )
    assert_close(differentiated(mapped)(*poisoned(*batch)), head_mean(*batch))


@pytest.mark.slow
def test_it_exports_for_any_batch_and_platform():
    hidden, table, bias, labels = head()
    batch = hidden.reshape(3, 200, 6), table, bias, labels.reshape(3, 200).astype(np.int32)
    types = jax.export.symbolic_args_specs(batch, ("b, _, _", None, None, "b, _"))
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        exported = jax.export.export(step, platforms=["cpu", "cuda", "tpu"])(*types)
    assert_close(exported.call(*batch), head_mean(*batch))


@pytest.mark.slow
def test_checkpoint_inside_scan():
    def twice(*batch):
        add = jax.checkpoint(lambda total, _: (total + mean(*batch) / 2, None))
        return jax.lax.scan(add, 0.0, length=2)[0]

    assert_close(differentiated(twice)(*head()), head_mean(*head()))
