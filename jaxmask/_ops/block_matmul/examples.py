import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmask._ops.block_matmul import MULTIPLY, reference
from jaxmask._ops.block_matmul.by_kernel import KERNELS
from jaxmask._ops.block_matmul.tiling import Axis, Layout, Tiling, TracedTiling
from jaxmask._ops.examples import Example, normal

_SIDE = 2048


def _example(batch: int, density: float, *, half: bool = False, traced: bool = False) -> Example:
    block, dtype = (128, jnp.bfloat16) if half else (64, jnp.float32)
    axis = Axis.even(_SIDE, block)
    places = np.argwhere(np.random.default_rng(0).random((axis.count,) * 2) < density).T

    def product(multiply: Callable[..., Array], operands: Any, places_given: Array) -> Array:
        x, blocks = operands
        tiling = TracedTiling(axis, axis, *places_given) if traced else static
        layout = Layout(tiling, tiling)
        return multiply(x, (blocks,), layout=layout, transposed=False, precision="highest")

    def operands(rng: np.random.Generator, size: int) -> tuple[Any, np.ndarray]:
        floats = normal(rng, batch * size, _SIDE), normal(rng, places.shape[1], block, block)
        return tuple(each.astype(dtype) for each in floats), places

    static = Tiling(axis, axis, *places.astype(np.int32))
    notes = ", bfloat16" * half + ", traced" * traced
    return Example(
        MULTIPLY,
        f"{'a large' if batch > 8 else 'a small'} batch, {density:.0%} of the blocks{notes}",
        functools.partial(product, MULTIPLY),
        functools.partial(product, reference.multiply),
        operands,
        is_typical=not half,
        kernels=tuple(each.name for each in KERNELS) if half else (),
        # One unit in the last place of the largest result.
        tolerance=2.0**-7 if half else None,
    )


# One for each route, then the kernels'. Theirs have empty lines, and a batch that fills no tile.
EXAMPLES = [
    _example(4, 0.1),
    _example(256, 0.1),
    _example(256, 0.9),
    _example(256, 0.1, traced=True),
    _example(250, 0.1, half=True),
    _example(250, 0.1, half=True, traced=True),
]
