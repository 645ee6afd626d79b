"""How much the demonstrations are imitated: fully at first, and less as the agent's own episodes match them."""

import sys
from collections.abc import Sequence

import numpy as np
import torch as th

from sb3_axiom.learner.turns import Turns

#: An episode matches the demonstrator if its return is at most this share below the demonstrations' median.
SLACK = 0.05
#: Imitation fades while at least this share of about so many recent episodes match, and otherwise comes back.
MATCHING, N_RECENT = 0.1, 30
#: The steps that it takes to go all the way.
SPAN = 3000


class Imitation:
    def __init__(self, device: th.device | str = "cpu") -> None:
        #: The factor on the losses of imitation. The recorded update knows it by its address.
        self.weight = th.ones((), device=device)
        self.matching = 0.0

    def begin(self, returns: np.ndarray, lengths: np.ndarray, terminated: np.ndarray, n_envs: int) -> None:
        """For each call of ``learn``, with the demonstrations' episodes."""
        median = float(np.median(returns))
        self._bar = median - SLACK * abs(median)
        # Recordings that were all cut off are matched over as many steps.
        self._turns = Turns(n_envs, 0, sys.maxsize if terminated.any() else int(np.median(lengths)))

    def record(self, rewards: np.ndarray, dones: np.ndarray) -> None:
        """Take in a step of each env."""
        for turn in self._turns.add(rewards, None, dones):
            self.matching += (float(turn.sums[0] >= self._bar) - self.matching) / N_RECENT
            self.weight.add_((-1 if self.matching >= MATCHING else 1) * turn.length / SPAN).clamp_(0, 1)

    def state_dict(self) -> list[float]:
        return [self.weight.item(), self.matching]

    def load_state_dict(self, state: Sequence[float]) -> None:
        self.weight.fill_(state[0])
        self.matching = state[1]
