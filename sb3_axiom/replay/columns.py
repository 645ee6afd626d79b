"""The arrays that hold one leaf of every stored observation."""

import numpy as np

from sb3_axiom.spaces import Arrays, Leaf


class Column:
    """One leaf's values by row, in the leaf's own dtype. Memory is taken at the first write.

    :param expected_rows: How many rows to make room for; more are added when needed.
    """

    def __init__(self, leaf: Leaf, expected_rows: int) -> None:
        self.expected_rows = expected_rows
        self.values = np.zeros((0, *leaf.shape), leaf.dtype)

    @property
    def expected_bytes(self) -> int:
        return self.expected_rows * self.values.itemsize * int(np.prod(self.values.shape[1:]))

    def write(self, rows: np.ndarray, values: np.ndarray, n_rows: int) -> None:
        """:param n_rows: A bound on every row in use, these included."""
        if n_rows > len(self.values):
            grown = np.zeros((max(self.expected_rows, n_rows + n_rows // 8), *self.values.shape[1:]), self.values.dtype)
            grown[: len(self.values)] = self.values
            self.values = grown
        self.values[rows] = values

    def read(self, rows: np.ndarray) -> np.ndarray:
        return self.values.take(rows, axis=0)

    def state_dict(self, n_rows: int) -> Arrays:
        return {"values": self.values[:n_rows]}

    def load_state_dict(self, state: Arrays) -> None:
        self.values = state["values"]
