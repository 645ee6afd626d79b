"""A storage, and the distribution that its slots are drawn from."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from sb3_axiom.native.calls import Call, Step
from sb3_axiom.native.jit import kernel
from sb3_axiom.replay.batch import Drawn, Rows
from sb3_axiom.replay.storage import ADDED, ROW, Arrival, Storage, walk
from sb3_axiom.replay.sum_tree import MAX, SumTree, draw_strata, set_leaves
from sb3_axiom.spaces import Arrays

# The entries of `Drawn.settings`. Those from N_STEPS to LIMIT are a `WindowRule`.
N_STEPS, GAMMA, SCALE, LIMIT, BETA, DEMO_FRACTION, FACTOR = range(7)

_NO_TREE = np.zeros((0, 2))


class Sampler:
    """Its steps work on whatever their arrays hold by then, and hold for one ``version`` of the storage.

    :param prioritised: Draw in proportion to priority, and not uniformly.
    """

    def __init__(self, storage: Storage, prioritised: bool) -> None:
        self.storage = storage
        self.tree = SumTree(storage.capacity) if prioritised else None
        #: How many of the transitions ever added the model's scaling has taken in.
        self.n_measured = 0

    @property
    def state(self) -> tuple[np.ndarray, np.ndarray, int]:
        """What the kernels here know a sampler by."""
        return self.tree.nodes if self.tree else _NO_TREE, self.storage.counts, self.storage.capacity

    @property
    def mass(self) -> float:
        """The sum of the priorities, each being 1 where draws are uniform."""
        return self.tree.total if self.tree else self.storage.size

    def adding(self, arrival: Arrival, is_log: bool = False) -> list[Step]:
        """New transitions get the largest priority that there is."""
        steps, slots = self.storage.adding(arrival, is_log), arrival.slots
        return [*steps, Call(_give_maximum, self.tree.nodes, slots, np.empty(len(slots)))] if self.tree else steps

    def drawing(self, drawn: Drawn, span: np.ndarray, rng: np.random.Generator, prices: np.ndarray) -> Step:
        """Fills the rows from ``span[0]`` to ``span[1]``, but for their observations."""
        storage = self.storage
        return Call(
            _draw, *self.state, storage.links, storage.rewards, storage.amounts, prices, storage.actions, storage.infos,
            rng, span, drawn.settings, drawn.uniform, drawn.slots, drawn.pool_rows, drawn.numbers, drawn.is_trap,
            drawn.choices, drawn.parameters, drawn.infos, drawn.extras,
        )  # fmt: skip

    def prioritising(self, rows: Rows, priorities: np.ndarray, holds_demos: bool) -> Step:
        """For its own part of a batch."""
        refuse = partial(_refuse_rows, rows)
        return Call(_set_part, *self.state, rows.slots, priorities, rows.is_demo, int(holds_demos), on_failure=refuse)

    def unmeasured(self, everything: bool, chunk: int) -> Iterator[tuple[Arrays, np.ndarray]]:
        """The observations and rewards that were added since the last call, or all of them, so many at a time."""
        storage = self.storage
        slots = storage.newest(storage.n_added - (0 if everything else self.n_measured))
        self.n_measured = storage.n_added
        for start in range(0, len(slots), chunk):
            part = slots[start : start + chunk]
            yield storage.observations(storage.links[part, ROW]), storage.rewards[part]

    def state_dict(self) -> dict[str, Any]:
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


def _refuse_rows(rows: Rows) -> None:
    raise ValueError(
        f"these rows are not of a batch of this replay buffer, with its demonstrations first: {rows.slots}"
    )


@kernel
def _draw(
    nodes: np.ndarray, counts: np.ndarray, capacity: int, links: np.ndarray, rewards: np.ndarray, amounts: np.ndarray,
    prices: np.ndarray, actions: np.ndarray, infos: np.ndarray,
    rng: np.random.Generator, span: np.ndarray, settings: np.ndarray, uniform: np.ndarray,
    slots: np.ndarray, pool_rows: np.ndarray, numbers: np.ndarray, is_trap: np.ndarray,
    choices: np.ndarray, parameters: np.ndarray, drawn_infos: np.ndarray, extras: np.ndarray,
) -> None:  # fmt: skip
    start, stop = span[0], span[1]
    for i in range(start, stop):
        uniform[i] = rng.random()
        slots[i], numbers[3, i] = int(uniform[i] * min(counts[ADDED], capacity)), 1
    if len(nodes):
        draw_strata(nodes, uniform[start:stop], settings[BETA], slots[start:stop], numbers[3, start:stop])
    window = int(settings[N_STEPS]), settings[GAMMA], settings[SCALE], settings[LIMIT]
    walk(links, rewards, amounts, prices, slots, start, stop, window, pool_rows, numbers, is_trap)
    n_branches = choices.shape[1]
    for i in range(start, stop):
        for j in range(n_branches):
            choices[i, j] = actions[slots[i], j]
        for j in range(parameters.shape[1]):
            parameters[i, j] = actions[slots[i], n_branches + j]
        for j in range(len(extras)):
            extras[j, i] = drawn_infos[j, i] = infos[slots[i], j]


@kernel
def _give_maximum(nodes: np.ndarray, slots: np.ndarray, priorities: np.ndarray) -> None:
    for i in range(len(slots)):
        priorities[i] = nodes[1, MAX] if nodes[1, MAX] > 0 else 1.0
    set_leaves(nodes, slots, priorities)


@kernel
def _set_part(
    nodes: np.ndarray, counts: np.ndarray, capacity: int, slots: np.ndarray, priorities: np.ndarray, is_demo: np.ndarray,
    of_demos: int,
) -> bool:  # fmt: skip
    n_demo = 0
    for flag in is_demo:
        n_demo += flag
    start, stop = (0, n_demo) if of_demos else (n_demo, len(slots))
    for i in range(start, stop):  # The rows may be the user's.
        if is_demo[i] != of_demos or not 0 <= slots[i] < min(counts[ADDED], capacity):
            return True
    set_leaves(nodes, slots[start:stop], priorities[start:stop])
    return False
