"""Sources whose rate-distortion function is known."""

import numpy as np
from scipy.stats import entropy


def hamming(size):
    return 1 - np.eye(size)


def hamming_rate(source, limit):
    """Fano's bound, in bits. It is tight up to `(size - 1) * min(source)`."""
    lost = entropy([limit, 1 - limit], base=2) + limit * np.log2(len(source) - 1)
    return entropy(source, base=2) - lost


def gaussian(points=64, reach=6.0):
    """A unit Gaussian on a grid, and the squared error."""
    grid = np.linspace(-reach, reach, points)
    density = np.exp(-(grid**2) / 2)
    return density / density.sum(), (grid[:, None] - grid) ** 2
