"""Arguments that decide array shapes, and so are read on the host."""

from typing import Any

import numpy as np
from jax.experimental import multihost_utils

from jaxmask._core.checks import as_int
from jaxmask._core.primitives import is_traced


def check_concrete(name: str, value: Any) -> None:
    if is_traced(value):
        raise TypeError(
            f"`{name}` decides the shapes of arrays, so it cannot be traced. Make this call "
            "outside `jax.jit`, `jax.vmap` and `jax.grad`, and pass its result in."
        )


def concrete(name: str, value: Any) -> np.ndarray:
    check_concrete(name, value)
    if not getattr(value, "is_fully_addressable", True):
        return multihost_utils.process_allgather(value, tiled=True)
    return np.asarray(value)


def concrete_mask(name: str, value: Any) -> np.ndarray:
    mask = concrete(name, value)
    if mask.dtype.kind not in "biu" and mask.size:
        raise TypeError(
            f"`{name}` must be boolean or integer, got {mask.dtype}. "
            f"To keep the nonzero entries of an array, pass `{name} != 0`."
        )
    return mask.astype(bool, copy=False)


def as_sizes(name: str, value: Any) -> tuple[int, ...]:
    sizes = concrete(name, value)
    if sizes.ndim != 1 or not sizes.size:
        raise ValueError(f"`{name}` must be a sequence of positive integers, got {value!r:.60}.")
    return tuple(as_int(name, size, minimum=1) for size in sizes.tolist())


def as_shape(name: str, value: Any) -> tuple[int, int]:
    """Rows and columns. One integer stands for a square."""
    sizes = as_sizes(name, [value] * 2 if np.ndim(value) == 0 else value)
    if len(sizes) != 2:
        raise ValueError(f"`{name}` must be (rows, columns) or one integer, got {value!r:.60}.")
    return sizes[0], sizes[1]


def blocks_at(density: Any, total: int) -> int:
    """How many of `total` blocks a density keeps."""
    share = concrete("density", density)
    if share.ndim or share.dtype.kind not in "iuf" or not 0 <= share <= 1:
        raise ValueError(f"`density` must be a number from 0 to 1, got {density!r:.60}.")
    return round(float(share) * total)
