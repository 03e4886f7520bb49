"""The product's kernels for Hopper. A thread block makes one tile of the result, in registers.

Both keep to the pipeline that JAX documents for `wgmma`: a step waits for the product of the step
before, and buffers are released one step late. No interpreter can see an earlier release.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxmask._ops.block_matmul.by_kernel import Visits
from jaxmask._ops.block_matmul.tiling import Tiling

# The entries of a 128-byte swizzle, and the rows of one `wgmma`.
STEP = 64
# Three stages of the largest tiles take 96 KiB, so two thread blocks share a multiprocessor.
STAGES = 3
_SWIZZLED = plgpu.TilingTransform((8, STEP)), plgpu.SwizzleTransform(128)


def padded_batch(batch: int) -> int:
    return STEP if batch <= STEP else batch + -batch % (2 * STEP)


def lines(x: Array, tiles: Array, visits: Visits, transposed: bool, precision: Any) -> Array:
    _, height, width = tiles.shape
    inner, outer = (width, height) if transposed else (height, width)
    shape = _piece(len(x)), _piece(outer)
    steps, pieces = inner // STEP, outer // shape[1]

    def body(x: Any, tiles: Any, slots: Any, inputs: Any, first: Any, y: Any, staged: Any) -> None:
        row, col = lax.axis_index("row"), lax.axis_index("col")
        line, piece = _divmod(col, pieces)
        begin = first[line]

        def of_x(k: Array) -> tuple[Array, Array]:
            visit, part = _divmod(k, steps)
            return row, inputs[begin + visit] * steps + part

        def of_tiles(k: Array) -> tuple[Array, Array]:
            visit, part = _divmod(k, steps)
            slot = slots[begin + visit]
            return (slot * pieces + piece, part) if transposed else (slot * steps + part, piece)

        weights = _input((shape[1], STEP) if transposed else (STEP, shape[1]), of_tiles)
        total = _sum_of_products(
            (first[line + 1] - begin) * steps,
            shape,
            (x, _input((shape[0], STEP), of_x), False),
            (tiles, weights, transposed),
        )
        _store(total, staged, y, row, col)

    result = jax.ShapeDtypeStruct((len(x), (len(visits.first) - 1) * outer), x.dtype)
    operands = x, tiles.reshape(-1, width), visits.tiles, visits.inputs, visits.first
    return _launch(body, result, shape)(*operands)


def samples(x: Array, g: Array, tiling: Tiling, precision: Any) -> Array:
    height, width = tiling.down.tile, tiling.across.tile
    shape, steps = (_piece(height), _piece(width)), len(x) // STEP
    down, across = height // shape[0], width // shape[1]

    def body(x: Any, g: Any, rows: Any, cols: Any, tiles: Any, staged: Any) -> None:
        row, col = lax.axis_index("row"), lax.axis_index("col")
        slot, piece = _divmod(row, down)
        of_x, of_g = rows[slot] * down + piece, cols[slot] * across + col
        total = _sum_of_products(
            steps,
            shape,
            (x, _input((STEP, shape[0]), lambda k: (k, of_x)), True),
            (g, _input((STEP, shape[1]), lambda k: (k, of_g)), False),
        )
        _store(total, staged, tiles, row, col)

    result = jax.ShapeDtypeStruct((len(tiling.rows) * height, width), x.dtype)
    places = (jnp.asarray(each, np.int32) for each in (tiling.rows, tiling.cols))
    return _launch(body, result, shape)(x, g, *places).reshape(-1, height, width)


Factor = tuple[Any, Any, Any]


def _sum_of_products(steps: Any, shape: tuple[int, int], left: Factor, right: Factor) -> Array:
    """A factor is an array, each step's block of it, and whether to transpose. No steps give 0."""
    arrays, blocks, flips = zip(left, right, strict=True)

    def accumulate(total: Any) -> Array:
        def step(_: Any, *pair: Any) -> None:
            a, b = (x.transpose((1, 0)) if flip else x for x, flip in zip(pair, flips, strict=True))
            plgpu.wgmma(total, a, b)
            plgpu.wgmma_wait(1)

        # A grid of fixed length would have fewer stages than a late release needs, if it is short.
        grid = (jnp.asarray(steps, np.int32),)
        plgpu.emit_pipeline(step, grid=grid, in_specs=blocks, max_concurrent_steps=STAGES)(*arrays)
        return total[...]

    return pl.run_scoped(accumulate, plgpu.WGMMAAccumulatorRef(shape, jnp.float32))


def _input(shape: tuple[int, int], index: Callable[[Array], Any]) -> Any:
    return plgpu.BlockSpec(shape, index, transforms=_SWIZZLED, delay_release=1)


def _store(total: Array, staged: Any, result: Any, row: Array, col: Array) -> None:
    height, width = total.shape
    staged[...] = total.astype(staged.dtype)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(
        staged, result.at[pl.ds(row * height, height), pl.ds(col * width, width)]
    )
    plgpu.wait_smem_to_gmem(0)


def _launch(body: Callable[..., None], result: Any, shape: tuple[int, int]) -> Callable[..., Any]:
    return plgpu.kernel(
        body,
        out_type=result,
        scratch_types=[plgpu.SMEM(shape, result.dtype, transforms=_SWIZZLED)],
        grid=(result.shape[0] // shape[0], result.shape[1] // shape[1]),
        grid_names=("row", "col"),
    )


def _piece(length: int) -> int:
    """One side of what a thread block makes. 128 × 128 sums fill half of its registers."""
    return STEP if length % (2 * STEP) else 2 * STEP


def _divmod(index: Array, by: int) -> tuple[Array, Array]:
    return lax.div(index, np.int32(by)), lax.rem(index, np.int32(by))
