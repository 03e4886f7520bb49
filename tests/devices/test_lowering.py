"""What the contract suite does not lower: functions of pytrees and integers, and large inputs."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxmask as jm

MASK = np.eye(4, dtype=bool)
PATTERN = jm.BlockPattern.banded((4, 4), (3, 3), lower=1)


def combined(x):
    return jm.combine(*jm.partition(x, MASK)).sum()


def regrown(x):
    d = jm.DynamicBlockSparse.from_dense(x, jm.BlockPattern.banded(4, 2))
    return jm.repattern(
        jm.partition(d, True)[0], jm.regrow(d, jm.block_norms(x, d.block_shape), 1), previous=d
    )


def squared(x):
    w = jm.BlockSparse.from_dense(x, PATTERN)
    return w @ w + w


def stepped(optimizer, **options):
    return lambda x: optimizer.update(x, optimizer.init(x), x, **options)


PROGRAMS = {
    "count_triplets": (lambda x: jm.count_triplets(x.astype(int)), (9,)),
    "combine": (jax.grad(combined), (4, 4)),
    "train_only": (stepped(jm.train_only(optax.adamw(0.1), MASK)), (4, 4)),
    "accumulate": (stepped(jm.accumulate(optax.adamw(0.1), 2), count=3.0), (4, 4)),
    "BlockSparse": (
        jax.grad(lambda x: jm.BlockSparse.from_dense(x, PATTERN).T.todense().sum()),
        (4, 4),
    ),
    "regrow": (regrown, (4, 4)),
    "sparsify": (jax.grad(lambda x: jm.sparsify(jnp.dot)(x, squared(x)).sum()), (4, 4)),
    "kernels": (
        jax.grad(lambda x: jnp.sum(jm.CosineKernel()(x) * jm.InverseKernel()(x))),
        (99, 20),
    ),
    "log_dpp_diversity": (jax.grad(jm.log_dpp_diversity), (1000, 64)),
    "vendi_score": (jax.grad(jm.vendi_score), (50_000, 64)),
    "select_diverse": (lambda x: jm.select_diverse(x, 50), (50_000, 64)),
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_lowers_with_nothing_left_for_a_cpu(name, platform):
    program, shape = PROGRAMS[name]
    traced = jax.jit(program).trace(jax.ShapeDtypeStruct(shape, jnp.float32))
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert "lapack" not in text
    assert "callback" not in text
