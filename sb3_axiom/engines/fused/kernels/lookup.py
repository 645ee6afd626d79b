"""The product with a matrix that is nearly all zeros, such as one-hot inputs: a sum of a few rows of the other."""

import numpy as np

from sb3_axiom.engines.fused.kernels.simd import LANES, RARITY, address, contiguous, nonzero_mask
from sb3_axiom.native.jit import call_address, inner_kernel, typed_kernel


@inner_kernel
def _count(row: np.ndarray) -> int:
    count = 0
    for value in contiguous(row):
        count += value != 0
    return count


@inner_kernel
def _is_finite(x: np.ndarray) -> bool:
    rows, count = x if x.strides[1] == 4 else x.T, 0
    if rows.strides[1] != 4:
        return False
    for row in rows:
        for value in contiguous(row):
            count += abs(value) < np.float32(np.inf)
    return count == x.size


@inner_kernel
def _look_up(a: np.ndarray, b: np.ndarray, bias: np.ndarray, out: np.ndarray) -> bool:
    """As ``matmul``, to the bit, if ``a`` is sparse enough. Returns whether it was."""
    is_transposed = a.strides[1] != 4
    rows = a.T if is_transposed else a
    length = rows.shape[1]
    if rows.strides[1] != 4 or length < RARITY or _count(rows[0]) * RARITY > length:
        return False
    places, count = np.empty((a.size // RARITY + LANES, 2), np.int64), 0
    for n in range(len(rows)):
        for start in range(0, length, LANES):
            if start + LANES > length or nonzero_mask((address(rows) + n * rows.strides[0] + 4 * start, LANES)):
                for m in range(start, min(start + LANES, length)):
                    places[count, int(is_transposed)], places[count, 1 - int(is_transposed)] = n, m
                    count += rows[n, m] != 0
                if count > a.size // RARITY:
                    return False
    if not _is_finite(b):  # 0 times infinity is NaN.
        return False
    lines = out if out.strides[1] == 4 else out.T
    for line in lines:
        values = contiguous(line)
        for j in range(len(values)):
            values[j] = bias[j] if len(bias) else 0
    for n in range(count):
        i, k = places[n, 0], places[n, 1]
        for j in range(out.shape[1]):
            out[i, j] += a[i, k] * b[k, j]
    return True


@typed_kernel("i8(f4[:, :], f4[:, :], f4[::1], f4[:, :], f4[:, :], i8[::1])")
def look_up(
    a: np.ndarray, b: np.ndarray, bias: np.ndarray, gate: np.ndarray, out: np.ndarray, whole: np.ndarray
) -> int:
    """As ``matmul``. Where neither operand is sparse enough, it calls that, whose entry is ``whole``."""
    if not (_look_up(a, b, bias, out) or (not len(bias) and _look_up(b.T, a.T, bias, out.T))):
        return call_address(whole[0], (whole[1], 0))
    for i in range(len(gate)):
        gates, values = contiguous(gate[i]), contiguous(out[i])
        for j in range(len(values)):
            values[j] = 0 if gates[j] <= 0 else values[j]
    return 0
