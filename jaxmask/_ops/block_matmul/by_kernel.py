"""The product by a pair of Pallas kernels, which read every tile and activation where it lies.

One kernel sums a line of tiles, for the value and the input's gradient. The other samples `x.T @ g`
at the tiles. Each one's derivative is made of the two, so all orders of derivative work.
"""

import dataclasses
import importlib
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmask._core.derivatives import custom_vjp
from jaxmask._core.dispatch import Hardware, only_on
from jaxmask._ops.block_matmul.tiling import Blocks, Index, Layout, Tiling, pad


class Kernels(NamedTuple):
    """What a platform's kernels take. They stand in the module of that `name`, which has:

    - `padded_batch(batch)`, the least batch from that one up that they take;
    - `lines(x, tiles, visits, transposed, precision)`, which is `x @ W` or `x @ W.T`;
    - `samples(x, g, tiling, precision)`, which is the tiles of `x.T @ g`.

    Attributes:
        multiple: Both sides of a tile must be multiples of this, and no longer than `largest`.
    """

    name: str
    hardware: Hardware
    dtypes: tuple[str, ...]
    multiple: int
    largest: int

    @property
    def module(self) -> Any:
        """Imported on first use, because Pallas is slow to import."""
        return importlib.import_module(f"{__package__}.{self.name}")


KERNELS = (
    Kernels(
        "mosaic_gpu",
        Hardware("cuda", "9.0", "a Hopper GPU, such as an H100"),
        ("bfloat16", "float16"),
        64,
        512,
    ),
    Kernels("mosaic_tpu", Hardware("tpu", None, "a TPU"), ("bfloat16", "float32"), 128, 512),
)


class Visits(NamedTuple):
    """The tiles in the order of the outputs that they reach.

    Attributes:
        tiles: Which tile each visit reads.
        inputs: The line of `x` that it multiplies.
        outputs: The line of the result that it adds to.
        first: For each output line, and one more, its first visit.
    """

    tiles: Array
    inputs: Array
    outputs: Array
    first: Array

    @classmethod
    def of(cls, tiling: Tiling) -> "Visits":
        xp: Any = np if isinstance(tiling.cols, np.ndarray) else jnp
        order = xp.argsort(tiling.cols, stable=True)
        outputs: Index = tiling.cols[order]
        lines = xp.arange(tiling.across.count + 1)
        first = xp.searchsorted(outputs, lines, **({} if xp is np else {"method": "sort"}))
        return cls(*(jnp.asarray(x, np.int32) for x in (order, tiling.rows[order], outputs, first)))


@dataclasses.dataclass(frozen=True)
class _Options:
    kernels: Kernels
    transposed: bool
    precision: lax.PrecisionLike

    @property
    def flipped(self) -> "_Options":
        return dataclasses.replace(self, transposed=not self.transposed)


def multiply(
    kernels: Kernels,
    x: Array,
    blocks: Blocks,
    *,
    layout: Layout,
    transposed: bool,
    precision: lax.PrecisionLike,
) -> Array:
    tiling, batch = layout.whole, x.shape[0]
    _check(kernels, x, tiling)
    inner, outer = (tiling.across, tiling.down) if transposed else (tiling.down, tiling.across)
    if not batch or not len(tiling.rows):
        return jnp.zeros_like(x, shape=(batch, outer.length))
    x = pad(inner.spread(x, 1), [(0, kernels.module.padded_batch(batch) - batch), (0, 0)])
    y = _product(_Options(kernels, transposed, precision), tiling, x, tiling.tiles(blocks))
    return outer.collect(y[:batch], 1)


def _check(kernels: Kernels, x: Array, tiling: Tiling) -> None:
    problem = f"`implementation='{kernels.name}'` takes"
    remedy = "or leave `implementation` out, which takes anything."
    if x.dtype.name not in kernels.dtypes:
        raise TypeError(
            f"{problem} {' or '.join(kernels.dtypes)}, got {x.dtype}. Cast both operands, {remedy}"
        )
    sides = tiling.down.tile, tiling.across.tile
    if any(side % kernels.multiple or side > kernels.largest for side in sides):
        raise ValueError(
            f"{problem} blocks whose sides are multiples of {kernels.multiple}, up to "
            f"{kernels.largest}, got {sides[0]}×{sides[1]}. Use such blocks, {remedy}"
        )
    if not isinstance(x.shape[0], int):
        raise ValueError(f"{problem} a batch of fixed size, got {x.shape[0]}. Give one, {remedy}")


def _lines(options: _Options, tiling: Tiling, x: Array, tiles: Array) -> Array:
    kernels, visits = options.kernels, Visits.of(tiling.T if options.transposed else tiling)
    x = only_on(kernels.hardware, kernels.name, x)
    return kernels.module.lines(x, tiles, visits, options.transposed, options.precision)


def _samples(options: _Options, tiling: Tiling, x: Array, g: Array) -> Array:
    kernels, (x, g) = options.kernels, (g, x) if options.transposed else (x, g)
    return kernels.module.samples(
        only_on(kernels.hardware, kernels.name, x), g, tiling, options.precision
    )


def _product_backward(options: _Options, operands: Any, g: Array) -> tuple[None, Array, Array]:
    """JAX cannot differentiate a kernel."""
    tiling, x, tiles = operands
    return None, _product(options.flipped, tiling, g, tiles), _sampled(options, tiling, x, g)


def _sampled_backward(options: _Options, operands: Any, tiles: Array) -> tuple[None, Array, Array]:
    tiling, x, g = operands
    return None, _product(options.flipped, tiling, g, tiles), _product(options, tiling, x, tiles)


_product = custom_vjp(
    lambda options, *operands: (_product(options, *operands), operands),
    _product_backward,
    primal=_lines,
    static=1,
)
_sampled = custom_vjp(
    lambda options, *operands: (_sampled(options, *operands), operands),
    _sampled_backward,
    primal=_samples,
    static=1,
)
