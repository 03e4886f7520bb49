"""Under `vmap`, all problems step together until the slowest is done."""

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def iterate(solve: Callable[..., T], *problem: Any) -> T:
    return solve(*problem)
