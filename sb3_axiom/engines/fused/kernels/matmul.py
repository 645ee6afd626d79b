"""One matrix product for every layer, forward and backward.

A BLAS call would do the same. At these sizes, though, its packing of both operands and a separate pass for the bias
are a good part of the time, and its threads compete with torch's. Nor does it know that half of what a ReLU gives is 0,
forward and backward. This one skips those terms, and adds the others in their order. So it gives the same bits however
the work is cut up, and whether it skips or not.
"""

from typing import Any

import numpy as np

from sb3_axiom.engines.fused.kernels import simd
from sb3_axiom.engines.fused.kernels.simd import BLOCK, LANES, TILE_ROWS, address
from sb3_axiom.native.jit import inner_kernel, typed_kernel

#: So many rows of the left operand meet each block of the right one.
ROWS = 256
#: Skipping pays up to this share of terms that are not 0.
DENSITY = 0.75 if simd.SKIPS_HALF else 0.3
#: An operand with more entries is not in the cache, and its next block is asked for while this one is multiplied.
FAR = 2**17
_ZEROS = np.zeros(BLOCK, np.float32)


@inner_kernel
def _place(matrix: np.ndarray, i: int, j: int) -> Any:
    """The part that begins at an entry, as an address and the stride of its rows."""
    return address(matrix) + i * matrix.strides[0] + j * matrix.strides[1], matrix.strides[0]


@inner_kernel
def _row(place: Any, i: int) -> Any:
    return place[0] + i * place[1], place[1]


@inner_kernel
def _find_terms(left: Any, height: int, depth: int, masks: np.ndarray) -> bool:
    """Note for each row which entries are not 0. It gives up as soon as it seems that too many are."""
    count, most = 0, int(DENSITY * depth)
    for i in range(0 if depth % LANES else height):
        masks[i] = simd.nonzero_mask((_row(left, i)[0], depth))
        count += simd.count_bits((masks[i],))
        if count > most * (i + 3):
            return False
    return not depth % LANES and count <= most * height


@typed_kernel("void(f4[:, :], f4[:, :], f4[::1], f4[:, :], f4[:, :])")
def matmul(a: np.ndarray, b: np.ndarray, bias: np.ndarray, gate: np.ndarray, out: np.ndarray) -> None:
    """``out = a @ b + bias``. ``a`` and ``b`` have any strides; the rows of ``out`` are contiguous.

    :param bias: Or an empty array.
    :param gate: Or one with no rows. ``out`` is 0 where this is 0 or less, as in a ReLU, for which it is ``out`` itself,
        and in a ReLU's backward pass. Its rows are whole vectors.
    """
    (n_rows, full_depth), n_columns = a.shape, b.shape[1]
    # The rows' masks, and then room for a copy of a block of each operand.
    masks = np.empty(ROWS + 8 + BLOCK // 2 * (BLOCK + (a.strides[1] != 4) * min(ROWS, n_rows)), np.int64)
    room = (address(masks) + 8 * ROWS + 63) & -64
    # Rows that lie further apart would evict one another from the cache.
    is_in_place = b.strides[1] == 4 and n_columns % LANES == 0 and b.strides[0] <= 4 * BLOCK
    for i in range(0, n_rows, ROWS):
        height = min(ROWS, n_rows - i)
        for k in range(0, full_depth, BLOCK):
            depth, left = min(BLOCK, full_depth - k), _place(a, i, k)
            if a.strides[1] != 4:
                simd.pack((*left, a.strides[1], height, depth, room + 4 * BLOCK * BLOCK))
                left = room + 4 * BLOCK * BLOCK, 4 * BLOCK
            is_sparse = n_columns >= BLOCK and _find_terms(left, height, depth, masks)
            for j in range(0, n_columns, BLOCK):
                width, right, to = min(BLOCK, n_columns - j), _place(b, k, j), _place(out, i, j)
                if not is_in_place:
                    simd.pack((*right, b.strides[1], depth, width, room))
                    right = room, 4 * BLOCK
                start = to if k else (address(bias) + 4 * j if len(bias) else address(_ZEROS), 0)
                shut = _place(gate, i, j) if len(gate) and k + depth == full_depth else (0, 0)
                skips = is_sparse and width == BLOCK and simd.are_finite((*right, depth))  # 0 times infinity is NaN.
                next_left = _place(a, i, k + BLOCK) if k + BLOCK < full_depth else _place(a, i + ROWS, 0)
                next_right = _place(b, k, j + BLOCK) if j + BLOCK < n_columns else _place(b, k + BLOCK, 0)
                n, pace = 0, -(-BLOCK // height)
                while n < height:
                    places, first = _row(left, n) + right + _row(start, n) + _row(shut, n) + _row(to, n), n
                    if skips:
                        simd.sparse_row((masks[n], *places))
                        n += 1
                    elif height - n >= TILE_ROWS and height - n != TILE_ROWS + 2:
                        simd.tall_strip((depth, width, *places))
                        n += TILE_ROWS
                    elif height - n >= 4:
                        simd.four_rows((depth, width, *places))
                        n += 4
                    else:
                        simd.one_row((depth, width, *places))
                        n += 1
                    if b.size > FAR:
                        simd.prefetch((next_right[0], max(b.strides), first * pace, min(n * pace, BLOCK)))
                    if a.size > FAR and a.strides[1] == 4 and j + BLOCK >= n_columns:
                        simd.prefetch((*next_left, first, n))
