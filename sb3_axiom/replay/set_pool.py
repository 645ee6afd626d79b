"""The pool for a padded set of rows, whose padding costs no more than one row."""

import math
from functools import partial

import numpy as np

from sb3_axiom.native.calls import Call, Step
from sb3_axiom.native.jit import kernel
from sb3_axiom.replay.pools import NOWHERE, Pool, as_table
from sb3_axiom.spaces import Arrays, Leaf

#: For so many new runs at the least, since the steps that hold its arrays are made again each time that it is used up.
_LEAST_ROOM = 2**15


class SetPool(Pool):
    """Run-length encoded: each run is one of the set's rows, and how often it repeats. So nothing is lost, whatever pads it.

    ``values`` has each observation's first run and its number of runs. New runs go to the end, and those of overwritten
    observations are dropped when the room is used up.
    """

    def __init__(self, leaf: Leaf, expected_rows: int) -> None:
        self.shape, self.expected_rows = leaf.shape, expected_rows
        self.values = np.zeros((0, 2), np.int64)
        self.runs, self.repeats = np.zeros((0, math.prod(leaf.shape[1:])), leaf.dtype), np.zeros(0, np.int32)
        self.expected_bytes = expected_rows * (16 + 2 * (4 + self.runs.shape[1] * leaf.dtype.itemsize))
        self._end = np.zeros(1, np.int64)

    def reserve(self, n_used: int, n_new: int) -> bool:
        """Have room for so many new observations. Returns whether that has replaced an array."""
        needed = n_new * self.shape[0]
        if self._end.item() + needed <= len(self.runs):
            return False
        kept = self.state_dict(n_used)
        count = len(kept["runs"])
        size = count + count // 2 + max(2 * needed, _LEAST_ROOM)
        runs, repeats = np.zeros((size, self.runs.shape[1]), self.runs.dtype), np.zeros(size, np.int32)
        values = np.zeros(self.values.shape, np.int64)
        runs[:count], repeats[:count], values[:n_used] = kept["runs"], kept["repeats"], kept["index"]
        vars(self).update(runs=runs, repeats=repeats, values=values, _end=np.array([count]))  # At once, for Ctrl-C.
        return True

    def _as_bytes(self, values: np.ndarray) -> tuple[np.ndarray, ...]:
        return self.values, self.runs.view(np.uint8), self.repeats, as_table(values, 2).view(np.uint8)

    def writing(self, rows: np.ndarray, values: np.ndarray) -> Step:
        return Call(_encode, *self._as_bytes(values), rows, self._end)

    def comparing(self, lanes: np.ndarray, own_lanes: np.ndarray, values: np.ndarray, differs: np.ndarray) -> Step:
        return Call(_compare, *self._as_bytes(values), lanes, own_lanes, differs)

    def read(self, rows: np.ndarray) -> np.ndarray:
        out = np.zeros((1, rows.size, *self.shape), self.runs.dtype)
        self.reading(rows.astype(np.int64).reshape(1, -1), out, np.array([0, rows.size]))()
        return out.reshape(*rows.shape, *self.shape)

    def reading(self, rows: np.ndarray, out: np.ndarray, span: np.ndarray) -> Step:
        runs, table = self.runs, as_table(out, 3)
        if runs.dtype == out.dtype:  # As the widest words that fit, of which numba has all.
            words = f"u{math.gcd(runs.shape[1] * runs.itemsize, 8)}"
            runs, table = runs.view(words), table.view(words)
        elif runs.dtype == np.float16:
            return partial(self._read_into, rows, out, span)
        return Call(_decode, self.values, runs, self.repeats, rows, table, span)

    def state_dict(self, n_rows: int) -> Arrays:
        starts, lengths = self.values[:n_rows].T
        firsts = np.cumsum(lengths) - lengths
        kept = np.repeat(starts - firsts, lengths) + np.arange(lengths.sum())
        return {"runs": self.runs[kept], "repeats": self.repeats[kept], "index": np.stack([firsts, lengths], axis=1)}

    def load_state_dict(self, state: Arrays) -> None:
        self.runs, self.repeats, self.values = (
            np.require(state[x], None, ["C", "W"]) for x in ("runs", "repeats", "index")
        )
        self._end = np.array([len(self.runs)])


@kernel
def _is_same(first: np.ndarray, second: np.ndarray) -> bool:
    bits = np.uint8(0)
    for j in range(len(first)):
        bits = np.uint8(bits | (first[j] ^ second[j]))
    return bits == 0


@kernel
def _encode(
    index: np.ndarray, runs: np.ndarray, repeats: np.ndarray, values: np.ndarray, rows: np.ndarray, end: np.ndarray
) -> None:
    for i in range(len(rows)):
        if rows[i] != NOWHERE:
            start = end[0]
            for n in range(values.shape[1]):
                if n and _is_same(values[i, n], values[i, n - 1]):
                    repeats[end[0] - 1] += 1
                    continue
                for j in range(values.shape[2]):
                    runs[end[0], j] = values[i, n, j]
                repeats[end[0]] = 1
                end[0] += 1
            index[rows[i], 0], index[rows[i], 1] = start, end[0] - start


@kernel
def _compare(
    index: np.ndarray, runs: np.ndarray, repeats: np.ndarray, values: np.ndarray, lanes: np.ndarray,
    own_lanes: np.ndarray, differs: np.ndarray,
) -> None:  # fmt: skip
    for i in range(len(own_lanes)):
        row, n = lanes[own_lanes[i], 0], 0
        if row >= 0:
            for run in range(index[row, 0], index[row, 0] + index[row, 1]):
                for _ in range(repeats[run]):
                    differs[i] |= not _is_same(runs[run], values[i, n])
                    n += 1


@kernel
def _decode(
    index: np.ndarray, runs: np.ndarray, repeats: np.ndarray, rows: np.ndarray, out: np.ndarray, span: np.ndarray
) -> None:
    for end in range(len(rows)):
        for i in range(span[0], span[1]):
            row, n = rows[end, i], 0
            for run in range(index[row, 0], index[row, 0] + index[row, 1]):
                for _ in range(repeats[run]):
                    for j in range(runs.shape[1]):
                        out[end, i, n, j] = runs[run, j]
                    n += 1
