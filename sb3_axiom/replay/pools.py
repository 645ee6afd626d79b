"""What holds one leaf of every stored observation, by row."""

import math
from functools import partial
from itertools import chain, repeat

import numpy as np

from sb3_axiom.native.calls import Call, Step
from sb3_axiom.native.jit import kernel
from sb3_axiom.runtime.spaces.leaves import channels_last
from sb3_axiom.spaces import Arrays, Leaf

#: In place of a row: this value is not to be written.
NOWHERE = -1


class Pool:
    """Values in the leaf's own dtype.

    :param expected_rows: How many rows to make room for; more are added when needed.
    """

    def __init__(self, leaf: Leaf, expected_rows: int) -> None:
        self.expected_rows = expected_rows
        self.expected_bytes = expected_rows * leaf.size * leaf.dtype.itemsize
        self.values = np.zeros((0, *leaf.shape), leaf.dtype)

    def grow(self, n_rows: int, n_used: int) -> None:
        """Have at least so many rows, and keep the first ``n_used``."""
        grown = np.zeros((max(self.expected_rows, n_rows + n_rows // 8), *self.values.shape[1:]), self.values.dtype)
        grown[:n_used] = self.values[:n_used]
        self.values = grown

    def writing(self, rows: np.ndarray, values: np.ndarray) -> Step:
        """The step that puts whatever ``values`` holds by then into those rows. It holds until the pool grows."""
        return Call(_put, as_table(self.values).view(np.uint8), rows, as_table(values).view(np.uint8))

    def comparing(self, lanes: np.ndarray, own_lanes: np.ndarray, values: np.ndarray, differs: np.ndarray) -> Step:
        """The step before ``writing``: it sets ``differs`` where a value is not that of the row its lane has reached."""
        pool, table = (as_table(x).view(np.uint8) for x in (self.values, values))
        return Call(_compare, pool, lanes, own_lanes, table, differs)

    def read(self, rows: np.ndarray) -> np.ndarray:
        return self.values.take(rows, axis=0)

    def reading(self, rows: np.ndarray, out: np.ndarray, span: np.ndarray) -> Step:
        """As ``writing``, for ``out[:, start:stop] = read(rows[:, start:stop])`` with ``start, stop = span``."""
        values, table = as_table(self.values), as_table(out, 2)
        if values.dtype == out.dtype:
            return Call(_take, values.view(np.uint8), rows, table.view(np.uint8), span)
        if values.dtype == np.float16:  # numba has none.
            return partial(self._read_into, rows, out, span)
        return Call(_take, values, rows, table, span)

    def _read_into(self, rows: np.ndarray, out: np.ndarray, span: np.ndarray) -> None:
        out[:, slice(*span)] = self.read(rows[:, slice(*span)])

    def state_dict(self, n_rows: int) -> Arrays:
        return {"values": self.values[:n_rows]}

    def load_state_dict(self, state: Arrays) -> None:
        self.values = np.require(state["values"], requirements=["C", "W"])


class FramePool(Pool):
    """Images as their channels, each of which is kept once however many recent images have it.

    That stores a stack of frames at the cost of one, whichever wrapper stacked them. A row holds references to ``bytes``
    objects, so a frame is freed with the last row that has it.
    """

    #: How many recent frames are remembered, at the least, to be recognised when they come again.
    N_RECENT = 256

    def __init__(self, leaf: Leaf, expected_rows: int) -> None:
        self.axis = self.frame_axis(leaf)
        self.frame_shape = tuple(np.delete(leaf.shape, self.axis).tolist())
        n_frames = leaf.shape[self.axis]
        # The least that can be new in each step: one frame, or the three colours of one.
        n_new = 3 if len(leaf.shape) == 3 and n_frames % 3 == 0 else 1
        self.expected_rows = expected_rows
        self.expected_bytes = expected_rows * (n_new * math.prod(self.frame_shape) + 8 * n_frames)
        self.values = np.zeros((0, n_frames), object)
        self._recent: dict[bytes, bytes] = {}
        self._older: dict[bytes, bytes] = {}
        #: For each step that is being added, the frames that its episode had reached.
        self._reached: list[list[bytes]] = []

    @staticmethod
    def frame_axis(leaf: Leaf) -> int:
        return 2 if len(leaf.shape) == 3 and channels_last(leaf.shape) else 0

    def _shared(self, frame: bytes, likely: list[bytes]) -> bytes:
        for known in likely:  # Comparing is far quicker than hashing.
            if known == frame:
                return known
        return self._recent.setdefault(frame := self._older.get(frame, frame), frame)

    def writing(self, rows: np.ndarray, values: np.ndarray) -> Step:
        return partial(self._write, rows, np.moveaxis(values, self.axis + 1, 1))

    def _write(self, rows: np.ndarray, stacks: np.ndarray) -> None:
        if len(self._recent) >= self.N_RECENT:
            self._older, self._recent = self._recent, {}
        likely = chain(self._reached, repeat([]))  # A log's steps are compared with none.
        for row, stack, reached in zip(rows.tolist(), stacks, likely, strict=False):
            if row != NOWHERE:
                self.values[row] = np.array([self._shared(frame.tobytes(), reached) for frame in stack], object)

    def comparing(self, lanes: np.ndarray, own_lanes: np.ndarray, values: np.ndarray, differs: np.ndarray) -> Step:
        return partial(self._compare, lanes, own_lanes, np.moveaxis(values, self.axis + 1, 1), differs)

    def _compare(self, lanes: np.ndarray, own_lanes: np.ndarray, stacks: np.ndarray, differs: np.ndarray) -> None:
        rows = [lanes.item(lane, 0) for lane in own_lanes.tolist()]
        self._reached = [self.values[row].tolist() if row >= 0 else [] for row in rows]
        for index, reached in enumerate(self._reached):
            if reached and reached != [frame.tobytes() for frame in stacks[index]]:
                differs[index] = True

    def reading(self, rows: np.ndarray, out: np.ndarray, span: np.ndarray) -> Step:
        return partial(self._read_into, rows, out, span)

    def read(self, rows: np.ndarray) -> np.ndarray:
        references = super().read(rows)
        frames = np.frombuffer(bytearray().join(references.flat), np.uint8)
        return np.moveaxis(frames.reshape(*references.shape, *self.frame_shape), rows.ndim, rows.ndim + self.axis)

    def state_dict(self, n_rows: int) -> Arrays:
        numbers: dict[bytes, int] = {}
        blank = bytes(math.prod(self.frame_shape))  # For a row that was reserved, and never written.
        index = [numbers.setdefault(frame or blank, len(numbers)) for frame in self.values[:n_rows].flat]
        frames = np.frombuffer(bytearray().join(numbers), np.uint8).reshape(-1, *self.frame_shape)
        return {"frames": frames, "index": np.array(index, np.int64).reshape(-1, self.values.shape[1])}

    def load_state_dict(self, state: Arrays) -> None:
        self.values = np.array([frame.tobytes() for frame in state["frames"]], object)[state["index"]]


def as_table(values: np.ndarray, n_axes: int = 1) -> np.ndarray:
    """A view with the axes of one observation as one."""
    return values.reshape(*values.shape[:n_axes], math.prod(values.shape[n_axes:]))


@kernel
def _put(pool: np.ndarray, rows: np.ndarray, values: np.ndarray) -> None:
    for i in range(len(rows)):
        if rows[i] != NOWHERE:
            source, target = values[i], pool[rows[i]]
            for j in range(len(source)):
                target[j] = source[j]


@kernel
def _compare(
    pool: np.ndarray, lanes: np.ndarray, own_lanes: np.ndarray, values: np.ndarray, differs: np.ndarray
) -> None:
    for i in range(len(own_lanes)):
        if lanes[own_lanes[i], 0] >= 0:
            stored, given, bits = pool[lanes[own_lanes[i], 0]], values[i], np.uint8(0)
            for j in range(len(given)):
                bits = np.uint8(bits | (stored[j] ^ given[j]))
            differs[i] |= bits != 0


@kernel
def _take(pool: np.ndarray, rows: np.ndarray, out: np.ndarray, span: np.ndarray) -> None:
    for end in range(2):
        for i in range(span[0], span[1]):
            source, target = pool[rows[end, i]], out[end, i]
            for j in range(len(source)):
                target[j] = source[j]
