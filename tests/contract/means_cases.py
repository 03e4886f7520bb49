import numpy as np

import jaxmask as jm
from tests.contract.case import Case

rng = np.random.default_rng(0)
x = rng.normal(size=(8, 5)) * (rng.random((8, 5)) < 0.7)
weights = rng.uniform(0.5, 2, size=(8, 1))
where = rng.random((8, 5)) < 0.7
where[2:4] = False  # one device has nothing to average
masked = {"data": {"where": where}, "hidden": ~where, "axis_name": True, "any_batch": True}

CASES = [
    Case("nonzero_mean", jm.nonzero_mean, (x,), **masked),
    Case(
        "masked_mean",
        lambda x, weights, **rest: jm.masked_mean(x, weights=weights, axis=0, **rest),
        (x, weights),
        **masked,
    ),
    Case(
        "soft_count_nonzero",
        lambda x, eps, **rest: jm.soft_count_nonzero(x, eps=eps, **rest),
        (x, 0.3),
        **masked,
    ),
    Case(
        "soft_nonzero_mean",
        lambda x, eps, **rest: jm.soft_nonzero_mean(x, eps=eps, **rest),
        (x, 0.3),
        **masked,
    ),
]
