"""The product in plain `jax.numpy`: build the matrix, and multiply."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Shaped

from jaxmask._ops.block_matmul.tiling import Blocks, Layout


def multiply(
    x: Shaped[Array, "batch inputs"],
    blocks: Blocks,
    *,
    layout: Layout,
    transposed: bool,
    precision: lax.PrecisionLike,
) -> Shaped[Array, "batch outputs"]:
    matrix = layout.dense(blocks)
    return jnp.matmul(x, matrix.T if transposed else matrix, precision=precision)
