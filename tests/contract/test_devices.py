"""Rule 8: many devices give the one-device value and gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from tests.contract.cases import every_case, value_and_grad
from tests.helpers import assert_close

DEVICES = 4
collective_cases = every_case(lambda case: case.axis_name)


def make_mesh(kind=AxisType.Auto):
    return jax.make_mesh((DEVICES,), ("data",), (kind,), devices=jax.devices("cpu"))


def split_specs(case):
    """Split whatever has one row per row of the first argument."""
    rows = case.floats[0].shape[:1]
    return jax.tree.map(
        lambda each: P("data") if np.shape(each)[:1] == rows else P(), (case.floats, case.data)
    )


def placed(case, mesh):
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), split_specs(case))
    return jax.device_put((case.arrays(), case.data), shardings)


@pytest.mark.slow
@every_case()
@pytest.mark.parametrize(
    "kind",
    [AxisType.Auto, AxisType.Explicit],
    ids=["auto", "explicit"],
)
def test_sharded_jit(case, kind):
    expected = value_and_grad(case)
    mesh = make_mesh(kind)
    with jax.set_mesh(mesh):
        result = value_and_grad(case, *placed(case, mesh))
    assert_close(result, expected, 1e-4)


@pytest.mark.slow
@every_case()
def test_shard_map_with_a_problem_per_device_and_the_rest_shared(case):
    first, *rest = case.arrays()
    value, (gradient, *shared) = value_and_grad(case)

    @jax.shard_map(mesh=make_mesh(), in_specs=(P("data"), P()), out_specs=P())
    def mean(first, rest):
        return jax.lax.pmean(case.scalar((first, *rest), case.data), "data")

    result = jax.jit(jax.value_and_grad(mean, (0, 1)))(jnp.concatenate([first] * DEVICES), rest)
    assert_close(result, (value, jnp.concatenate([gradient / DEVICES] * DEVICES), shared), 1e-4)


@collective_cases
@pytest.mark.parametrize("check_vma", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("gradient_is", ["outside", "inside"])
def test_axis_name_in_shard_map(case, gradient_is, check_vma):
    mesh, specs = make_mesh(), split_specs(case)

    def loss(floats, data):
        return case.scalar(floats, data, axis_name="data")

    def inside(floats, data):
        value, gradient = jax.value_and_grad(loss)(floats, data)
        return value, gradient if check_vma else unchecked_recipe(gradient, specs[0])

    options = {"mesh": mesh, "in_specs": specs, "check_vma": check_vma}
    if gradient_is == "outside":
        step = jax.value_and_grad(jax.shard_map(loss, out_specs=P(), **options))
    else:
        step = jax.shard_map(inside, out_specs=(P(), specs[0]), **options)
    assert_close(jax.jit(step)(*placed(case, mesh)), value_and_grad(case), 1e-4)


def unchecked_recipe(gradient, specs):
    """Without `check_vma`, each device differentiates the sum of all the devices' losses."""
    return tuple(
        leaf / DEVICES if spec == P("data") else jax.lax.pmean(leaf, "data")
        for leaf, spec in zip(gradient, specs, strict=True)
    )


@collective_cases
@pytest.mark.parametrize("mapper", [pytest.param(jax.pmap, marks=pytest.mark.slow), jax.vmap])
def test_axis_name_in_pmap_and_vmap(case, mapper):
    specs = split_specs(case)

    def per_device(each, spec):
        if spec == P("data"):
            return each.reshape(DEVICES, -1, *each.shape[1:])
        return jnp.stack([each] * DEVICES)

    def step(floats, data):
        value, gradient = jax.value_and_grad(case.scalar)(floats, data, axis_name="data")
        return value, unchecked_recipe(gradient, specs[0])

    options = {"backend": "cpu"} if mapper is jax.pmap else {}
    inputs = jax.tree.map(per_device, (case.arrays(), case.data), specs)
    expected = jax.tree.map(per_device, value_and_grad(case), (P(), specs[0]))
    assert_close(mapper(step, axis_name="data", **options)(*inputs), expected, 1e-4)
