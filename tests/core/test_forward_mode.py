import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmask as jm
from tests.helpers import assert_close

x = jnp.array([[0.0, 2.0, 4.0], [1.0, 0.0, 0.0]])


@jax.custom_vjp
def cube(x):
    return x**3


cube.defvjp(lambda x: (x**3, x), lambda x, cotangent: (3 * x**2 * cotangent,))


def test_a_users_own_rule_gains_forward_mode():
    with pytest.raises(TypeError, match="custom_vjp"):
        jax.jacfwd(cube)(2.0)
    assert jax.jacfwd(jm.with_jvp(cube))(2.0) == 12
    assert jax.jacfwd(jax.jacfwd(jm.with_jvp(cube)))(2.0) == 12


def test_the_whole_jacobian_of_the_distances():
    points = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)
    assert_close(
        jax.jacfwd(jm.pairwise_distances)(points), jax.jacrev(jm.pairwise_distances)(points)
    )


def test_a_derivative_that_is_not_known_is_not_zero():
    _, tangent = jax.jvp(
        lambda limit: jm.solve_rate_distortion([0.5, 0.5], 1 - np.eye(2), limit), (0.1,), (1.0,)
    )
    assert_close(tangent.rate, -np.log2(9))
    assert np.isnan(tangent.slope)


def test_options_and_integer_results_pass_through():
    def summary(tree, name, *, axis):
        return {name: jm.nonzero_mean(tree["x"] ** 2, axis=axis), "best": tree["x"].argmax()}

    def mean(fn):
        return lambda x: fn({"x": x}, "mean", axis=1)["mean"]

    assert_close(jax.jacfwd(mean(jm.with_jvp(summary)))(x), jax.jacrev(mean(summary))(x))


def test_keyword_arguments_are_differentiated():
    mean = jm.with_jvp(jm.masked_mean)
    slope = jax.jacfwd(lambda weights: mean([1.0, 3.0], weights=weights))(jnp.ones(2))
    assert_close(slope, np.array([-0.5, 0.5]))


def test_forward_over_forward():
    points = jnp.array([0.0, 1.0, 3.0])
    twice = jax.jacfwd(jax.jacfwd(jm.log_dpp_diversity))(points)
    assert_close(twice, jax.hessian(jm.log_dpp_diversity)(points))


def test_a_rule_keeps_no_tracer():
    """In a process of its own, because the check collects all the garbage many times."""
    program = "import jax, jaxmask; jax.jit(jax.grad(jaxmask.nonzero_mean))(jax.numpy.ones(2))"
    environment = os.environ | {"JAX_CHECK_TRACER_LEAKS": "1", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", program], check=True, env=environment)
