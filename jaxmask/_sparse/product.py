"""The product of a dense array and a block-sparse matrix, by whichever route is faster."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from jaxmask._sparse import schedule
from jaxmask._sparse.kernel import Plan, tile_product
from jaxmask._sparse.pattern import BlockPattern
from jaxmask._sparse.storage import Blocks
from jaxmask._sparse.tiling import Tiling, tile


@dataclass(frozen=True)
class Product:
    """`x @ W`, or `x @ W.T` if `transposed`, as a function of `x` and the blocks of `W`."""

    pattern: BlockPattern
    transposed: bool
    precision: lax.PrecisionLike

    def __call__(self, x: Array, *blocks: Array) -> Array:
        batch = math.prod(x.shape[:-1])
        cpu, default = (self._route(batch, each) for each in (schedule.CPU, schedule.ACCELERATOR))
        return lax.platform_dependent(x, blocks, cpu=cpu, default=default)

    def _route(self, batch: int, machine: schedule.Machine) -> Callable[[Array, Blocks], Array]:
        if not batch or schedule.prefers_dense(self.pattern, batch, machine):
            return self._by_matrix
        return functools.partial(self._by_tiles, machine=machine)

    def _by_matrix(self, x: Array, blocks: Blocks) -> Array:
        """Autodiff already gives this route the best backward pass."""
        tiling = tile(self.pattern, compact=True)
        matrix = tiling.assemble(tiling.tiles(blocks))
        tiling, matrix = self._oriented(tiling, matrix)
        last = x.ndim - 1
        y = jnp.matmul(tiling.down.spread(x, last), matrix, precision=self.precision)
        return tiling.across.collect(y, last)

    def _by_tiles(self, x: Array, blocks: Blocks, machine: schedule.Machine) -> Array:
        tiling = tile(self.pattern)
        tiling, tiles = self._oriented(tiling, tiling.tiles(blocks))
        inputs = tiling.down.spread(x.reshape(-1, x.shape[-1]).T)
        inputs = inputs.reshape(tiling.down.count, tiling.down.tile, -1)
        outputs = tile_product(inputs, tiles, Plan(tiling, machine, self.precision))
        return tiling.across.collect(lax.collapse(outputs, 0, 2)).T.reshape(*x.shape[:-1], -1)

    def _oriented(self, tiling: Tiling, weights: Array) -> tuple[Tiling, Array]:
        return (tiling.T, weights.mT) if self.transposed else (tiling, weights)
