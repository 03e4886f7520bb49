"""XLA's GPU compiler takes every function and its gradient, within the memory bounds."""

import jax
import jax.numpy as jnp
import pytest

import jaxmask as jm
from benchmarks import hlo
from benchmarks.gpu_compiler import compile_for
from benchmarks.gpu_counts import floats, head, labelled, selection
from tests.contract.cases import every_case
from tests.devices.test_lowering import PROGRAMS
from tests.sparse.test_kernels import integers, matrix, training_step

pytestmark = pytest.mark.parametrize("card", ["H100", "T4"])


def temporary_bytes(card, fn, *args):
    compiled = compile_for(card, fn, *args)
    assert "lapack" not in compiled.as_text()
    return compiled.memory_analysis().temp_size_in_bytes


# The libraries' workspaces, and the dense route of the product at the contract's sizes.
WORKSPACE = 2**25 + 2**24


@every_case()
def test_every_function_and_its_gradient(case, card):
    shapes, bound = case.enlarged(4096 if case.all_pairs else 16_384)
    assert temporary_bytes(card, jax.value_and_grad(case.scalar), *shapes) < bound + WORKSPACE


@pytest.mark.parametrize(
    "name", ["count_triplets", "combine", "train_only", "accumulate", "BlockSparse", "kernels"]
)
def test_functions_of_pytrees_and_integers(name, card):
    program, shape = PROGRAMS[name]
    assert temporary_bytes(card, program, floats(*shape)) < WORKSPACE


BOUNDS = {
    "nonzero_mean": (jax.value_and_grad(jm.nonzero_mean), [floats(2**24)], 2**18),
    "cross_entropy": (
        jax.value_and_grad(jm.cross_entropy),
        labelled(1024, 2**15, dtype=jnp.bfloat16),
        2**18,
    ),
    **{
        loss.__name__: (jax.value_and_grad(loss), labelled(65_536, 128), 2**28)
        for loss in (jm.triplet_loss, jm.contrastive_loss, jm.info_nce_loss)
    },
    "linear_cross_entropy": (
        jax.value_and_grad(jm.linear_cross_entropy, (0, 1)),
        head(4096, 768, 50_257),
        100 * 2**20,
    ),
    "log_dpp_diversity": (
        jax.value_and_grad(jm.log_dpp_diversity),
        [floats(4096, 200)],
        16 * 4096**2,
    ),
    "vendi_score": (jax.value_and_grad(jm.vendi_score), [floats(100_000, 128)], 8 * 100_000 * 128),
    "coding_rate": (jax.value_and_grad(jm.coding_rate), [floats(100_000, 128)], 8 * 100_000 * 128),
    "select_diverse": (
        lambda x: jm.select_diverse(x, 100),
        [floats(100_000, 128)],
        6 * 100_000 * 128,
    ),
    "soft_argmin": (
        jax.grad(lambda x: jm.soft_argmin(x, axis=1).sum()),
        [floats(2, 192, 64, 128)],
        2**20,
    ),
}


@pytest.mark.parametrize("name", BOUNDS)
def test_memory_at_real_sizes(name, card):
    program, args, entries = BOUNDS[name]
    assert temporary_bytes(card, program, *args) < 4 * entries


@pytest.mark.parametrize("traced", [False, True])
def test_the_hopper_kernels_compile_for_hopper_alone(traced, card):
    step, operands = training_step("mosaic_gpu"), (integers(300, 384), matrix(traced=traced))
    if card != "H100":
        with pytest.raises(ValueError, match="needs a Hopper GPU"):
            compile_for(card, step, *operands)
        return
    executable = compile_for(card, step, *operands).runtime_executable().serialize()
    assert b"sm_90a" in executable


def test_selection_takes_fewer_launches_than_plain_jax_and_never_waits(card):
    *programs, args, _ = selection()
    ours, plain = (hlo.count(compile_for(card, each, *args).as_text()) for each in programs)
    assert ours["loops"] == 0
    assert ours["launches"] < plain["launches"]


def test_the_counts_of_programs_that_are_easy_to_count(card):
    def counts(fn):
        return hlo.count(compile_for(card, fn, floats(2**20), floats()).as_text())

    assert counts(lambda x, _: jnp.tanh(x) + 1) == {"launches": 1, "bytes": 2 * 4 * 2**20}
    branch = counts(lambda x, c: jax.lax.cond(c > 0, jnp.cumsum, jnp.sin, x))
    assert (branch["branches"], branch["loops"]) == (1, 0)
    open_loop = counts(lambda x, c: jax.lax.while_loop(lambda x: x[0] > c, jnp.sin, x))
    fixed_loop = counts(lambda x, _: jax.lax.fori_loop(0, 100, lambda _, x: jnp.sin(x), x))
    assert (open_loop["loops"], fixed_loop["loops"]) == (1, 0)
    assert 100 <= fixed_loop["bytes"] / (2 * 4 * 2**20) < 103
