"""The definition, in float64 NumPy, one result at a time."""

import numpy as np
from scipy.special import softmax


def soft_argmin(costs, cotangent, *, axis, temperature, positions, where, window, top_k):
    """The result, with one coordinate per axis, and its pullback to every float argument."""
    shape, ends = costs.shape, range(-len(axis), 0)

    def rows(array):
        """Bins last, in the array's own order."""
        moved = np.moveaxis(np.broadcast_to(array, shape), sorted(axis), ends)
        return moved.reshape(-1, np.prod(moved.shape[-len(axis) :]))

    costs = rows(np.where(where, costs, np.inf).astype(np.float64))
    grid = np.stack([rows(np.indices(shape)[each]) for each in axis], -1)
    places = np.stack([rows(each) for each in positions], -1).astype(np.float64)
    pulls = np.reshape(cotangent, (-1, len(axis)))

    means = np.zeros(pulls.shape)
    d_costs, d_places, d_temperature = np.zeros(costs.shape), np.zeros(places.shape), 0.0
    for row, pull in enumerate(pulls):
        kept = np.argsort(costs[row], kind="stable")
        kept = kept[np.isfinite(costs[row, kept])]
        if not kept.size:
            continue
        if window is not None:
            kept = kept[np.abs(grid[row, kept] - grid[row, kept[0]]).max(-1) <= window]
        kept = kept[:top_k]
        gaps = costs[row, kept] - costs[row, kept[0]]
        offsets = places[row, kept] - places[row, kept[0]]
        weights = softmax(-gaps / temperature)
        means[row] = places[row, kept[0]] + weights @ offsets
        d_costs[row, kept] = weights * ((weights @ offsets - offsets) @ pull) / temperature
        d_places[row, kept] = np.outer(weights, pull)
        d_temperature -= d_costs[row, kept] @ gaps / temperature

    def restored(array, like):
        full = np.zeros(shape)
        full.flat[rows(np.arange(full.size).reshape(shape))] = array
        return full.sum(tuple(np.flatnonzero(np.array(np.shape(like)) == 1)), keepdims=True)

    d_positions = [restored(d_places[..., at], like) for at, like in enumerate(positions)]
    gradient = restored(d_costs, np.empty(shape)), d_temperature, d_positions
    return means.reshape(np.shape(cotangent)), gradient
