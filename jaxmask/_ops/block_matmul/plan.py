"""What every route is told about a product, apart from its arrays."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxmask._ops.block_matmul.tiling import Blocks, Layout, Tiling
from jaxmask._ops.tuning import ProductCosts


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Plan:
    """A pytree whose only leaves are the indices of a traced pattern."""

    layout: Layout
    transposed: bool = field(metadata={"static": True})
    precision: lax.PrecisionLike = field(metadata={"static": True})
    costs: ProductCosts = field(metadata={"static": True})

    @property
    def tiling(self) -> Tiling:
        """The tiling of the right-hand operand, `W` or `W.T`."""
        return self.layout.whole.T if self.transposed else self.layout.whole

    def tiles(self, blocks: Blocks) -> Array:
        tiles = self.layout.whole.tiles(blocks)
        return tiles.mT if self.transposed else tiles

    @staticmethod
    def accumulator(x: Array) -> np.dtype:
        """The type of a sum of products. As in `jnp.matmul`, half floats round only once."""
        return np.dtype(np.float32) if x.dtype in (jnp.float16, jnp.bfloat16) else x.dtype

    def contract(
        self, a: Array, a_axis: int, b: Array, b_axis: int, dtype: DTypeLike | None = None
    ) -> Array:
        """A stack of products. `jnp.einsum` may swap the operands and transpose the large one."""
        axes = ((a_axis,), (b_axis,)), ((0,), (0,))
        return lax.dot_general(a, b, axes, precision=self.precision, preferred_element_type=dtype)
