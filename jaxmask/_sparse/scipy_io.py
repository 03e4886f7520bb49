"""To and from SciPy's sparse matrices, without the dense matrix. SciPy is imported on use."""

import math
from typing import Any

import numpy as np

from jaxmask._ops.block_matmul.tiling import Blocks
from jaxmask._sparse.host import concrete
from jaxmask._sparse.pattern import BlockPattern, Shape, regular_grid
from jaxmask._sparse.storage import corners, stacks


def read(matrix: Any, block_shape: Shape | int) -> tuple[list[np.ndarray], BlockPattern]:
    from scipy import sparse

    if not sparse.issparse(matrix) or matrix.ndim != 2:
        raise TypeError(
            f"`matrix` must be a 2-D SciPy sparse matrix, got {matrix!r:.60}. "
            "For a dense one, use `BlockSparse.from_dense` or `prune`."
        )
    heights, widths = regular_grid(matrix.shape, block_shape)
    height, width = heights[0], widths[0]
    entries = matrix.tocoo()
    whole_blocks = sparse.coo_array(
        (entries.data, entries.coords),
        shape=(len(heights) * height, len(widths) * width),
        dtype=matrix.dtype if matrix.dtype.kind in "fc" else np.float32,
    ).tobsr((height, width))
    whole_blocks.sort_indices()
    rows = np.arange(len(heights)).repeat(np.diff(whole_blocks.indptr))
    pattern = BlockPattern(heights, widths, rows, whole_blocks.indices)
    blocks = [
        whole_blocks.data[pattern.find(rows, cols), :tall, :wide]
        for (tall, wide), rows, cols in stacks(pattern)
    ]
    return blocks, pattern


def write(blocks: Blocks, pattern: BlockPattern) -> Any:
    from scipy import sparse

    values, places = [], []
    for leaf, stack in zip(blocks, stacks(pattern), strict=True):
        data = concrete("w", leaf)
        values.append(data.astype(np.promote_types(data.dtype, np.float32)).ravel())
        within = np.indices(stack.block_shape)[:, None]
        places.append((np.array(corners(pattern, stack))[..., None, None] + within).reshape(2, -1))
    entries = sparse.coo_array(
        (np.concatenate(values), tuple(np.concatenate(places, axis=1))), shape=pattern.shape
    )
    # SciPy's blocks are all equal, so they are the largest that divide ours.
    return entries.tobsr((math.gcd(*pattern.row_sizes), math.gcd(*pattern.col_sizes)))
