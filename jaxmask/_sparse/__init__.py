"""Partly trainable and block-sparse parameters."""

from jaxmask._sparse.matrix import BlockSparse, sparse_matmul
from jaxmask._sparse.partition import combine, partition
from jaxmask._sparse.pattern import BlockPattern
from jaxmask._sparse.pruning import prune, repattern
from jaxmask._sparse.train_only import train_only

__all__ = [
    "BlockPattern",
    "BlockSparse",
    "combine",
    "partition",
    "prune",
    "repattern",
    "sparse_matmul",
    "train_only",
]
