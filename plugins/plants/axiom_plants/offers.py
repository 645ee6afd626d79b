"""Choosing among offers: a courier's next delivery, and the next item for a knapsack."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

Observation = dict[str, np.ndarray]


class Courier(gym.Env):
    """A shift of 480 minutes. An offer is its pay, its minutes, and how far from the town's centre it ends, from 0 to 1.

    Offers are rarer far from the centre. With none the action is -1, and the courier waits for 15 minutes. A delivery that
    ends after the shift is not paid.

    :param busy: The mean number of offers at the centre.
    """

    SHIFT, WAIT = 480, 15

    def __init__(self, busy: int = 6) -> None:
        self.busy, self.most = busy, 2 * busy
        offer = spaces.Box(0, np.array([40, 40, 1], np.float32))
        self.observation_space = spaces.Dict(
            offers=spaces.Sequence(offer, stack=True), minutes_left=spaces.Box(0, self.SHIFT, (1,))
        )
        self.action_space = spaces.Discrete(self.most)

    def _observe(self) -> Observation:
        rng = self.np_random
        count = min(rng.poisson(self.busy * (1 - 0.9 * self.distance)), self.most)
        minutes = rng.uniform(10, 40, count)
        self.offers = np.column_stack([minutes * rng.uniform(0.2, 1, count), minutes, rng.random(count)])
        return {"offers": self.offers.astype(np.float32), "minutes_left": np.array([max(self.left, 0)], np.float32)}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Observation, dict]:
        super().reset(seed=seed)
        self.left, self.distance = float(self.SHIFT), 0.0
        return self._observe(), {}

    def step(self, action: int) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        pay, minutes, self.distance = (0, self.WAIT, self.distance) if action == -1 else self.offers[action]
        self.left -= minutes
        return self._observe(), float(pay * (self.left >= 0)), bool(self.left <= 0), False, {}


def best_rate(observation: Observation) -> int:
    """The highest pay for its minutes, among the offers that end within the shift."""
    pay, minutes, _ = observation["offers"].T
    return int(np.argmax(pay / minutes * (minutes <= observation["minutes_left"]))) if len(pay) else -1


class Knapsack(gym.Env):
    """Pack items of [value, size] until none fits. The room is a quarter of their sizes, and a large item is worth more."""

    def __init__(self, n_items: int = 20) -> None:
        self.n_items = n_items
        self.observation_space = spaces.Dict(
            items=spaces.Sequence(spaces.Box(0, 150, (2,)), stack=True), room=spaces.Box(0, np.inf, (1,))
        )
        self.action_space = spaces.Discrete(n_items)

    def _observe(self) -> Observation:
        return {"items": self.items.astype(np.float32), "room": np.array([self.room], np.float32)}

    def action_masks(self) -> np.ndarray:
        return self.items[:, 1] <= self.room

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Observation, dict]:
        super().reset(seed=seed)
        sizes = self.np_random.integers(10, 101, self.n_items)
        self.items = np.column_stack([sizes * self.np_random.uniform(0.5, 1.5, self.n_items), sizes])
        self.room = sizes.sum() // 4
        return self._observe(), {}

    def step(self, action: int) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        value, size = self.items[action]
        self.items, self.room = np.delete(self.items, action, axis=0), self.room - size
        return self._observe(), float(value), not self.action_masks().any(), False, {}


def densest(observation: Observation) -> int:
    """The highest value for its size, among the items that fit."""
    values, sizes = observation["items"].T
    return int(np.argmax(values / sizes * (sizes <= observation["room"])))


def best_packing(observation: Observation) -> float:
    """The optimum, by dynamic programming over the room."""
    best = np.zeros(int(observation["room"][0]) + 1)
    for value, size in observation["items"]:
        best[int(size) :] = np.maximum(best[int(size) :], best[: -int(size)] + value)
    return float(best[-1])
