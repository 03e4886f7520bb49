"""What every route is told about a product, apart from its arrays."""

from typing import NamedTuple

from jax import Array, lax
from jax.typing import DTypeLike

from jaxmask._sparse.pattern import BlockPattern
from jaxmask._sparse.product.schedule import Machine
from jaxmask._sparse.storage import Blocks
from jaxmask._sparse.tiling import Tiling, tile


class Plan(NamedTuple):
    pattern: BlockPattern
    transposed: bool
    precision: lax.PrecisionLike
    machine: Machine

    @property
    def tiling(self) -> Tiling:
        """The tiling of the right-hand operand, `W` or `W.T`."""
        return tile(self.pattern).T if self.transposed else tile(self.pattern)

    def tiles(self, blocks: Blocks) -> Array:
        tiles = tile(self.pattern).tiles(blocks)
        return tiles.mT if self.transposed else tiles

    def contract(
        self, a: Array, a_axis: int, b: Array, b_axis: int, dtype: DTypeLike | None = None
    ) -> Array:
        """A stack of products. `jnp.einsum` may swap the operands and transpose the large one."""
        axes = ((a_axis,), (b_axis,)), ((0,), (0,))
        return lax.dot_general(a, b, axes, precision=self.precision, preferred_element_type=dtype)
