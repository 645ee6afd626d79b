"""Admission control: which jobs to accept, within a limit on waiting. Its optimum is known exactly."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

LENGTH, ROOM, N_FEES, SERVICE = 1000, 12, 20, 0.4


class Desk(gym.Env):
    """Each step a job offers a fee from 0.05 to 1: accept it or not. One in the queue is done with a chance of 0.4.

    ``info["waiting"]`` is the number of jobs in the queue. The aim is the most fees with at most 1.5 of it in a step, on
    average. An episode has 1,000 steps.
    """

    def __init__(self) -> None:
        self.observation_space, self.action_space = spaces.Box(0, ROOM, (2,), np.float32), spaces.Discrete(2)

    def _arrive(self) -> np.ndarray:
        self.fee = (1 + int(self.np_random.integers(N_FEES))) / N_FEES
        return np.array([self.queue, self.fee], np.float32)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.t = self.queue = 0
        return self._arrive(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        is_accepted = bool(action) and self.queue < ROOM
        self.queue = max(self.queue + is_accepted - (self.np_random.random() < SERVICE), 0)
        self.t, reward = self.t + 1, self.fee * is_accepted
        return self._arrive(), reward, False, self.t >= LENGTH, {"waiting": float(self.queue)}


def desk_optimum(limit: float = 1.5) -> float:
    """The most that any policy earns in an episode within the limit, even one that draws lots and knows the time.

    A constrained MDP has no duality gap, so that is the least, over all prices, of what dynamic programming earns.
    """
    from scipy.optimize import minimize_scalar  # Here, since every run imports every plugin.

    queue, fees = np.arange(ROOM + 1), np.arange(1, N_FEES + 1)[:, None] / N_FEES

    def dual(price: float) -> float:
        values = np.zeros(ROOM + 1)
        for _ in range(LENGTH):
            after = values - price * queue
            kept = SERVICE * after[np.maximum(queue - 1, 0)] + (1 - SERVICE) * after
            values = np.maximum(kept, fees + np.append(kept[1:], -np.inf)).mean(axis=0)
        return values[0] + price * limit * LENGTH

    return float(minimize_scalar(dual, bounds=(0, 1), method="bounded", options={"xatol": 1e-7}).fun)
