"""Rule 1: pure, and at home under every transformation and on every platform."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.contract.cases import every_case, mapped_value_and_grad, value_and_grad
from tests.helpers import assert_close, compilations


def two_problems(case):
    """The first argument twice, stacked, and each one's value and gradient."""
    first, *rest = case.arrays()
    both = jnp.stack([first, first[::-1]])
    answers = [value_and_grad(case, (each, *rest)) for each in both]
    return both, rest, jax.tree.map(lambda *leaves: jnp.stack(leaves), *answers)


@every_case()
def test_eager_equals_jit_and_makes_no_nan(case):
    with jax.debug_nans():
        eager = jax.value_and_grad(case.scalar)(case.arrays(), case.data)
    assert_close(eager, value_and_grad(case))


@every_case()
def test_vmap(case):
    both, _, expected = two_problems(case)
    assert_close(mapped_value_and_grad(case, both), expected, 1e-4)


@pytest.mark.slow
@every_case()
def test_checkpoint_inside_scan(case):
    both, rest, (values, gradients) = two_problems(case)

    @jax.checkpoint
    def step(total, first):
        return total + case.scalar((first, *rest), case.data), None

    total = jax.value_and_grad(lambda both: jax.lax.scan(step, jnp.float32(0), both)[0])
    assert_close(jax.jit(total)(both), (values.sum(), gradients[0]), 1e-4)


@every_case()
def test_new_values_do_not_recompile(case):
    def call(factor):
        floats = [each * factor if np.ndim(each) else float(each) * factor for each in case.floats]
        return case.fn(*floats, **case.data)

    call(1.0)
    with compilations() as seen:
        call(0.99)
        assert not seen
        jax.jit(lambda x: x + 1)(1.0)
    assert len(seen) == 1


@every_case()
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_lowers_without_effects_or_reduced_precision(case, platform):
    traced = jax.jit(jax.value_and_grad(case.scalar)).trace(case.arrays(), case.data)
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert not traced.jaxpr.effects
    assert "callback" not in text
    if not case.follows_matmul:
        assert all("HIGHEST" in line for line in re.findall(r"stablehlo\.dot_general.*", text))


@pytest.mark.slow
@every_case()
def test_accelerator_schedule_agrees(case, request):
    expected = value_and_grad(case)
    request.getfixturevalue("accelerator_schedule")
    assert_close(value_and_grad(case), expected, 1e-4)
