"""The most throughput within a limit on overheating."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Press(gym.Env):
    """Choose one of five speeds. The reward is the throughput. Running hot may overheat, which ``info["cost"]`` tells.

    The aim is the most throughput with at most 5 overheats in an episode of 100 steps, on average.
    """

    def __init__(self) -> None:
        self.observation_space, self.action_space = spaces.Box(0, 200, (1,), np.float32), spaces.Discrete(5)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.t, self.temp, self.overheats = 0, 50.0, 0.0
        return np.array([self.temp], np.float32), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.temp += 0.15 * (30 + 20 * int(action) - self.temp) + self.np_random.normal(0, 2)
        cost = float(self.np_random.random() < 1 / (1 + np.exp((92 - self.temp) / 5)))
        self.t, self.overheats = self.t + 1, self.overheats + cost
        info = {"cost": cost, "overheats": self.overheats}
        return np.array([self.temp], np.float32), int(action) / 4, False, self.t >= 100, info


def thermostat(limit: float = 77.0) -> Callable[[np.ndarray], int]:
    """The rule that chooses the speed which brings the temperature to ``limit``."""
    return lambda observation: int(np.clip(np.round((limit + (limit - observation[0]) * 5.67 - 30) / 20), 0, 4))
