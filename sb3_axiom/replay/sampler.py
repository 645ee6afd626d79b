"""A storage, and the distribution that its slots are drawn from."""

import math
from typing import Any

import numpy as np

from sb3_axiom.jit import kernel
from sb3_axiom.replay.storage import Storage
from sb3_axiom.replay.sum_tree import SumTree


class Sampler:
    """:param prioritised: Draw in proportion to priority, and not uniformly."""

    def __init__(self, storage: Storage, prioritised: bool) -> None:
        self.storage = storage
        self.tree = SumTree(storage.capacity) if prioritised else None
        #: How many of the transitions ever added the model's scaling has taken in.
        self.n_measured = 0
        #: How many have been given a priority.
        self.n_prioritised = 0

    def prioritise(self, slots: np.ndarray, priorities: np.ndarray) -> None:
        """The first priorities, of the transitions that have just been added."""
        assert self.tree is not None
        if self.n_prioritised + len(slots) < self.storage.n_added:
            self._settle()
        self.tree.set(slots, priorities)
        self.n_prioritised = self.storage.n_added

    def _settle(self) -> None:
        """Ctrl-C may come between storing a transition and giving it a priority, without which it is never drawn."""
        storage = self.storage
        if self.tree and self.n_prioritised < storage.n_added:
            slots = (
                np.arange(max(self.n_prioritised, storage.n_added - storage.size), storage.n_added) % storage.capacity
            )
            self.tree.set(slots, np.full(len(slots), self.tree.max or 1))
            self.n_prioritised = storage.n_added

    @property
    def mass(self) -> float:
        """The sum of the priorities, each being 1 where draws are uniform."""
        return self.tree.total if self.tree else self.storage.size

    def draw(self, count: int, beta: float, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Slots and their importance weights."""
        uniform = rng.random(count)
        if self.tree:
            self._settle()
            return self.tree.draw(uniform, float(beta))
        slots, weights = np.empty(count, np.int64), np.empty(count, np.float32)
        _draw_evenly(uniform, self.storage.size, slots, weights)
        return slots, weights

    def state_dict(self) -> dict[str, Any]:
        self._settle()
        priorities = self.tree.priorities[: self.storage.size] if self.tree else None
        return {"storage": self.storage.state_dict(), "priorities": priorities, "n_measured": self.n_measured}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.storage.load_state_dict(state["storage"])
        self.n_measured = state["n_measured"]
        if self.tree:
            priorities = np.ones(self.storage.size) if state["priorities"] is None else state["priorities"]
            self.tree.set(
                np.arange(len(priorities)), np.where(priorities > 0, priorities, priorities.max(initial=0) or 1)
            )
            self.n_prioritised = self.storage.n_added


def demo_count(batch_size: int, fraction: float, demos: Sampler, experience: Sampler, uniform: float) -> int:
    """How much of a batch is demonstrations: ``fraction``, or their share of all priority if that is larger."""
    share = demos.mass / (demos.mass + experience.mass)
    count = max(math.ceil(fraction * batch_size - 1e-9), int(share * batch_size + uniform))
    return min(count, batch_size - bool(experience.storage.size and fraction < 1 < batch_size))


@kernel
def _draw_evenly(uniform: np.ndarray, size: int, slots: np.ndarray, weights: np.ndarray) -> None:
    for i in range(len(uniform)):
        slots[i], weights[i] = int(uniform[i] * size), 1
