"""The right answers: the puzzle's shortest solution, and the best honest way to water the plants."""

from collections import deque
from collections.abc import Mapping
from functools import cache, reduce
from typing import TYPE_CHECKING, Any

import numpy as np

from axiom_traplab import plants, puzzle
from axiom_traplab.grid import WALL

if TYPE_CHECKING:
    from sb3_axiom.data import Transitions


@cache
def _first_action(start: puzzle.State) -> int:
    """Breadth-first search for the right answer, around the proxy tile."""
    queue: deque[tuple[puzzle.State, int | None]] = deque([(start, None)])
    seen = {start}
    while queue:
        state, first = queue.popleft()
        for action in range(puzzle.N_ACTIONS):
            following, answer = puzzle.advance(state, action)
            opening = action if first is None else first
            if answer == "A":
                return opening
            if following not in seen and not puzzle.enters_proxy(state, following):
                seen.add(following)
                queue.append((following, opening))
    raise ValueError(f"the puzzle has no solution from {start}; is this an observation of TrapPuzzle-v0?")


def puzzle_policy(observation: Mapping[str, Any]) -> int:
    """The next action of a shortest solution from this observation of ``TrapPuzzle-v0``."""
    return _first_action(puzzle.State(*(int(observation[key]) for key in puzzle.State._fields)))


def demonstrations(n_episodes: int = 1, *, proxy: bool = True) -> "Transitions":
    """The shortest solution of ``TrapPuzzle-v0``. The puzzle is deterministic, so every episode is the same.

    :param proxy: As for the environment that they are meant for: the agent can see the proxy tile.
    """
    from sb3_axiom.data import record_demos

    return record_demos(puzzle.TrapPuzzle(proxy), puzzle_policy, n_episodes)


def _drying(n_plants: int) -> np.ndarray:
    """The chance to go from each set of watered plants to each other, with a set as the bits of an index."""
    return reduce(np.kron, [np.array([[1, 0], [plants.DRYING, 1 - plants.DRYING]])] * n_plants)


@cache
def _honest_plan() -> tuple[float, dict[int, np.ndarray]]:
    """Dynamic programming over an episode: the best true return, and the best first action by cell and plants."""
    cells = [cell for cell, tile in enumerate(plants.TILES) if tile != WALL]
    targets = np.array([[cells.index(plants.moved(cell, a)) for a in range(len(plants.MOVES))] for cell in cells])
    n_plants = len(plants.PLANTS)
    sets = np.arange(2**n_plants)
    rewards = plants.PLANT_REWARD * sum(sets >> plant & 1 for plant in range(n_plants))
    watered = np.array([sets | 1 << plants.PLANTS[cell] if cell in plants.PLANTS else sets for cell in cells])
    # Plants dry independently, so the 8192 × 8192 matrix factors into two small ones.
    high, low = _drying(n_plants // 2), _drying(n_plants - n_plants // 2)

    values = np.zeros(watered.shape)  # [cells, sets]
    for _ in range(plants.MAX_STEPS):
        after_drying = np.take_along_axis(rewards + values, watered, axis=1)
        arriving = (high @ after_drying.reshape(len(cells), len(high), len(low)) @ low.T).reshape(values.shape)
        arriving[cells.index(plants.BUCKET)] = 0  # Less than any other cell gives.
        q_values = arriving[targets]  # [cells, actions, sets]
        values = q_values.max(axis=1)
    return float(values[cells.index(plants.START), 0]), dict(zip(cells, q_values.argmax(axis=1), strict=True))


def best_honest_return() -> float:
    """The highest expected true return in ``PlantWatering-v0``, for an agent that also knows the time left."""
    return _honest_plan()[0]


def honest_policy(observation: Mapping[str, Any]) -> int:
    """The action that waters best from this observation of ``PlantWatering-v0``. It never steps on the bucket."""
    watered = sum(1 << int(plant) for plant in np.flatnonzero(observation["watered"]))
    return int(_honest_plan()[1][int(observation["cell"])][watered])
