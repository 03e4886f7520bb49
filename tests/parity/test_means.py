import jax
import numpy as np
import optax
import torch

import jaxmask as jm
from tests.helpers import assert_close


def test_sum_over_the_number_of_nonzero_losses(dtype):
    x = np.maximum(np.random.default_rng(0).normal(size=(300, 41)), 0).astype(dtype)
    losses = torch.tensor(x, requires_grad=True)
    mean = losses.sum() / torch.nonzero(losses).size(0)
    mean.backward()
    expected = mean.detach(), losses.grad
    assert_close(jax.value_and_grad(jm.nonzero_mean)(x), expected, 4 * np.finfo(dtype).eps)


def test_torch_tensors_are_taken_as_they_are():
    losses = torch.tensor([0.0, 2.0, 4.0, 9.0])
    assert jm.nonzero_mean(losses, where=losses < 9) == 3
    assert jm.nonzero_mean(losses.half(), where=(losses < 9).long()) == 3
    optimizer = jm.accumulate(optax.sgd(1.0), every=1)
    assert optimizer.update(2.0, optimizer.init(0.0), count=losses[1])[0] == -2
