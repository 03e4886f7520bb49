"""The route that small sets take, alone and by the thousand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxmask as jm
from jaxmask._core.dispatch import as_if_on
from tests.data import normal
from tests.diversity import reference
from tests.helpers import assert_close

log_dets = jax.jit(jax.vmap(jax.value_and_grad(jm.log_dpp_diversity)))


@given(
    shape=st.sampled_from(["pairs", "clusters", "whole", "nested"]),
    gap=st.floats(-6.5, 0),
    seed=st.integers(0, 100),
)
def test_a_batch_of_sets_at_any_gap(shape, gap, seed, schedule):
    sets = [reference.collapsed(shape, 10.0**gap, 12, 9, seed + each) for each in range(8)]
    for x, value, gradient in zip(sets, *log_dets(np.stack(sets)), strict=True):
        expected, expected_gradient = reference.log_det_and_gradient(x)
        assert abs(value - expected) < 1e-4
        assert reference.relative_error(gradient, expected_gradient) < 1e-4


def test_a_copy_is_pushed_and_leaves_the_other_sets_alone(schedule):
    sets = normal(8, 12, 9)
    sets[0, 7] = sets[0, 2]
    values, gradients = log_dets(sets)
    assert np.isneginf(values).tolist() == [True] + [False] * 7
    assert_close(gradients[1], reference.log_det_and_gradient(sets[1])[1])
    push = (gradients[0, 7] - gradients[0, 2]) / 2
    assert 0.7 < np.linalg.norm(push) < 1.3


@pytest.mark.parametrize(
    ("platform", "metric", "branches"),
    [("cpu", "euclidean", 1), ("cuda", "euclidean", 0), ("cuda", "manhattan", 1)],
)
def test_branches_on_the_usual_path(platform, metric, branches):
    def count(jaxpr):
        """Not inside a branch, whose careful side may have more."""
        if any(each.primitive.name == "while" for each in jaxpr.eqns):
            return np.inf
        inner = (
            getattr(each.params[key], "jaxpr", each.params[key])
            for each in jaxpr.eqns
            for key in {"jaxpr", "call_jaxpr", "call"} & each.params.keys()
        )
        return sum(each.primitive.name == "cond" for each in jaxpr.eqns) + sum(map(count, inner))

    step = jax.grad(lambda x: jm.log_dpp_diversity(x, kernel=jm.InverseKernel(metric)))
    with as_if_on(platform):
        assert count(jax.make_jaxpr(jax.vmap(step))(jnp.ones((64, 16, 32))).jaxpr) == branches
