import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxmask as jm
from tests.helpers import assert_close, temporary_bytes

VOLUME = np.random.default_rng(0).normal(size=(4, 24, 8, 10)).astype(np.float32)


def step(costs, **options):
    def loss(costs):
        disparity = jm.soft_argmin(costs, axis=1, **options)
        return (disparity**2).sum(), disparity

    return jax.grad(loss, has_aux=True)(costs)


@pytest.mark.parametrize("options", [{}, {"window": 2, "top_k": 3}])
def test_the_backward_pass_keeps_nothing_as_large_as_the_input(options):
    costs = jax.ShapeDtypeStruct(VOLUME.shape, jnp.bfloat16)
    saved = jax.eval_shape(
        lambda x: jax.vjp(lambda x: jm.soft_argmax(x, axis=1, **options), x), costs
    )
    large = [leaf.dtype for leaf in jax.tree.leaves(saved) if leaf.size > costs.size // 24]
    assert large == [jnp.bfloat16]


def test_a_compiled_step_never_writes_the_probabilities():
    costs = jax.ShapeDtypeStruct((2, 192, 64, 128), jnp.float32)
    assert temporary_bytes(step, costs) < 4 * costs.size / 3


def sharded(spec, kind):
    mesh = jax.make_mesh((4,), ("data",), (kind,), devices=jax.devices("cpu"))
    return mesh, jax.device_put(VOLUME, NamedSharding(mesh, spec))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("spec", [P("data"), P(None, "data"), P(None, None, "data")])
def test_any_axis_may_be_sharded_and_the_volume_is_never_gathered(spec, kind):
    expected = step(VOLUME, window=3)
    mesh, costs = sharded(spec, kind)
    with jax.set_mesh(mesh):
        compiled = jax.jit(lambda costs: step(costs, window=3)).lower(costs).compile()
        assert_close(compiled(costs), expected)
    assert "[4,24,8,10]" not in compiled.as_text()


@pytest.mark.parametrize("options", [{}, {"top_k": 2}])
def test_a_sharded_batch_needs_no_communication(options):
    _, costs = sharded(P("data"), AxisType.Auto)
    text = jax.jit(lambda costs: step(costs, **options)).lower(costs).compile().as_text()
    assert not re.findall(r"all-gather|all-reduce|all-to-all|collective-permute", text)


def test_the_folded_schedule_runs_inside_shard_map():
    mesh, costs = sharded(P("data"), AxisType.Auto)
    each = jax.shard_map(
        lambda x: step(x, top_k=2), mesh=mesh, in_specs=P("data"), out_specs=P("data")
    )
    assert_close(jax.jit(each)(costs), step(VOLUME, top_k=2))
