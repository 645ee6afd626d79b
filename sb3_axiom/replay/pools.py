"""What holds one leaf of every stored observation, by row."""

import math

import numpy as np

from sb3_axiom.spaces import Arrays, Leaf
from sb3_axiom.spaces.leaves import channels_last


class Pool:
    """Values in the leaf's own dtype. Memory is taken at the first write.

    :param expected_rows: How many rows to make room for; more are added when needed.
    """

    def __init__(self, leaf: Leaf, expected_rows: int) -> None:
        self.expected_rows = expected_rows
        self.expected_bytes = expected_rows * leaf.size * leaf.dtype.itemsize
        self.values = np.zeros((0, *leaf.shape), leaf.dtype)

    def write(self, rows: np.ndarray, values: np.ndarray, n_rows: int) -> None:
        """:param n_rows: A bound on every row in use, these included."""
        if n_rows > len(self.values):
            grown = np.zeros((max(self.expected_rows, n_rows + n_rows // 8), *self.values.shape[1:]), self.values.dtype)
            grown[: len(self.values)] = self.values
            self.values = grown
        if len(rows) == 1:  # Several times as quick as indexing with an array.
            self.values[rows.item()] = values[0]
        else:
            self.values[rows] = values

    def read(self, rows: np.ndarray) -> np.ndarray:
        return self.values.take(rows, axis=0)

    def read_into(self, rows: np.ndarray, out: np.ndarray) -> None:
        if out.dtype == self.values.dtype:
            self.values.take(rows, 0, out, "clip")  # With any other mode, NumPy goes through a copy.
        else:
            out[...] = self.read(rows)

    def state_dict(self, n_rows: int) -> Arrays:
        return {"values": self.values[:n_rows]}

    def load_state_dict(self, state: Arrays) -> None:
        self.values = state["values"]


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

    @staticmethod
    def frame_axis(leaf: Leaf) -> int:
        return 2 if len(leaf.shape) == 3 and channels_last(leaf.shape) else 0

    def _shared(self, frame: bytes) -> bytes:
        return self._recent.setdefault(frame := self._older.get(frame, frame), frame)

    def write(self, rows: np.ndarray, values: np.ndarray, n_rows: int) -> None:
        if len(self._recent) >= self.N_RECENT:
            self._older, self._recent = self._recent, {}
        stacks = np.moveaxis(values.astype(np.uint8, copy=False), self.axis + 1, 1)
        references = [[self._shared(frame.tobytes()) for frame in stack] for stack in stacks]
        super().write(rows, np.array(references, object), n_rows)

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


def make_pool(leaf: Leaf, expected_rows: int) -> Pool:
    is_image = leaf.dtype == np.uint8 and len(leaf.shape) >= 3
    is_large = is_image and leaf.size >= 1024 * leaf.shape[FramePool.frame_axis(leaf)]
    return (FramePool if is_large else Pool)(leaf, expected_rows)
