"""Rule 2: every float argument gets its true derivative, in either mode and to second order."""

import jax
import numpy as np
import pytest

import jaxmask as jm
from tests.contract.cases import every_case, value_and_grad
from tests.helpers import assert_close

pytestmark = pytest.mark.usefixtures("x64")
STEP = 1e-6


def direction(case):
    """Proportional to each entry, so that a zero stays zero and a count does not jump."""
    rng = np.random.default_rng(0)
    return tuple(np.asarray(each * rng.normal(size=np.shape(each))) for each in case.floats)


def finite_difference(case, along):
    """The slope of the value and of the gradient."""
    ahead, behind = (
        value_and_grad(
            case, tuple(x + step * v for x, v in zip(case.arrays(float), along, strict=True))
        )
        for step in (STEP, -STEP)
    )
    return jax.tree.map(lambda a, b: (a - b) / (2 * STEP), ahead, behind)


def inner(left, right):
    return sum((a * b).sum() for a, b in zip(left, right, strict=True))


@every_case()
def test_gradient_of_each_argument(case):
    value, gradient = value_and_grad(case, case.arrays(float))
    assert value.dtype == np.float64
    for place in range(len(case.floats)):
        along = tuple(v * (index == place) for index, v in enumerate(direction(case)))
        assert_close(inner(gradient, along), finite_difference(case, along)[0], 1e-5, atol=1e-8)


@every_case()
@pytest.mark.parametrize("outer", ["forward", "reverse"])
def test_second_derivative_is_right_or_raises(case, outer):
    along = direction(case)

    def gradient(floats):
        return jax.grad(case.scalar)(floats, case.data)

    @jax.jit
    def curvature(floats):
        if outer == "forward":
            return jax.jvp(gradient, (floats,), (along,))[1]
        return jax.grad(lambda floats: inner(gradient(floats), along))(floats)

    if case.second_order:
        expected = finite_difference(case, along)[1]
        assert_close(curvature(case.arrays(float)), expected, 1e-5, atol=1e-7)
    else:
        with pytest.raises(TypeError, match=r"[Ss]econd derivative"):
            curvature(case.arrays(float))


@every_case()
def test_with_jvp(case):
    floats, along = case.arrays(float), direction(case)
    value, gradient = value_and_grad(case, floats)

    def forward(floats):
        return jm.with_jvp(case.scalar)(floats, case.data)

    pushed = jax.jit(lambda floats: jax.jvp(forward, (floats,), (along,)))(floats)
    assert_close(pushed, (value, inner(gradient, along)), 1e-9)
