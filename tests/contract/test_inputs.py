"""Rules 3 to 7: masks, nothing to average, precision, errors and input as users have it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.contract.cases import every_case, value_and_grad
from tests.helpers import assert_close

masked_cases = every_case(lambda case: case.hidden is not None)


@masked_cases
@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_what_is_masked_reaches_nothing(case, poison):
    first, *rest = case.arrays()
    result = value_and_grad(case, (jnp.where(case.hidden, poison, first), *rest))
    assert_close(result, value_and_grad(case), 0)
    assert not jnp.where(case.hidden, result[1][0], 0).any()


@every_case()
def test_a_nan_that_is_not_masked_shows(case):
    first, *rest = case.arrays()
    shown = np.broadcast_to(True if case.hidden is None else ~case.hidden, first.shape)
    poisoned = first.at[tuple(np.argwhere(shown)[0])].set(np.nan)
    assert np.isnan(value_and_grad(case, (poisoned, *rest))[0])


@masked_cases
def test_nothing_kept(case):
    data = case.data | {"where": np.zeros_like(case.data["where"])}
    assert np.all(case.fn(*case.arrays(), **data) == case.empty)
    assert not any(np.any(leaf) for leaf in value_and_grad(case, data=data)[1])


@masked_cases
def test_ambiguous_masks_are_refused(case):
    where = case.data["where"]
    with pytest.raises(TypeError, match="where != 0"):
        case.fn(*case.arrays(), **case.data | {"where": where.astype(np.float32)})
    with pytest.raises(ValueError, match="`where` has shape"):
        case.fn(*case.arrays(), **case.data | {"where": where[0]})


@pytest.mark.slow
@every_case(lambda case: not case.follows_matmul)
def test_half_precision_is_computed_in_float32(case):
    first, *rest = case.arrays()
    half = first.astype(jnp.bfloat16)
    value, gradient = value_and_grad(case, (half, *rest))
    expected, expected_gradient = value_and_grad(case, (half.astype(jnp.float32), *rest))
    assert (value.dtype, gradient[0].dtype) == (jnp.float32, jnp.bfloat16)
    assert_close(value, expected)
    assert_close(gradient, expected_gradient, 2**-7)


@every_case(lambda case: not case.follows_matmul)
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.int32, jnp.float32])
def test_only_float64_gives_float64(case, dtype, x64):
    floats = [jnp.asarray(each, dtype) if np.ndim(each) else float(each) for each in case.floats]
    assert jax.eval_shape(lambda: case.fn(*floats, **case.data)).dtype == jnp.float32


@every_case(lambda case: not case.follows_matmul)
def test_complex_input_is_refused(case):
    with pytest.raises(TypeError, match="must be real"):
        case.fn(case.floats[0].astype(np.complex64), *case.floats[1:], **case.data)


@pytest.mark.slow
@every_case()
def test_lists_and_integer_masks(case):
    data = {name: np.asarray(each, int).tolist() for name, each in case.data.items()}
    result = case.fn(case.floats[0].tolist(), *case.floats[1:], **data)
    assert_close(result, case.fn(*case.arrays(), **case.data))
