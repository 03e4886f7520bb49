"""The product's kernels for a TPU. Prefetched indices choose the blocks that each step is sent."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxmask._ops.block_matmul.by_kernel import Visits
from jaxmask._ops.block_matmul.tiling import Tiling

# With tiles of 512, two buffers of each operand and the sums then take 12 of 16 MiB.
MOST_ROWS = 1024
# The rows of a bfloat16 register.
SUBLANES = 16
# Only the first axis of a grid may be split between cores: steps along the second share their sums.
_PARAMS = pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary"))


def padded_batch(batch: int) -> int:
    return batch + -batch % (SUBLANES * _steps(batch))


def lines(x: Array, tiles: Array, visits: Visits, transposed: bool, precision: Any) -> Array:
    count, height, width = tiles.shape
    inner, outer = (width, height) if transposed else (height, width)
    rows = len(x) // _steps(len(x))

    def body(_: Any, __: Any, outputs: Any, x: Any, tile: Any, ___: Any, y: Any, sums: Any) -> None:
        at = pl.program_id(1)
        is_first = (at == 0) | (outputs[jnp.maximum(at - 1, 0)] != outputs[at])
        is_last = (at == count - 1) | (outputs[jnp.minimum(at + 1, count - 1)] != outputs[at])
        _accumulate(_dot(x, 1, tile, int(transposed), precision), sums, y, is_first, is_last)

    grid = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=3,
        grid=(len(x) // rows, count),
        in_specs=[
            pl.BlockSpec((rows, inner), lambda row, at, _, inputs, __: (row, inputs[at])),
            pl.BlockSpec((None, height, width), lambda _, at, slots, *__: (slots[at], 0, 0)),
            pl.BlockSpec(memory_space=pl.ANY),
        ],
        out_specs=pl.BlockSpec((rows, outer), lambda row, at, _, __, outputs: (row, outputs[at])),
        scratch_shapes=[pltpu.VMEM((rows, outer), jnp.float32)],
    )
    # No step visits a line without tiles, so the result is written over zeros.
    zeros = jnp.zeros_like(x, shape=(len(x), (len(visits.first) - 1) * outer))
    call = pl.pallas_call(
        body,
        _typed(x, zeros.shape),
        grid_spec=grid,
        input_output_aliases={5: 0},
        compiler_params=_PARAMS,
    )
    return call(visits.tiles, visits.inputs, visits.outputs, x, tiles, zeros)


def samples(x: Array, g: Array, tiling: Tiling, precision: Any) -> Array:
    shape, steps = (tiling.down.tile, tiling.across.tile), _steps(len(x))

    def body(_: Any, __: Any, x: Any, g: Any, tile: Any, sums: Any) -> None:
        step = pl.program_id(1)
        _accumulate(_dot(x, 0, g, 0, precision), sums, tile, step == 0, step == steps - 1)

    grid = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=2,
        grid=(len(tiling.rows), steps),
        in_specs=[
            pl.BlockSpec((len(x) // steps, shape[0]), lambda at, step, rows, _: (step, rows[at])),
            pl.BlockSpec((len(x) // steps, shape[1]), lambda at, step, _, cols: (step, cols[at])),
        ],
        out_specs=pl.BlockSpec((None, *shape), lambda at, *_: (at, 0, 0)),
        scratch_shapes=[pltpu.VMEM(shape, jnp.float32)],
    )
    result = _typed(x, (len(tiling.rows), *shape))
    places = (jnp.asarray(each, np.int32) for each in (tiling.rows, tiling.cols))
    return pl.pallas_call(body, result, grid_spec=grid, compiler_params=_PARAMS)(*places, x, g)


def _accumulate(term: Array, sums: Any, result: Any, is_first: Array, is_last: Array) -> None:
    @pl.when(is_first)
    def _() -> None:
        sums[...] = jnp.zeros_like(sums)

    sums[...] += term

    @pl.when(is_last)
    def _() -> None:
        result[...] = sums[...].astype(result.dtype)


def _dot(a: Any, a_axis: int, b: Any, b_axis: int, precision: Any) -> Array:
    """Products of bfloat16 are exact in float32, so the default precision is enough for them."""
    precision = precision if a.dtype == jnp.float32 else lax.Precision.DEFAULT
    axes = ((a_axis,), (b_axis,)), ((), ())
    return lax.dot_general(a[...], b[...], axes, precision, preferred_element_type=jnp.float32)


def _typed(like: Array, shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(
        shape, like.dtype, manual_axis_type=jax.typeof(like).manual_axis_type
    )


def _steps(batch: int) -> int:
    return -(-batch // MOST_ROWS)
