"""The means, beside plain JAX and PyTorch."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxmask as jm
from benchmarks.harness import OURS, Workload, eager, in_float64, jitted, jitted_grad, torch_grad


def losses(shape, dtype=np.float32):
    return np.maximum(np.random.default_rng(0).normal(size=shape), 0).astype(dtype)


def plain(x, axis=None):
    x = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    return x.sum(axis) / jnp.maximum((x != 0).sum(axis), 1)


def plain_masked(x, where):
    return jnp.where(where, x, 0).sum() / jnp.maximum(where.sum(), 1)


def headline(size):
    import torch

    def in_torch(x):
        return x.sum() / torch.count_nonzero(x)

    x = losses(size)
    return {
        OURS: jitted_grad(jm.nonzero_mean, x),
        "plain JAX": jitted_grad(plain, x),
        "PyTorch": torch_grad(in_torch, x),
        "torch.compile": torch_grad(in_torch, x, compiled=True),
    }


def along(shape, axis=None, dtype=np.float32):
    x = losses(shape, dtype)
    return {
        OURS: jitted_grad(lambda x: jm.nonzero_mean(x, axis=axis).sum(), x),
        "plain JAX": jitted_grad(lambda x: plain(x, axis).sum(), x),
    }


def masked(shape):
    x = losses(shape)
    return {
        OURS: jitted_grad(jm.masked_mean, x, x < 1),
        "plain JAX": jitted_grad(plain_masked, x, x < 1),
    }


def segmented(size, number):
    def ours(x, ids):
        return jm.nonzero_mean(x, segments=ids, num_segments=number).sum()

    def by_hand(x, ids):
        total, count = (jax.ops.segment_sum(each, ids, number) for each in (x, 1 * (x != 0)))
        return jnp.where(count > 0, total / jnp.maximum(count, 1), 0).sum()

    batch = losses(size), np.sort(np.random.default_rng(1).integers(number, size=size))
    return {OURS: jitted_grad(ours, *batch), "plain JAX": jitted_grad(by_hand, *batch)}


def plain_soft_count(x):
    return (jnp.abs(x) / (jnp.abs(x) + 0.1)).sum()


def plain_soft_mean(x):
    return x.sum() / plain_soft_count(x)


def soft(ours, by_hand, size):
    x = losses(size) - 0.5
    return {
        OURS: jitted_grad(functools.partial(ours, eps=0.1), x),
        "plain JAX": jitted_grad(by_hand, x),
    }


def mapped(shape):
    x = losses(shape)
    return {
        OURS: jitted(jax.vmap(jax.value_and_grad(jm.nonzero_mean)), x),
        "plain JAX": jitted(jax.vmap(jax.value_and_grad(plain)), x),
    }


def called(size):
    x = losses(size)
    return {OURS: eager(jm.nonzero_mean, x), "plain JAX": eager(plain, x)}


def wide(name, build, *args):
    return Workload(name, functools.partial(build, *args), 1e-2, wide=True)


POWER = 20 if jax.default_backend() == "cpu" else 27
WORKLOADS = [
    Workload(f"`nonzero_mean`, 2^{POWER} entries", functools.partial(headline, 2**POWER)),
    wide("`nonzero_mean`, 100", along, 100),
    wide("`nonzero_mean`, 1,000,003", along, 1_000_003),
    wide("`nonzero_mean`, 3,000,017", along, 3_000_017),
    wide("`nonzero_mean`, 10^7", along, 10**7),
    wide("`nonzero_mean`, 2^20, bfloat16", along, 2**20, None, jnp.bfloat16),
    wide("`nonzero_mean`, 2^20, float64", in_float64, along, 2**20),
    wide("`nonzero_mean`, 1000 × 1000, axis 0", along, (1000, 1000), 0),
    wide("`nonzero_mean`, 50,000 × 20, axis 1", along, (50_000, 20), 1),
    wide("`nonzero_mean`, `vmap` over 64 × 10,000", mapped, (64, 10_000)),
    wide("`nonzero_mean`, 1000, eager value", called, 1000),
    wide("`nonzero_mean`, 2^20 in 64 segments", segmented, 2**20, 64),
    wide("`nonzero_mean`, 2^20 in 50,000 segments", segmented, 2**20, 50_000),
    wide("`masked_mean`, 512 × 2000", masked, (512, 2000)),
    wide("`soft_nonzero_mean`, 2^20", soft, jm.soft_nonzero_mean, plain_soft_mean, 2**20),
    wide("`soft_count_nonzero`, 2^20", soft, jm.soft_count_nonzero, plain_soft_count, 2**20),
]
