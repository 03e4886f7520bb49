"""Under `vmap`, one problem at a time: it stays in cache, and takes only the steps it needs."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax

T = TypeVar("T")


def iterate(solve: Callable[..., T], *problem: Any) -> T:
    return jax.custom_batching.sequential_vmap(solve)(*problem)
