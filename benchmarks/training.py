"""One whole AdamW step of a model like the demo's, beside plain JAX and PyTorch."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxmask as jm
from benchmarks.diversity import plain_dpp, torch_dpp
from benchmarks.harness import OURS, Contender, Workload, torch_device
from benchmarks.means import plain as plain_mean
from benchmarks.sparse import gathered_product

CLASSES = 10


def loss(x, right, weights, head, mean, diversity, relu):
    for each in weights:
        x = relu(x @ each)
    scores = x @ head
    hinges = relu(1 + scores - (scores * right).sum(1)[:, None]) * (1 - right)
    return mean(hinges) - diversity(x) / len(x)


@dataclasses.dataclass
class Gathered:
    """A sparse layer in plain JAX."""

    blocks: jax.Array
    pattern: jm.BlockPattern

    def __rmatmul__(self, x):
        return gathered_product(
            x,
            self.blocks,
            self.pattern.block_rows,
            self.pattern.block_cols,
            len(self.pattern.col_sizes),
        )


def in_jax(objective, params, batch):
    optimizer = optax.adamw(1e-4, weight_decay=0.01)

    @functools.partial(jax.jit, donate_argnums=0)
    def step(carried, batch):
        params, state = carried
        value, gradient = jax.value_and_grad(objective)(params, *batch)
        updates, state = optimizer.update(gradient, state, params)
        return (optax.apply_updates(params, updates), state), value

    carried, batch = jax.tree.map(jnp.array, ((params, optimizer.init(params)), batch))

    def run():
        nonlocal carried
        carried, value = jax.block_until_ready(step(carried, batch))
        return value

    return Contender(run, spins=True)


def in_torch(weights, head, masks, batch):
    import torch

    tensor = functools.partial(torch.tensor, device=torch_device())
    *weights, head = params = [tensor(each, requires_grad=True) for each in (*weights, head)]
    masks, batch = ([tensor(each) for each in group] for group in (masks, batch))
    optimizer = torch.optim.AdamW(params, 1e-4, weight_decay=0.01, fused=True)

    def run():
        masked = [each * mask for each, mask in zip(weights, masks, strict=True)]
        value = loss(
            *batch, masked, head, lambda x: x.sum() / x.count_nonzero(), torch_dpp, torch.relu
        )
        optimizer.zero_grad()
        value.backward()
        optimizer.step()
        return value.item()

    return Contender(run, spins=True)


def training_step(batch_size, width, block):
    rng, keys = np.random.default_rng(0), jax.random.split(jax.random.key(0), 2)
    patterns = [jm.BlockPattern.random(key, (width, width), (block, block), 0.1) for key in keys]
    sparse = [jm.BlockSparse.init(*each) for each in zip(keys, patterns, strict=True)]
    dense = [np.array(each.todense()) for each in sparse]
    masks = [np.array(each.to_mask()) for each in patterns]
    head = rng.normal(size=(width, CLASSES)).astype(np.float32) / width**0.5
    right = np.eye(CLASSES, dtype=np.float32)[rng.integers(CLASSES, size=batch_size)]
    batch = rng.normal(size=(batch_size, width)).astype(np.float32), right

    def ours(params, x, right):
        return loss(x, right, *params, jm.nonzero_mean, jm.log_dpp_diversity, jax.nn.relu)

    def plain(params, x, right, *masks):
        masked = [jnp.where(mask, each, 0) for each, mask in zip(params[0], masks, strict=True)]
        return loss(x, right, masked, params[1], plain_mean, plain_dpp, jax.nn.relu)

    def gathering(params, x, right):
        weights = [Gathered(w.blocks[0], w.pattern) for w in params[0]]
        return loss(x, right, weights, params[1], plain_mean, plain_dpp, jax.nn.relu)

    return {
        OURS: in_jax(ours, (sparse, head), batch),
        "JAX, gathered": in_jax(gathering, (sparse, head), batch),
        "masked dense JAX": in_jax(plain, (dense, head), (*batch, *masks)),
        "PyTorch": in_torch(dense, head, masks, batch),
    }


BATCH, WIDTH, BLOCK = (256, 2048, 64) if jax.default_backend() == "cpu" else (2048, 8192, 128)
WORKLOADS = [
    Workload(
        f"Training step: batch {BATCH}, two layers of {WIDTH}² at 10%, hinge, diversity, AdamW",
        functools.partial(training_step, BATCH, WIDTH, BLOCK),
    )
]
