import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxmask as jm
from tests.helpers import assert_close
from tests.softarg import reference


def check(shape, axis, *, seed=0, scale=1.0, dtype=jnp.float32, own_positions=False, **options):
    """Costs on a coarse grid, so that there are ties, with a mask that empties some results."""
    rng = np.random.default_rng(seed)
    costs = (np.round(4 * rng.normal(size=shape)) * scale).astype(dtype)
    temperature = np.float32(3 * scale)
    where = (rng.random(shape) < 0.8) & (rng.random((shape[0],) + (1,) * (len(shape) - 1)) < 0.9)
    positions = [np.indices(shape, np.float32, sparse=True)[each] for each in axis]
    if own_positions:
        positions = [np.float32(1000 + rng.normal(size=shape)) for _ in axis]
    kept = [size for each, size in enumerate(shape) if each not in axis]
    cotangent = rng.normal(size=(*kept, len(axis))).astype(np.float32)
    options = {"axis": axis, "where": where, "window": None, "top_k": None} | options

    def locate(costs, temperature, positions):
        return jm.soft_argmin(costs, temperature=temperature, positions=positions, **options)

    @jax.jit
    def value_and_pullback(*floats):
        value, pullback = jax.vjp(locate, *floats)
        return value, pullback(cotangent)

    with jax.debug_nans(), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        value, gradient = value_and_pullback(costs, temperature, positions)
    expected, (d_costs, d_temperature, d_positions) = reference.soft_argmin(
        costs, cotangent, temperature=float(temperature), positions=positions, **options
    )
    assert_close(value, expected, 1e-6)
    assert_close(gradient[0], d_costs, 2e-6 + float(jnp.finfo(dtype).eps))
    # A sum of terms of either sign, so its error scales with theirs.
    assert_close(gradient[1], d_temperature, 0, atol=2e-6 * np.abs(d_costs).sum())
    assert_close(gradient[2], d_positions, 2e-6)


@pytest.mark.parametrize(
    ("shape", "axis", "options"),
    [
        ((3, 77, 9), (1,), {}),
        ((12, 203), (1,), {"own_positions": True}),
        ((70, 5, 6), (0,), {"window": 2}),
        ((9, 150), (1,), {"top_k": 40}),
        ((13, 7, 21), (2, 0), {"window": 3, "top_k": 5}),
    ],
)
def test_odd_sizes(shape, axis, options, schedule):
    check(shape, axis, **options)


@given(
    shape=st.lists(st.integers(1, 12), min_size=1, max_size=3),
    scale=st.sampled_from([1e-12, 1e-4, 1.0, 1e12]),
    dtype=st.sampled_from([jnp.float32, jnp.bfloat16]),
    own_positions=st.booleans(),
    window=st.none() | st.integers(0, 4),
    top_k=st.none() | st.integers(1, 6),
    data=st.data(),
)
def test_any_shape_axes_and_scale(shape, data, **options):
    axis = data.draw(st.lists(st.integers(0, len(shape) - 1), min_size=1, unique=True))
    check(tuple(shape), tuple(axis), seed=data.draw(st.integers(0, 99)), **options)


def test_hessian_on_an_array_large_enough_to_be_folded():
    rng = np.random.default_rng(0)
    costs, along = rng.normal(size=(2, 6, 27, 9)).astype(np.float32)

    def plain(costs, *, axis, temperature):
        return (jax.nn.softmax(-costs / temperature, axis) * jnp.arange(27.0)[:, None]).sum(axis)

    def curvature(fn):
        gradient = jax.grad(lambda x, t: jnp.sin(fn(x, axis=1, temperature=t)).sum(), (0, 1))
        return jax.jit(lambda: jax.jvp(gradient, (costs, 0.7), (along, 0.1))[1])()

    assert_close(curvature(jm.soft_argmin), curvature(plain), 1e-4)
