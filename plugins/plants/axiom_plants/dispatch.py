"""Choosing the next job from a queue of any length."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Dispatch(gym.Env):
    """One machine, and 0 to ``most`` waiting jobs in ``slots`` rows of [duration, weight, present]. Choose a row.

    The reward is minus the weight that waits, times the job's duration, over 100. With no job, row 0 idles.

    :param scatter: Put the jobs into random rows, and not the first.
    """

    def __init__(self, most: int = 20, slots: int = 40, scatter: bool = False) -> None:
        self.most, self.slots, self.scatter = most, slots, scatter
        self.observation_space = spaces.Box(0, 10, (slots, 3), np.float32)
        self.action_space = spaces.Discrete(slots)
        self.jobs: list[tuple[float, ...]] = []

    def _arrive(self, n: int) -> None:
        for _ in range(min(n, self.most - len(self.jobs))):
            self.jobs.append((*self.np_random.uniform(1, 10, 2), 1.0))

    def _observe(self) -> np.ndarray:
        n, self.table = len(self.jobs), np.zeros((self.slots, 3), np.float32)
        self.rows = list(self.np_random.permutation(self.slots)[:n] if self.scatter else range(n))
        self.table[self.rows] = np.reshape(self.jobs, (n, 3))
        return self.table.copy()

    def action_masks(self) -> np.ndarray:
        return self.table[:, 2] > 0 if self.jobs else np.arange(self.slots) == 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.t, self.jobs = 0, []
        self._arrive(int(self.np_random.integers(self.most // 2, self.most + 1)))
        return self._observe(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        duration = self.jobs.pop(self.rows.index(int(action)))[0] if self.jobs else 1.0
        reward = -duration * sum(job[1] for job in self.jobs) / 100
        self._arrive(self.np_random.poisson(0.3))
        self.t += 1
        return self._observe(), reward, self.t >= 200 or (not self.jobs and self.t > self.most), False, {}


def wspt(table: np.ndarray) -> int:
    """Weighted shortest processing time: the highest weight for its duration goes first."""
    return int(np.argmax(table[:, 1] / np.maximum(table[:, 0], 1e-6)))
