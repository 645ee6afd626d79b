"""A storage, and the distribution that its slots are drawn from."""

from typing import Any

import numpy as np

from sb3_axiom.jit import kernel
from sb3_axiom.replay.storage import Storage
from sb3_axiom.replay.sum_tree import SumTree


class Store:
    """:param prioritised: Draw in proportion to priority, and not uniformly."""

    def __init__(self, storage: Storage, prioritised: bool) -> None:
        self.storage = storage
        self.tree = SumTree(storage.capacity) if prioritised else None
        #: How many of the transitions ever added the model's scaling has taken in.
        self.n_measured = 0

    @property
    def mass(self) -> float:
        """The sum of the priorities, each being 1 where draws are uniform."""
        return self.tree.total if self.tree else self.storage.size

    def draw(self, count: int, beta: float, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Slots and their importance weights."""
        uniform = rng.random(count)
        if self.tree:
            return self.tree.draw(uniform, float(beta))
        slots, weights = np.empty(count, np.int64), np.empty(count, np.float32)
        _draw_evenly(uniform, self.storage.size, slots, weights)
        return slots, weights

    def state_dict(self) -> dict[str, Any]:
        priorities = self.tree.priorities[: self.storage.size] if self.tree else None
        return {"storage": self.storage.state_dict(), "priorities": priorities, "n_measured": self.n_measured}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.storage.load_state_dict(state["storage"])
        self.n_measured = state["n_measured"]
        if self.tree:
            priorities = np.ones(self.storage.size) if state["priorities"] is None else state["priorities"]
            slots = np.flatnonzero(priorities)
            self.tree.set(slots, priorities[slots])


@kernel
def _draw_evenly(uniform: np.ndarray, size: int, slots: np.ndarray, weights: np.ndarray) -> None:
    for i in range(len(uniform)):
        slots[i], weights[i] = int(uniform[i] * size), 1
