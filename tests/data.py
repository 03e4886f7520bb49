"""Samples as users have them. Standard normal ones hide most faults."""

import numpy as np


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def _anisotropic(x):
    """A few features dominate, as in a language model's hidden states."""
    x[..., 0] += 30
    return x


def _clustered(x):
    return x[np.arange(len(x)) % 3] + 0.01 * np.roll(x, 1, -1)


def _duplicated(x):
    return x[np.arange(len(x)) // 2]


KINDS = {
    "normal": lambda x: x,
    "anisotropic": _anisotropic,
    "quantised": np.round,
    "clustered": _clustered,
    "duplicated": _duplicated,
    "unscaled": lambda x: x * np.logspace(-2, 3, x.shape[-1]),
}


def of_kind(kind, *shape, seed=0):
    return KINDS[kind](normal(*shape, seed=seed)).astype(np.float32)
