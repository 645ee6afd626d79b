"""One matrix product for every layer, forward and backward.

A BLAS call would do the same. At these sizes, though, its packing of both operands and a separate pass for the bias
are a good part of the time, and its threads compete with torch's. This one adds each entry's terms in their
order, and so gives the same bits however the work is cut up.
"""

import numpy as np

from sb3_axiom.engines.fused.kernels.lookup import look_up
from sb3_axiom.engines.fused.kernels.simd import (
    LANES,
    PANEL_WIDTH,
    TILE_ROWS,
    copy_vector,
    narrow_tile,
    transpose_block,
    wide_tile,
)
from sb3_axiom.jit import typed_kernel

#: The side of a block of the right operand, which is packed into panels that fit the second-level cache together.
BLOCK = 256
#: So many bytes of an operand stay in the first-level cache as they lie, and are not copied.
FIRST_LEVEL = 2**15
_ZEROS = np.zeros(BLOCK, np.float32)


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


@typed_kernel("void(f4[:, :], i8, i8, i8, i8, i8, i8, f4[:, :])")
def _multiply(
    a: np.ndarray, panels: int, panel_step: int, panel_rows: int, start: int, start_rows: int, strip: int, out: np.ndarray
) -> None:
    """``out = a @ panels + start``, a strip of rows at a time. The integers are addresses and strides."""
    (n_rows, depth), n_columns = a.shape, out.shape[1]
    for i in range(0, n_rows, TILE_ROWS):
        rows = min(TILE_ROWS, n_rows - i)
        left, left_rows, left_columns = np.int64(a.ctypes.data) + i * a.strides[0], a.strides[0], a.strides[1]
        if left_rows == 4 and i + LANES <= n_rows and n_columns > 2 * PANEL_WIDTH and depth * left_columns > FIRST_LEVEL:
            # A transposed strip has each column in another cache line, and these would evict one another.
            for k in range(depth):
                copy_vector(left + k * left_columns, strip + 4 * LANES * k)
            left, left_columns = strip, 4 * LANES
        for j in range(0, n_columns, PANEL_WIDTH):
            width, panel = min(PANEL_WIDTH, n_columns - j), panels + j // PANEL_WIDTH * panel_step
            first, to = start + i * start_rows + 4 * j, np.int64(out.ctypes.data) + i * out.strides[0] + 4 * j
            if width > LANES:
                wide_tile(
                    left, left_rows, left_columns, rows, panel, panel_rows, depth, width, first, start_rows, to, out.strides[0]
                )  # fmt: skip
            else:
                narrow_tile(
                    left, left_rows, left_columns, rows, panel, panel_rows, depth, width, first, start_rows, to, out.strides[0]
                )  # fmt: skip


@typed_kernel("void(f4[:, :], f4[:, :], f4[::1], f4[:, :])")
def matmul(a: np.ndarray, b: np.ndarray, bias: np.ndarray, out: np.ndarray) -> None:
    """``out = a @ b + bias``, with perhaps an empty bias. ``a`` and ``b`` have any strides; the rows of ``out`` are contiguous."""
    full_depth, n_columns = b.shape
    if look_up(a, b, bias, out) or (not len(bias) and look_up(b.T, a.T, bias, out.T)):
        return
    most_depth, most_panels = min(BLOCK, full_depth), -(-min(BLOCK, n_columns) // PANEL_WIDTH)
    size = most_panels * most_depth * PANEL_WIDTH
    memory = np.empty(16 + size + LANES * most_depth, np.float32)
    scratch = memory[-np.int64(memory.ctypes.data) % 64 // 4 :]
    panels, strip = scratch[:size].reshape(most_panels, most_depth, PANEL_WIDTH), np.int64(scratch[size:].ctypes.data)
    is_in_place = b.strides[1] == 4 and n_columns % LANES == 0 and most_depth * b.strides[0] <= FIRST_LEVEL
    for j in range(0, n_columns, BLOCK):
        part = out[:, j : j + BLOCK]
        start, start_rows = np.int64(bias.ctypes.data) + 4 * j if len(bias) else np.int64(_ZEROS.ctypes.data), 0
        for k in range(0, full_depth, BLOCK):
            block = b[k : k + BLOCK, j : j + BLOCK]
            right, step, right_rows = np.int64(block.ctypes.data), 4 * PANEL_WIDTH, b.strides[0]
            if not is_in_place:
                for p in range(-(-part.shape[1] // PANEL_WIDTH)):
                    _pack(block[:, p * PANEL_WIDTH : (p + 1) * PANEL_WIDTH], panels[p])
                right, step, right_rows = np.int64(panels.ctypes.data), panels.strides[0], 4 * PANEL_WIDTH
            _multiply(a[:, k : k + BLOCK], right, step, right_rows, start, start_rows, strip, part)
            start, start_rows = np.int64(part.ctypes.data), out.strides[0]
    memory[0] = 0  # It must live for as long as its address is used.
