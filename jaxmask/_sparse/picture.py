"""A pattern as a notebook shows it."""

from collections.abc import Sequence

import numpy as np

PIXELS = 256


def svg(
    row_sizes: Sequence[int], col_sizes: Sequence[int], rows: np.ndarray, cols: np.ndarray
) -> str:
    """Blocks are snapped to pixels, so the picture's size is bounded however many there are."""
    scale = PIXELS / max(sum(row_sizes), sum(col_sizes))
    ys, xs = (np.ceil(np.cumsum([0, *sizes]) * scale) for sizes in (row_sizes, col_sizes))
    corners = np.stack([xs[cols], ys[rows], xs[cols + 1], ys[rows + 1]], axis=1)
    corners[:, :2] = np.minimum(corners[:, :2], corners[:, 2:] - 1)
    path = "".join(
        f"M{left} {top}H{right}V{bottom}H{left}z"
        for left, top, right, bottom in np.unique(corners.astype(int), axis=0)
    )
    size = f'width="{xs[-1]:.0f}" height="{ys[-1]:.0f}"'
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size}>'
        f'<rect {size} fill="#e8ecf1"/><path d="{path}" fill="#1f5fa8"/></svg>'
    )
