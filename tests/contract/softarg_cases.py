import numpy as np

import jaxmask as jm
from tests.contract.case import Case

rng = np.random.default_rng(0)
volume = rng.normal(size=(4, 5, 3))
where = rng.random(volume.shape) < 0.8
where[1] = False  # one device has no bins left
masked = {"data": {"where": where}, "hidden": ~where, "empty": -1.0, "any_batch": True}


def disparity(costs, temperature, positions, where):
    options = {"temperature": temperature, "positions": positions, "empty": -1.0}
    return jm.soft_argmin(costs, axis=1, where=where, **options)


def keypoints(scores, temperature, where):
    options = {"temperature": temperature, "window": 1, "top_k": 4, "empty": -1.0}
    return jm.soft_argmax(scores, axis=(2, 1), where=where, **options)


CASES = [
    Case("soft_argmin", disparity, (volume, 0.7, rng.normal(size=5)), **masked),
    Case("soft_argmax", keypoints, (volume, rng.uniform(0.5, 2, size=(4, 1, 1))), **masked),
]
