import dit
import numpy as np
import pytest
import torch
from dit.rate_distortion.blahut_arimoto import blahut_arimoto

import jaxmask as jm
from tests.helpers import assert_close
from tests.parity.test_softarg import assert_agree

rng = np.random.default_rng(0)
SOURCE, CHANNEL = rng.dirichlet(np.ones(5)), rng.dirichlet(np.ones(7), 5)
DISTORTION = rng.random((5, 7))


def normalised(*distributions):
    """It changes no value here, and takes out of each gradient the part that leaves the simplex."""
    return [each / each.sum(-1, keepdim=True) for each in distributions]


def information(source, channel):
    source, channel = normalised(source, channel)
    return (source[:, None] * channel * torch.log2(channel / (source @ channel))).sum()


def test_mutual_information(dtype):
    assert_agree(jm.mutual_information, information, dtype, SOURCE, CHANNEL)


def test_expected_distortion(dtype):
    def theirs(source, channel, distortion):
        return torch.einsum("x,xy,xy", *normalised(source, channel), distortion)

    assert_agree(jm.expected_distortion, theirs, dtype, SOURCE, CHANNEL, DISTORTION)


def test_loss(dtype):
    def ours(source, logits, distortion, limit, alpha):
        return jm.rate_distortion_loss(source, logits, distortion, limit, alpha=alpha)

    def theirs(source, logits, distortion, limit, alpha):
        channel = logits.softmax(1)
        overshoot = normalised(source)[0] @ ((channel * distortion).sum(1) - limit)
        return information(source, channel) + alpha * overshoot.relu()

    assert_agree(ours, theirs, dtype, SOURCE, np.log(CHANNEL), DISTORTION, 0.2, 3.0)


def test_the_common_hand_written_loss_is_twice_ours(dtype):
    def ours(logits):
        return 2 * jm.rate_distortion_loss([0.5, 0.5], logits, 1 - np.eye(2), [0.1, 0.1], alpha=5.0)

    def theirs(logits):
        channel = logits.softmax(1)
        overshoot = (channel * (1 - torch.eye(2))).sum(1) - 0.1
        return (channel * torch.log2(channel / channel.mean(0))).sum() + 5 * overshoot.relu().sum()

    assert_agree(ours, theirs, dtype, [[3.0, -0.5], [0.2, 0.9]])


def test_dit_mutual_information(x64):
    joint = dit.Distribution.from_ndarray(SOURCE[:, None] * CHANNEL)
    expected = dit.shannon.mutual_information(joint, [0], [1])
    assert_close(jm.mutual_information(SOURCE, CHANNEL), expected, 1e-13)


@pytest.mark.parametrize("beta", [3.0, 5.0, 10.0])
def test_dit_blahut_arimoto(beta):
    distortion = (0.5 + DISTORTION[:, :5]) * (1 - np.eye(5))
    theirs, _ = blahut_arimoto(SOURCE, beta, lambda *_: distortion, max_iters=10_000, restarts=1)
    point = jm.solve_rate_distortion(SOURCE, distortion, theirs.distortion)
    # `dit` stops when its distortion settles, a little above the curve.
    assert -point.gap <= theirs.rate - point.rate < 1e-4
    assert_close(point.slope, -beta, 1e-4)
