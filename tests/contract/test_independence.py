"""Rule 9: a result depends on its own data alone, and keeps what float32 can hold."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.contract.cases import every_case, mapped_value_and_grad, value_and_grad
from tests.data import KINDS, of_kind
from tests.helpers import assert_close, temporary_bytes


@every_case()
def test_a_neighbour_under_vmap_changes_nothing(case):
    first = case.arrays()[0]
    for neighbour in (first * np.nan, first * 1e30, first * 1e-30, first * 0):
        result = mapped_value_and_grad(case, jnp.stack([first, neighbour]))
        assert_close(jax.tree.map(lambda leaf: leaf[0], result), value_and_grad(case), 1e-4)


@every_case()
@pytest.mark.parametrize("kind", KINDS)
def test_float32_keeps_what_float64_finds(case, kind):
    """A tie that rounding breaks, or real data that a tolerance discards, would part the two."""
    first, *rest = case.arrays()
    first = jnp.asarray(case.into_domain(of_kind(kind, *first.shape)), jnp.float32)
    value, (gradient, *_) = value_and_grad(case, (first, *rest))
    with jax.enable_x64():
        wide = tuple(each.astype(jnp.float64) for each in (first, *rest))
        expected, (expected_gradient, *_) = value_and_grad(case, wide)
    assert_close((value, gradient), (expected, expected_gradient), 1e-3, atol=1e-6)


@pytest.mark.slow
@every_case()
def test_no_path_reserves_a_higher_order_of_memory(case):
    shapes, bound = case.enlarged(4096)
    assert temporary_bytes(jax.value_and_grad(case.scalar), *shapes) < bound
