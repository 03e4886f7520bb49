import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array

from jaxmask._ops.block_matmul import MULTIPLY, reference
from jaxmask._ops.block_matmul.tiling import Axis, Layout, Tiling
from jaxmask._ops.examples import Example, normal

_SIDE, _BLOCK = 2048, 64


def _example(batch: int, density: float) -> Example:
    lines = _SIDE // _BLOCK
    rows, cols = np.nonzero(np.random.default_rng(0).random((lines, lines)) < density)
    axis = Axis.of((_BLOCK,) * lines, np.arange(lines), compact=False)
    tiling = Tiling(axis, axis, rows.astype(np.int32), cols.astype(np.int32))

    def product(multiply: Callable[..., Array], operands: tuple[Array, Array]) -> Array:
        x, blocks = operands
        layout = Layout(tiling, tiling)
        return multiply(x, (blocks,), layout=layout, transposed=False, precision="highest")

    def operands(rng: np.random.Generator, size: int) -> tuple[Any]:
        return ((normal(rng, batch * size, _SIDE), normal(rng, len(rows), _BLOCK, _BLOCK)),)

    return Example(
        MULTIPLY,
        f"{'a large' if batch > 8 else 'a small'} batch, {density:.0%} of the blocks",
        functools.partial(product, MULTIPLY),
        functools.partial(product, reference.multiply),
        operands,
    )


# One for each route.
EXAMPLES = [_example(4, 0.1), _example(256, 0.1), _example(256, 0.9)]
