import numpy as np
from scipy.special import softmax

import jaxmask as jm
from tests.contract.case import Case

rng = np.random.default_rng(0)
source = np.array([0.1, 0.2, 0.3, 0.4])
channel = rng.dirichlet(np.full(3, 2.0), size=4)
logits = rng.normal(size=(4, 3))
distortion = np.array([[0.1, 1.0, 2.0], [1.2, 0.2, 0.9], [1.9, 1.1, 0.1], [0.3, 0.8, 1.5]])


def as_channel(x):
    return 0.99 * softmax(x, 1) + 0.01 / 3


def information(channel, source, base):
    return jm.mutual_information(source, channel, base=base)


def average_distortion(channel, source, distortion):
    return jm.expected_distortion(source, channel, distortion)


def loss(logits, source, distortion, limit, alpha):
    return jm.rate_distortion_loss(source, logits, distortion, limit, alpha=alpha)


def rate(distortion, source, limit, base):
    # Finite differences in float64 need all the digits.
    return jm.solve_rate_distortion(source, distortion, limit, base=base, tol=0.0).rate


CASES = [
    Case("mutual_information", information, (channel, source, 2.0), into_domain=as_channel),
    Case(
        "expected_distortion",
        average_distortion,
        (channel, source, distortion),
        into_domain=as_channel,
    ),
    Case("rate_distortion_loss", loss, (logits, source, distortion, 0.4, 3.0)),
    Case(
        "solve_rate_distortion",
        rate,
        (distortion, source, 0.3, 2.0),
        second_order=False,
        into_domain=lambda x: distortion + np.tanh(x) / 16,
    ),
]
