"""Rule 1: what serves a batch of any size exports with a symbolic one."""

import jax
import pytest

from tests.contract.cases import every_case
from tests.helpers import assert_close


@pytest.mark.slow
@every_case(lambda case: case.any_batch)
def test_exports_with_a_symbolic_batch(case):
    (batch,) = jax.export.symbolic_shape("batch")
    step = jax.jit(lambda floats, data: case.fn(*floats, **data))
    exported = jax.export.export(step, platforms=["cpu", "cuda", "tpu"])(*case.with_rows(batch))
    assert_close(exported.call(case.arrays(), case.data), step(case.arrays(), case.data))

    def total(floats, data):
        return case.fn(*floats, **data).sum()

    gradient = jax.export.export(jax.jit(jax.grad(total)))(*case.with_rows(batch))
    assert_close(gradient.call(case.arrays(), case.data), jax.grad(total)(case.arrays(), case.data))
