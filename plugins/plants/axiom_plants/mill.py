"""Continuous control within two limits that pull against each other."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Mill(gym.Env):
    """Set the feed and the coolant, each from 0 to 1. The reward is the feed. Hard stock heats the tool more.

    ``info["wear"]`` grows steeply with the tool's temperature, and ``info["water"]`` is the coolant that is used. The aim is
    the most feed with at most 5 of wear and 15 of water in an episode of 50 steps, on average.
    """

    def __init__(self) -> None:
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)
        self.action_space = spaces.Box(0, 1, (2,), np.float32)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.t, self.temp, self.hardness = 0, 40.0, self.np_random.uniform(0.7, 1.3)
        return np.array([self.temp, self.hardness], np.float32), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        feed, coolant = map(float, action)
        self.temp += 0.3 * (20 + 160 * feed * self.hardness / (1 + 2 * coolant) - self.temp) + self.np_random.normal(
            0, 2
        )
        self.hardness += 0.3 * (self.np_random.uniform(0.3, 1.7) - self.hardness)
        self.t += 1
        info = {"wear": float(1 / (1 + np.exp((95 - self.temp) / 8))), "water": coolant}
        return np.array([self.temp, self.hardness], np.float32), feed, False, self.t >= 50, info
