"""One matrix product for every layer, forward and backward.

A BLAS call would do the same. At these sizes, though, its packing of both operands and a separate pass for the bias
are a good part of the time, and its threads compete with torch's. This one runs on the calling thread and
gives the same bits whatever the thread settings are.
"""

from typing import Any

import numba
import numpy as np
from numpy.lib.stride_tricks import as_strided

from sb3_axiom.engines.fused.kernels.simd import (
    LANES,
    PANEL_WIDTH,
    TILE_ROWS,
    copy_vector,
    narrow_tile,
    transpose_block,
    wide_tile,
)
from sb3_axiom.jit import typed_kernel, vector_kernel

#: The side of a block of the right operand, which is packed into panels that fit the second-level cache together.
BLOCK = 256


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


@typed_kernel("void(f4[:, :], f4[:, :, ::1], f4[:, ::1], f4[:, ::1], f4[:, :])")
def _multiply(a: np.ndarray, panels: np.ndarray, bias: np.ndarray, spare: np.ndarray, out: np.ndarray) -> None:
    """``out = a @ panels + bias``, a strip of rows at a time. With no ``bias``, it adds to ``out``."""
    (n_rows, depth), n_columns = a.shape, out.shape[1]
    edge, strip = spare[:TILE_ROWS], np.int64(spare[TILE_ROWS:].ctypes.data)
    for i in range(0, n_rows, TILE_ROWS):
        rows = min(TILE_ROWS, n_rows - i)
        left, left_rows, left_columns = np.int64(a.ctypes.data) + i * a.strides[0], a.strides[0], a.strides[1]
        if left_rows == 4 and i + LANES <= n_rows and len(panels) > 2:
            # A transposed strip has each column in another cache line, and these would evict one another.
            for k in range(depth):
                copy_vector(left + k * left_columns, strip + 4 * LANES * k)
            left, left_columns = strip, 4 * LANES
        for p in range(len(panels)):
            j = p * PANEL_WIDTH
            width, panel = min(PANEL_WIDTH, n_columns - j), np.int64(panels.ctypes.data) + p * panels.strides[0]
            to, to_rows = np.int64(out.ctypes.data) + i * out.strides[0] + 4 * j, out.strides[0]
            if width % LANES:  # Tiles are whole vectors wide, so a ragged one goes through `edge`.
                to, to_rows = np.int64(edge.ctypes.data), 4 * PANEL_WIDTH
                for row in range(0 if len(bias) else rows):
                    for column in range(PANEL_WIDTH):
                        edge[row, column] = out[i + row, j + column] if column < width else 0
            start, start_rows = (np.int64(bias.ctypes.data) + 4 * j, 0) if len(bias) else (to, to_rows)
            if width > LANES:
                wide_tile(left, left_rows, left_columns, rows, panel, depth, start, start_rows, to, to_rows)
            else:
                narrow_tile(left, left_rows, left_columns, rows, panel, depth, start, start_rows, to, to_rows)
            for column in range(width if width % LANES else 0):
                for row in range(rows):
                    out[i + row, j + column] = edge[row, column]


@typed_kernel("void(f4[:, :], f4[:, :], f4[::1], f4[:, :])")
def matmul(a: np.ndarray, b: np.ndarray, bias: np.ndarray, out: np.ndarray) -> None:
    """``out = a @ b + bias``. ``a`` and ``b`` have any strides; the rows of ``out`` are contiguous."""
    full_depth, n_columns = b.shape
    most_depth, most_panels = min(BLOCK, full_depth), -(-min(BLOCK, n_columns) // PANEL_WIDTH)
    size = (most_panels * (most_depth + 1) + TILE_ROWS + most_depth) * PANEL_WIDTH
    memory = np.empty(size + 16, np.float32)
    scratch = memory[-np.int64(memory.ctypes.data) % 64 // 4 :][:size].reshape(-1, PANEL_WIDTH)
    first, spare = scratch[:most_panels], scratch[most_panels * (most_depth + 1) :]
    panels = scratch[most_panels : most_panels * (most_depth + 1)].reshape(most_panels, most_depth, PANEL_WIDTH)
    for j in range(0, n_columns, BLOCK):
        width = min(BLOCK, n_columns - j)
        n_panels = -(-width // PANEL_WIDTH)
        for p in range(n_panels):
            for c in range(PANEL_WIDTH):
                column = j + p * PANEL_WIDTH + c
                first[p, c] = bias[column] if column < len(bias) else 0
        for k in range(0, full_depth, BLOCK):
            for p in range(n_panels):
                _pack(b[k : k + BLOCK, j + p * PANEL_WIDTH : j + (p + 1) * PANEL_WIDTH], panels[p])
            _multiply(a[:, k : k + BLOCK], panels[:n_panels], first[:0] if k else first, spare, out[:, j : j + width])


@vector_kernel
def matrix_at(addresses: Any, table: Any, number: int) -> np.ndarray:
    """One of a call's operands. Each has five entries in the table: its address, its shape, and its strides in bytes."""
    at = 5 * number
    first = numba.carray(addresses[at], 1, np.float32)
    return as_strided(first, (table[at + 1], table[at + 2]), (table[at + 3], table[at + 4]))


def call_matmul(addresses: Any, table: Any) -> int:
    bias = numba.carray(addresses[10], table[12], np.float32)
    matmul(matrix_at(addresses, table, 0), matrix_at(addresses, table, 1), bias, matrix_at(addresses, table, 3))
    return 0
