"""Which blocks to keep: ranking each matrix's own, and sharing one budget among matrices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxmask._sparse.host import blocks_at
from jaxmask._sparse.norms import Grid


class Ranking(NamedTuple):
    """The blocks that a matrix may keep, best first, with a row for each layer's own pattern.

    Attributes:
        places: Where each block lies in the flattened grid.
    """

    name: str
    grid: Grid
    places: np.ndarray
    scores: np.ndarray

    @classmethod
    def of(cls, name: str, grid: Grid, places: np.ndarray, scores: np.ndarray) -> Ranking:
        """Ties go to the first in row-major order. A NaN comes first, so that the fault shows."""
        scores = np.where(np.isnan(scores), np.inf, scores)
        order = np.lexsort((places, -scores))
        return cls(name, grid, *(np.take_along_axis(each, order, -1) for each in (places, scores)))


def allot(rankings: Sequence[Ranking], density: Any, step: int, least: int) -> list[int]:
    """How many blocks each matrix keeps per layer: a multiple of `step`, and `least` steps or more.

    The layers of a stack keep equally many. So a matrix competes by steps, each of which holds the
    next best blocks of all its layers, and has their mean score.
    """
    budget = blocks_at(density, sum(len(each.places) * _size(each.grid) for each in rankings))
    stored = sum(each.places.size for each in rankings)
    prices = np.array([len(each.places) * step for each in rankings])
    if 2 * (budget - stored) > prices.max():
        holder = f"`{rankings[0].name}` has" if len(rankings) == 1 else "the matrices have"
        raise ValueError(
            f"`density={density}` asks for {budget} blocks, but {holder} only {stored}. Pruning "
            "only removes. To add blocks, use `BlockSparse.from_dense(w.todense(), pattern)`."
        )
    scores = [_scores_by_step(each, step, least) for each in rankings]
    owners = np.arange(len(rankings)).repeat([len(each) for each in scores])
    is_optional = np.concatenate([np.arange(len(each)) >= least for each in scores])
    order = np.lexsort((-np.concatenate(scores), is_optional))
    price = prices[owners[order]]
    kept = order[(np.cumsum(price) - price / 2 <= budget) | ~is_optional[order]]
    return (step * np.bincount(owners[kept], minlength=len(rankings))).tolist()


def _size(grid: Grid) -> int:
    return len(grid[0]) * len(grid[1])


def _scores_by_step(ranking: Ranking, step: int, least: int) -> np.ndarray:
    layers, count = ranking.scores.shape
    if count < least * step:
        raise ValueError(
            f"`{ranking.name}` has {count} blocks, and must keep at least {least * step}. "
            "Use smaller blocks, or leave it out of `which`."
        )
    whole = ranking.scores[:, : count - count % step].reshape(layers, count // step, step)
    # Infinite scores of both signs must not make a NaN.
    return np.nan_to_num(whole, posinf=1e300, neginf=-1e300).mean((0, 2))
