"""What each env's current episode has earned so far."""

from typing import NamedTuple

import numpy as np


class Turn(NamedTuple):
    """An episode that is over, or a piece of one that lasted too long."""

    env: int
    length: int
    #: Its sum of rewards, and then of each reward term's amounts.
    sums: np.ndarray


class Turns:
    """:param longest: After so many steps a turn is over, though its episode goes on."""

    def __init__(self, n_envs: int, n_terms: int, longest: int) -> None:
        self.longest, self.n_steps = longest, 0
        self.starts, self._sums = [0] * n_envs, [[0.0] * (1 + n_terms) for _ in range(n_envs)]
        self._first_cut = longest

    def cut_at(self, longest: int) -> None:
        self.longest, self._first_cut = longest, min(self.starts) + longest

    def add(self, rewards: np.ndarray, amounts: np.ndarray | None, dones: np.ndarray) -> list[Turn]:
        """Take in a step of each env, and give the turns that it ends."""
        for column, values in enumerate([rewards.tolist(), *(() if amounts is None else amounts.T.tolist())]):
            for env, value in enumerate(values):
                self._sums[env][column] += value
        self.n_steps = now = self.n_steps + 1
        if now < self._first_cut and not any(dones.tolist()):
            return []
        ended = []
        for env, (start, done) in enumerate(zip(self.starts, dones.tolist(), strict=True)):
            if done or now - start >= self.longest:
                ended.append(Turn(env, now - start, np.array(self._sums[env])))
                self.starts[env], self._sums[env] = now, [0.0] * len(self._sums[env])
        self.cut_at(self.longest)
        return ended
