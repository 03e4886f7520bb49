"""What the contract suite's small cases do not show: traffic, sizes and result shardings."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxmask as jm
from tests.contract.test_devices import make_mesh
from tests.diversity.reference import collapsed
from tests.helpers import assert_close

any_mesh = pytest.mark.parametrize(
    "kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"]
)


def split(x, kind):
    return jax.device_put(x, NamedSharding(make_mesh(kind), P("data")))


@any_mesh
@pytest.mark.parametrize("mean", [jm.nonzero_mean, lambda x: jm.masked_mean(x, x > 0, weights=x)])
def test_means_exchange_only_totals_and_counts(mean, kind):
    x = split(jnp.ones((4 * 1031, 3)), kind)
    with jax.set_mesh(x.sharding.mesh):
        program = jax.jit(jax.value_and_grad(mean)).lower(x).compile().as_text()
    exchanged = re.findall(
        r"= (.*?) (?:all-\w+|all-to-all|collective-permute)(?:-start)?\(", program
    )
    assert exchanged
    assert not re.search(r"\[\d", " ".join(exchanged))


def test_devices_with_unequal_counts_do_not_give_a_mean_of_means():
    x = jnp.array([1.0, 1, 1, 5, 0, 0, 0, 0, 0, 0, 0, 0])
    mean = jax.shard_map(
        lambda x: jm.nonzero_mean(x, axis_name="data"),
        mesh=make_mesh(),
        in_specs=P("data"),
        out_specs=P(),
    )
    assert_close(jax.value_and_grad(mean)(x), (2, np.full(12, 0.25)), 0)


def test_explicit_axes_stay_on_the_result_without_a_mesh_context():
    x = split(jnp.ones((8, 3)), AxisType.Explicit)
    assert jax.typeof(jm.nonzero_mean(x, axis=1)).sharding.spec == P("data")
    assert jax.typeof(jm.pairwise_distances(x, x[:, :] * 2)).sharding.spec[0] == "data"


@pytest.mark.slow
@any_mesh
@pytest.mark.parametrize("metric", [jm.log_dpp_diversity, jm.vendi_score, jm.coding_rate])
def test_large_collapsed_sets(metric, kind):
    x = collapsed("pairs", 1e-4, 140, 24)
    expected = jax.jit(jax.value_and_grad(metric))(x)
    x = split(x, kind)
    with jax.set_mesh(x.sharding.mesh):
        assert_close(jax.jit(jax.value_and_grad(metric))(x), expected, 1e-4)


@pytest.mark.slow
def test_each_device_takes_its_own_branch_in_shard_map():
    sets = np.stack([collapsed("pairs", gap, 70, 24) for gap in (1, 1e-5, 1, 1e-2)])
    step = jax.value_and_grad(jm.log_dpp_diversity)
    mapped = jax.shard_map(
        jax.vmap(step), mesh=make_mesh(), in_specs=P("data"), out_specs=P("data")
    )
    values, gradients = jax.device_get(jax.jit(mapped)(sets))
    for x, value, gradient in zip(sets, values, gradients, strict=True):
        assert_close((value, gradient), step(x), 1e-4)


@pytest.mark.slow
def test_own_kernel_on_explicit_axes():
    def diversity(x):
        return jm.log_dpp_diversity(x, kernel=lambda a, b: (1 + a @ b.T) ** 3)

    x = np.random.default_rng(0).normal(size=(8, 5)).astype(np.float32)
    expected, x = jax.value_and_grad(diversity)(x), split(x, AxisType.Explicit)
    with jax.set_mesh(x.sharding.mesh):
        assert_close(jax.jit(jax.value_and_grad(diversity))(x), expected, 1e-4)
        assert_close(diversity(x), expected[0], 1e-4)
