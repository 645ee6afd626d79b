"""Scheduling on one machine with set-up times between families of jobs, and its exact optimum."""

from functools import cache
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

N_FAMILIES = 3
#: The columns of a row. After them comes the job's family, one-hot.
DURATION, WEIGHT, SETUP = range(3)


class Setups(gym.Env):
    """``n_jobs`` wait for one machine, which needs a set-up before each change of family. Choose the next job.

    A row is a job's duration, its weight, the set-up that it would need now, and its family. Each episode has its own
    set-up time for each family. The return is minus the weighted sum of the completion times, over 100.
    """

    def __init__(self, n_jobs: int = 10) -> None:
        self.n_jobs = n_jobs
        row = spaces.Box(0, np.array([10, 10, 8, *[1] * N_FAMILIES], np.float32))
        self.observation_space = spaces.Sequence(row, stack=True)
        self.action_space = spaces.Discrete(n_jobs)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        rng = self.np_random
        self.setups, families = (
            rng.uniform(2, 8, N_FAMILIES),
            np.eye(N_FAMILIES)[rng.integers(N_FAMILIES, size=self.n_jobs)],
        )
        self.jobs = np.column_stack([rng.uniform(1, 10, (self.n_jobs, 2)), families @ self.setups, families]).astype(
            np.float32
        )
        return self.jobs.copy(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        job = self.jobs[action]
        reward = -float((job[DURATION] + job[SETUP]) * self.jobs[:, WEIGHT].sum()) / 100
        self.jobs = np.delete(self.jobs, action, axis=0)
        self.jobs[:, SETUP] = self.jobs[:, -N_FAMILIES:] @ (self.setups * (1 - job[-N_FAMILIES:]))
        return self.jobs.copy(), reward, not len(self.jobs), False, {}


def _queues(jobs: np.ndarray) -> list[np.ndarray]:
    """The rows of each family that has any, by falling weight for their duration. An optimal schedule keeps that order."""
    order = np.argsort(-jobs[:, WEIGHT] / jobs[:, DURATION])
    return [order[is_own] for is_own in jobs[order, -N_FAMILIES:].T > 0 if is_own.any()]


def best_schedule(jobs: np.ndarray) -> float:
    """The optimum from an episode's first observation, by dynamic programming over how far each family has got."""
    queues = [jobs[rows].tolist() for rows in _queues(jobs)]

    @cache
    def cost(done: tuple[int, ...], current: int) -> float:
        waiting = sum(job[WEIGHT] for queue, n in zip(queues, done, strict=True) for job in queue[n:])
        options = [
            waiting * (queue[n][DURATION] + queue[n][SETUP] * (family != current))
            + cost((*done[:family], n + 1, *done[family + 1 :]), family)
            for family, (queue, n) in enumerate(zip(queues, done, strict=True))
            if n < len(queue)
        ]
        return min(options, default=0.0)

    return -cost((0,) * len(queues), -1) / 100


def wspt_with_setups(jobs: np.ndarray, factor: float = 1.25) -> int:
    """The highest weight for its duration and its set-up goes first.

    :param factor: On the set-up. The default is the best for 10 jobs.
    """
    return int(np.argmax(jobs[:, WEIGHT] / (jobs[:, DURATION] + factor * jobs[:, SETUP])))


def whole_families(jobs: np.ndarray) -> int:
    """Finish the family that is set up. Then take the one with the highest weight for all its time."""

    def urgency(rows: np.ndarray) -> float:
        setup = jobs[rows[0], SETUP]
        return jobs[rows, WEIGHT].sum() / (jobs[rows, DURATION].sum() + setup) if setup else np.inf

    return int(max(_queues(jobs), key=urgency)[0])
