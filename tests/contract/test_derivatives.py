"""Rule 2: every float argument gets its true derivative, in either mode and to second order."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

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


@pytest.mark.slow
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
def test_forward_mode(case):
    floats, along = case.arrays(float), direction(case)
    value, gradient = value_and_grad(case, floats)
    if case.hidden is not None:
        floats = jnp.where(case.hidden, np.nan, floats[0]), *floats[1:]
    pushed = jax.jit(
        lambda floats: jax.jvp(lambda x: case.scalar(x, case.data), (floats,), (along,))
    )
    assert_close(pushed(floats), (value, inner(gradient, along)), 1e-9)


@pytest.mark.slow
@every_case(lambda case: not case.follows_matmul)
def test_jacfwd_and_linearize(case):
    first, *rest = floats = case.arrays(float)
    along, gradient = direction(case)[0], value_and_grad(case, floats)[1][0]

    def of_first(first):
        return case.scalar((first, *rest), case.data)

    @jax.jit
    def both(first):
        return jax.jacfwd(of_first)(first), jax.linearize(of_first, first)[1](along)

    assert_close(both(first), (gradient, np.sum(gradient * along)), 1e-9, atol=1e-14)


# The product's stands inside a primitive, and autodiff does as well for the expected distortion.
@every_case(lambda case: not case.follows_matmul and case.name != "expected_distortion")
def test_a_custom_vjp_serves_the_gradient(case):
    traced = jax.make_jaxpr(case.scalar)(case.arrays(), case.data)
    assert "custom_vjp_call" in str(traced)
