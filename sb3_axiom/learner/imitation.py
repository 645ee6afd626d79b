"""How much the demonstrations are imitated: fully at first, and less once the agent no longer needs it."""

import sys
from typing import Any

import numpy as np
import torch as th

from sb3_axiom.learner.turns import Turns

#: An episode matches the demonstrator if its return is at most this share below the demonstrations' median.
SLACK = 0.05
#: Imitation fades while at least this share of about so many recent episodes match, and otherwise comes back.
MATCHING, N_RECENT = 0.5, 30
#: The steps that it takes to go all the way, and what is then left: enough to decide between actions that look alike.
SPAN, FLOOR = 3000, 0.1


class Imitation:
    """A race shows best whether the agent does better without imitating. Where none is held, matching them must serve."""

    _turns: Turns | None = None

    def __init__(self, device: th.device | str = "cpu") -> None:
        #: The factor on the losses of imitation. The recorded update knows it by its address.
        self.weight = th.ones((), device=device)
        #: That factor while it is on, and the share of recent episodes that matched.
        self.level, self.matching = 1.0, 0.0
        #: Whether the learner is one that imitates, and whether a race decides that in this run.
        self.is_on, self.is_raced = True, False

    def switch(self, is_on: bool) -> None:
        self.is_on = is_on
        self.weight.fill_(self.level * is_on)

    def restart(self) -> None:
        self.level, self.matching, self.is_raced = 1.0, 0.0, False
        self.switch(True)

    def begin(self, returns: np.ndarray, lengths: np.ndarray, terminated: np.ndarray, n_envs: int) -> None:
        """For each call of ``learn``, with the demonstrations' episodes."""
        median = float(np.median(returns))
        self._bar = median - SLACK * abs(median)
        # Recordings that were all cut off are matched over as many steps.
        self._turns = Turns(n_envs, 0, sys.maxsize if terminated.any() else int(np.median(lengths)))

    def record(self, rewards: np.ndarray, dones: np.ndarray) -> None:
        """Take in a step of each env."""
        for turn in self._turns.add(rewards, None, dones) if self._turns and not self.is_raced else ():
            self.matching += (float(turn.sums[0] >= self._bar) - self.matching) / N_RECENT
            self.level += (-1 if self.matching >= MATCHING else 1) * turn.length / SPAN
            self.level = min(max(self.level, FLOOR), 1.0)
            self.switch(self.is_on)

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("level", "matching", "is_on", "is_raced")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.switch(self.is_on)
