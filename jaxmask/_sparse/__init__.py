"""Partly trainable and block-sparse parameters."""

from jaxmask._sparse.matrix import BlockSparse, sparse_matmul
from jaxmask._sparse.pattern import BlockPattern

__all__ = ["BlockPattern", "BlockSparse", "sparse_matmul"]
