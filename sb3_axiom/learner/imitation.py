"""How much the demonstrations are imitated: fully at first, and less once that holds the agent back."""

import sys
from typing import Any

import numpy as np
import torch as th

from sb3_axiom.learner.turns import Turns

#: An episode matches the demonstrator if its return is at most this share below the demonstrations' median.
SLACK = 0.05
#: Of about so many recent episodes, these shares must match that median and beat it for imitation to fade. Where nothing
#: beats the demonstrator there is nothing to gain, and imitation keeps the agent steady.
N_RECENT, MATCHING, BEATING = 50, 0.5, 0.02
#: The steps that it takes to fade all the way, or to come back.
SPAN = 3000


class Imitation:
    """A race shows best whether the agent does better without imitating. Where none is held, its own returns must serve."""

    _turns: Turns | None = None
    #: An episode is matched against the demonstrator's in pieces of so many steps.
    longest = sys.maxsize

    def __init__(self, device: th.device | str = "cpu") -> None:
        #: The factor on the losses of imitation. The recorded update knows it by its address.
        self.weight = th.ones((), device=device)
        self.restart()

    def restart(self) -> None:
        #: That factor while it is on, and the shares of recent episodes that matched and beat the demonstrator.
        self.level, self.matching, self.beating = 1.0, 0.0, 0.0
        #: Whether a race decides in this run.
        self.is_raced = False
        self.switch(True)

    def switch(self, is_on: bool) -> None:
        """For a learner that imitates, or one that does not."""
        self.is_on = is_on
        self.weight.fill_(self.level * is_on)

    def begin(self, returns: np.ndarray, lengths: np.ndarray, terminated: np.ndarray, n_envs: int) -> None:
        """For each call of ``learn``, with the demonstrations' episodes."""
        self._median = float(np.median(returns))
        # Recordings that were all cut off are matched over as many steps.
        self.longest = sys.maxsize if terminated.any() else int(np.median(lengths))
        self._turns = Turns(n_envs, 0, self.longest)

    def record(self, rewards: np.ndarray, dones: np.ndarray) -> None:
        """Take in a step of each env."""
        for turn in self._turns.add(rewards, None, dones) if self._turns and not self.is_raced else ():
            self.match(turn.sums.item(0), turn.length)

    def match(self, total: float, length: int) -> None:
        """Take in the return of an episode, or of a piece of one."""
        lead = (total - self._median) / (abs(self._median) or 1)
        self.matching += ((lead >= -SLACK) - self.matching) / N_RECENT
        self.beating += ((lead > 1e-5) - self.beating) / N_RECENT
        fades = self.matching >= MATCHING and self.beating >= BEATING
        self.level = min(max(self.level + (-1 if fades else 1) * length / SPAN, 0.0), 1.0)
        self.switch(self.is_on)

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("level", "matching", "beating", "is_on", "is_raced")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.switch(self.is_on)
