import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from torch.nn.utils import prune

import jaxmask as jm
from tests.helpers import assert_close
from tests.sparse.reference import KEY, random_matrix

ROWS, COLS = 12, 20
SIDE = ROWS + COLS
PATTERN = jm.BlockPattern.subdiagonal(ROWS, COLS)


def tolerance(dtype):
    return 1e-5 if dtype == np.float32 else 1e-12


def train_in_torch(block, x, target):
    block = torch.tensor(block, requires_grad=True)
    optimizer = torch.optim.AdamW([block], lr=0.01, weight_decay=0.1)
    losses, gradients = [], []
    for _ in range(100):
        matrix = torch.zeros(SIDE, SIDE, dtype=block.dtype)
        matrix[-ROWS:, :COLS] = block
        loss = ((torch.tensor(x) @ matrix - torch.tensor(target)) ** 2).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        gradients.append(block.grad.numpy().copy())
    return (
        np.pad(block.detach().numpy(), ((COLS, 0), (0, ROWS))),
        np.array(losses),
        np.array(gradients),
    )


def train_in_jax(way, block, x, target):
    start = jnp.pad(block, ((COLS, 0), (0, ROWS)))
    optimizer = optax.adamw(0.01, weight_decay=0.1)
    params, frozen = start, None
    if way == "BlockSparse":
        params = jm.BlockSparse.from_dense(start, PATTERN)
    elif way == "partition":
        params, frozen = jm.partition(start, PATTERN.to_mask())
    else:
        optimizer = jm.train_only(optimizer, PATTERN.to_mask())

    def matrix(params):
        return params if frozen is None else jm.combine(params, frozen)

    def step(carry, _):
        params, state = carry
        loss, gradient = jax.value_and_grad(lambda p: ((x @ matrix(p) - target) ** 2).mean())(
            params
        )
        updates, state = optimizer.update(gradient, state, params)
        lower_left = jax.tree.leaves(gradient)[0].squeeze()[-ROWS:, :COLS]
        return (optax.apply_updates(params, updates), state), (loss, lower_left)

    with jax.default_matmul_precision("highest"):
        (params, _), history = jax.lax.scan(step, (params, optimizer.init(params)), length=100)
    return params.todense() if way == "BlockSparse" else matrix(params), *history


@pytest.mark.parametrize("way", ["BlockSparse", "partition", "train_only"])
def test_lower_left_block_over_100_adamw_steps(way, dtype):
    rng = np.random.default_rng(0)
    problem = [
        rng.normal(size=shape).astype(dtype) for shape in [(ROWS, COLS), (64, SIDE), (64, SIDE)]
    ]
    result = train_in_jax(way, *problem)
    assert_close(result, train_in_torch(*problem), tolerance(dtype))
    assert not np.any(result[0] * ~PATTERN.to_mask())


@pytest.mark.filterwarnings("ignore:Sparse")
def test_product_and_layout_agree_with_torch_bsr(dtype):
    w = random_matrix(jm.BlockPattern.random(KEY, (512, 768), (16, 16), 0.1), dtype=dtype)
    x = np.random.default_rng(0).normal(size=(768, 8)).astype(dtype)
    bsr = torch.tensor(np.asarray(w.todense())).to_sparse_bsr((16, 16))
    assert_close(w.blocks, bsr.values().numpy(), 0)
    product = jm.sparse_matmul(w, torch.tensor(x), precision="highest")
    assert_close(product, (bsr @ torch.tensor(x)).numpy(), tolerance(dtype))


def test_one_budget_keeps_what_global_unstructured_does():
    torch.manual_seed(0)
    layers = [torch.nn.Linear(6, 5), torch.nn.Linear(5, 4)]
    params = [layer.weight.detach().numpy().copy() for layer in layers]
    prune.global_unstructured(
        [(layer, "weight") for layer in layers], prune.L1Unstructured, amount=0.5
    )
    for w, layer in zip(jm.prune_model(params, 1, 0.5, which=True), layers, strict=True):
        np.testing.assert_array_equal(w.todense(), layer.weight.detach())
