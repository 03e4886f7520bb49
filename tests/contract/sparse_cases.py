import jax
import jax.numpy as jnp
import numpy as np

import jaxmask as jm
from jaxmask._sparse.storage import stacks
from tests.contract.case import Case

rng = np.random.default_rng(0)


def product_case(route, pattern, batch, on_left=False):
    """`tests/sparse/test_product.py` checks that each case takes the route that it names."""

    def product(x, *blocks):
        w = jax.tree.unflatten(jax.tree.structure(template), map(jnp.asarray, blocks))
        return jm.sparse_matmul(w, jnp.asarray(x).T).T if on_left else jm.sparse_matmul(x, w)

    blocks = [rng.normal(size=stack.shape) / 3 for stack in stacks(pattern)]
    template = jm.BlockSparse.tree_unflatten(pattern, blocks)
    x = rng.normal(size=(batch, pattern.shape[on_left]))
    return Case(
        f"sparse_matmul-{route}", product, (x, *blocks), follows_matmul=True, any_batch=True
    )


ROUTES = {
    "matrix": (jm.BlockPattern.from_block_mask([[1, 0], [1, 1]], (3, 2), shape=(5, 4)), 4, False),
    "tile": (jm.BlockPattern.banded((160, 200), (4, 5), lower=1), 4, True),
    "line": (jm.BlockPattern.banded((2400, 2400), (6, 6), lower=1), 36, False),
}
CASES = [product_case(route, *options) for route, options in ROUTES.items()]
