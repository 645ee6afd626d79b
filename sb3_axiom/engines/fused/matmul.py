"""One matrix product for every layer, forward and backward.

A BLAS call would do the same. At these sizes, though, its packing of both operands and a separate pass for the bias
and the ReLU are a good part of the time, and its threads compete with torch's. This one runs on the calling thread and
gives the same bits whatever the thread settings are.
"""

from typing import Any

import numpy as np

from sb3_axiom.engines.fused.simd import (
    LANES,
    PANEL_WIDTH,
    TILE_ROWS,
    copy_vector,
    narrow_tile,
    transpose_block,
    wide_tile,
)
from sb3_axiom.jit import typed_kernel

#: Rows in a panel of the right operand, which then fits the first-level cache.
DEPTH = 256
NO_BIAS = np.zeros(0, np.float32)
NO_FLOOR: Any = np.float32(-np.inf)


@typed_kernel("void(f4[:, :], f4[:, ::1])")
def _pack(b: np.ndarray, panel: np.ndarray) -> None:
    """Copy a block of the right operand into the panel."""
    depth, width = b.shape
    source, target = np.int64(b.ctypes.data), np.int64(panel.ctypes.data)
    vector_depth, vector_width = 0, width - width % LANES
    if b.strides[1] == 4:
        vector_depth = depth
        for k in range(depth):
            for j in range(0, vector_width, LANES):
                copy_vector(source + k * b.strides[0] + 4 * j, target + 4 * (k * PANEL_WIDTH + j))
    elif b.strides[0] == 4:
        vector_depth = depth - depth % LANES
        for j in range(0, vector_width, LANES):
            for k in range(0, vector_depth, LANES):
                transpose_block(source + 4 * k + j * b.strides[1], b.strides[1], target + 4 * (k * PANEL_WIDTH + j))
    if vector_width < width:
        for k in range(depth):
            for j in range(LANES):
                panel[k, vector_width + j] = 0
    for j in range(width):
        for k in range(vector_depth if j < vector_width else 0, depth):
            panel[k, j] = b[k, j]


@typed_kernel("void(f4[:, :], f4[:, :], f4[::1], f4, f4[:, :])")
def matmul(a: np.ndarray, b: np.ndarray, bias: np.ndarray, floor: float, out: np.ndarray) -> None:
    """``out = max(a @ b + bias, floor)``. ``a`` and ``b`` have any strides; the rows of ``out`` are contiguous."""
    (n_rows, full_depth), n_columns = a.shape, b.shape[1]
    spare = np.empty((DEPTH + TILE_ROWS + 2) * PANEL_WIDTH, np.float32)
    skip = -np.int64(spare.ctypes.data) % 64 // 4
    scratch = spare[skip : skip + (DEPTH + TILE_ROWS + 1) * PANEL_WIDTH].reshape(-1, PANEL_WIDTH)
    panel, edge, first = scratch[:DEPTH], scratch[DEPTH:-1], scratch[-1]
    a_at, panel_at = np.int64(a.ctypes.data), np.int64(panel.ctypes.data)
    for k in range(0, full_depth, DEPTH):
        depth = min(DEPTH, full_depth - k)
        limit = floor if k + depth == full_depth else NO_FLOOR
        for j in range(0, n_columns, PANEL_WIDTH):
            width = min(PANEL_WIDTH, n_columns - j)
            _pack(b[k : k + depth, j : j + width], panel)
            for column in range(PANEL_WIDTH):
                first[column] = bias[j + column] if len(bias) and column < width else 0
            for i in range(0, n_rows, TILE_ROWS):
                rows = min(TILE_ROWS, n_rows - i)
                # Tiles are whole vectors wide, so a ragged one goes through `edge`.
                to, to_rows = np.int64(out.ctypes.data) + i * out.strides[0] + 4 * j, out.strides[0]
                if width % LANES:
                    to, to_rows = np.int64(edge.ctypes.data), 4 * PANEL_WIDTH
                    for row in range(rows if k else 0):
                        for column in range(PANEL_WIDTH):
                            edge[row, column] = out[i + row, j + column] if column < width else 0
                start, start_rows = (to, to_rows) if k else (np.int64(first.ctypes.data), 0)
                left = a_at + i * a.strides[0] + k * a.strides[1]
                if width > LANES:
                    wide_tile(
                        left, a.strides[0], a.strides[1], rows, panel_at, depth, start, start_rows, to, to_rows, limit
                    )
                else:
                    narrow_tile(
                        left, a.strides[0], a.strides[1], rows, panel_at, depth, start, start_rows, to, to_rows, limit
                    )
                for column in range(width if width % LANES else 0):
                    for row in range(rows):
                        out[i + row, j + column] = edge[row, column]
