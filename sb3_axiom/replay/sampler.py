"""A storage, and the distribution that its slots are drawn from."""

import math
from typing import Any

import numpy as np

from sb3_axiom.jit import kernel
from sb3_axiom.replay.batch import Drawn
from sb3_axiom.replay.storage import ADDED, Storage, WindowRule, walk
from sb3_axiom.replay.sum_tree import SumTree, draw_strata

_NO_TREE = np.zeros((0, 2))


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

    def draw(self, drawn: Drawn, start: int, stop: int, beta: float, window: WindowRule) -> None:
        """Fill some rows of a draw from its uniform numbers, but for their observations."""
        storage, nodes = self.storage, _NO_TREE
        if self.tree:
            self._settle()
            nodes = self.tree.nodes
        _draw(
            nodes, storage.counts, storage.links, storage.rewards, storage.actions, drawn.uniform, start, stop, beta, window,
            drawn.slots, drawn.pool_rows, drawn.numbers, drawn.is_trap, drawn.choices, drawn.parameters,
        )  # fmt: skip
        for column, key in enumerate(drawn.infos):
            drawn.extras[key][start:stop] = drawn.infos[key][start:stop] = storage.infos[
                drawn.slots[start:stop], column
            ]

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
def _draw(
    nodes: np.ndarray, counts: np.ndarray, links: np.ndarray, rewards: np.ndarray, actions: np.ndarray,
    uniform: np.ndarray, start: int, stop: int, beta: float, window: WindowRule,
    slots: np.ndarray, pool_rows: np.ndarray, numbers: np.ndarray, is_trap: np.ndarray,
    choices: np.ndarray, parameters: np.ndarray,
) -> None:  # fmt: skip
    if len(nodes):
        draw_strata(nodes, uniform[start:stop], beta, slots[start:stop], numbers[3, start:stop])
    else:
        for i in range(start, stop):
            slots[i], numbers[3, i] = int(uniform[i] * min(counts[ADDED], len(links))), 1
    walk(links, rewards, slots, start, stop, window, pool_rows, numbers, is_trap)
    n_branches = choices.shape[1]
    for i in range(start, stop):
        for j in range(n_branches):
            choices[i, j] = actions[slots[i], j]
        for j in range(parameters.shape[1]):
            parameters[i, j] = actions[slots[i], n_branches + j]
