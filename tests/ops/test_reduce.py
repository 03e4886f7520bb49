import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxmask._core.branching import only_if
from jaxmask._ops.reduce import any_of, sum_over
from tests.helpers import assert_close


@pytest.mark.parametrize("length", [5, 64, 67, 3 * 1024, 3 * 1024 + 77])
def test_sum_over_takes_every_term_once(length, schedule):
    a, b = np.random.default_rng(0).normal(size=(2, length, 90)).astype(np.float32)
    assert_close(jax.jit(lambda a, b: sum_over(jnp.outer, a, b))(a, b), a.T @ b.astype(float))


def test_any_of_finds_a_lone_flag():
    none = jnp.zeros((300, 301), bool)
    assert any_of(none, none.at[299, 7].set(True)) == (False, True)


@pytest.mark.parametrize(("flags", "side"), [([False, False], 0), ([False, True], 1)])
def test_a_batch_takes_one_side_together(flags, side):
    choose = jax.vmap(lambda flag: only_if(flag, lambda: jnp.ones(()), lambda: jnp.zeros(())))
    assert choose(jnp.array(flags)).tolist() == [side, side]
