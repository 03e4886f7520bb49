import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmask as jm
from tests.helpers import assert_close

x = jnp.array([[0.0, 2.0, 4.0], [1.0, 0.0, 0.0]])


def test_forward_mode_needs_it():
    with pytest.raises(TypeError, match="custom_vjp"):
        jax.jacfwd(jm.nonzero_mean)(x)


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
    twice = jax.jacfwd(jax.jacfwd(jm.with_jvp(jm.log_dpp_diversity)))(points)
    assert_close(twice, jax.hessian(jm.log_dpp_diversity)(points))
