"""The formulas as a textbook has them, in NumPy's float64."""

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import log_softmax

import jaxmask as jm

METRICS = ["euclidean", "sqeuclidean", "manhattan", "cosine"]


def distances(x, y=None, metric="euclidean", weights=None):
    x = np.asarray(x, np.float64)
    y = x if y is None else np.asarray(y, np.float64)
    return cdist(x, y, "cityblock" if metric == "manhattan" else metric, w=weights)


def kernel_matrix(x, kernel):
    if isinstance(kernel, jm.CosineKernel):
        return 1 - distances(x, metric="cosine")
    d = distances(x, None, kernel.metric, kernel.feature_weights) / kernel.scale
    return 1 / (1 + d) if isinstance(kernel, jm.InverseKernel) else np.exp(-d)


def log_det_and_gradient(x, kernel=jm.InverseKernel()):
    """For the Euclidean, squared Euclidean and Manhattan distances."""
    x = np.asarray(x, np.float64)
    matrix = kernel_matrix(x, kernel)
    slope = -(matrix**2 if isinstance(kernel, jm.InverseKernel) else matrix) / kernel.scale
    offsets = x[:, None] - x[None]
    if kernel.metric == "euclidean":
        offsets /= (distances(x) + np.eye(len(x)))[..., None]
    else:
        offsets = np.sign(offsets) if kernel.metric == "manhattan" else 2 * offsets
    gradient = 2 * np.einsum("ij,ijd->id", np.linalg.inv(matrix) * slope, offsets)
    return np.linalg.slogdet(matrix)[1], gradient


def collapsed(shape, gap, n=100, d=16, seed=0):
    """Points of size 1, some of them about `gap` apart in generic directions, in random order."""
    rng = np.random.default_rng(seed)
    centres = {"pairs": n // 2, "clusters": 5, "whole": 1, "nested": 4}[shape]
    x = rng.normal(size=(centres, d))[np.arange(n) % centres]
    if shape == "nested":
        x = x + gap**0.5 * rng.normal(size=(20, d))[np.arange(n) % 20]
    return rng.permutation(x + gap * rng.normal(size=(n, d))).astype(np.float32)


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def vendi(matrix, order):
    shares = np.linalg.eigvalsh(matrix / np.trace(matrix))
    shares = shares[shares > 1e-12]
    if order == 1:
        return np.exp(-np.sum(shares * np.log(shares)))
    return 1 / shares.max() if order == np.inf else np.sum(shares**order) ** (1 / (1 - order))


def greedy(matrix, k):
    """Each step tries every sample, with the Schur complement solved afresh."""
    picks = []
    for _ in range(k):
        explained = matrix[picks] * np.linalg.solve(matrix[np.ix_(picks, picks)], matrix[picks])
        picks.append(int(np.argmax(np.diagonal(matrix) - explained.sum(0))))
    return picks


def farthest_first(x, k, where=True):
    picks, nearest = [], np.where(np.broadcast_to(where, len(x)), np.inf, -1)
    for _ in range(k):
        picks.append(int(nearest.argmax()))
        nearest = np.minimum(nearest, distances(x[picks[-1:]], x)[0])
    return picks


def conditional(x, given, kernel):
    """The kernel matrix of `x`, less what the `given` samples explain."""
    matrix, count = kernel_matrix(np.concatenate([given, x]), kernel), len(given)
    across = matrix[:count, count:]
    return matrix[count:, count:] - across.T @ np.linalg.pinv(matrix[:count, :count]) @ across


def all_subsets(count):
    """Row `i` holds the bits of `i`."""
    return np.arange(2**count)[:, None] >> np.arange(count) & 1 == 1


def log_probabilities(matrix, log_quality=0.0, k=None):
    """Of `all_subsets`, by taking the determinant of each."""
    subsets = all_subsets(len(matrix))
    volumes = np.array([np.linalg.det(matrix[np.ix_(each, each)]) for each in subsets])
    possible = (volumes > 1e-13) & (k is None or subsets.sum(1) == k)
    logs = np.log(np.where(possible, volumes, 1)) + 2 * (subsets * log_quality).sum(1)
    return log_softmax(np.where(possible, logs, -np.inf))
