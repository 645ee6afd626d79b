"""A limit is on the policy that ships, so the costs of exploring must not set its price."""

import numpy as np

from sb3_axiom.learner.turns import Turns

#: The share of the steps that are greedy.
SHARE = 1 / 3


class GreedyTurns:
    """Which envs play their turn with no exploration.

    :param longest: After so many steps a turn is over, though its episode goes on.
    """

    def __init__(self, n_envs: int, longest: int) -> None:
        self._turns, self._zeros = Turns(n_envs, 0, longest), np.zeros(n_envs)
        self.envs: set[int] = set()
        #: The greedy steps that are due.
        self._owed = 0.0

    def record(self, dones: np.ndarray, is_warm: bool) -> None:
        """Take in a step of each env.

        :param is_warm: Whether there is a policy to try.
        """
        self._owed += is_warm * SHARE * len(dones) - len(self.envs)
        for turn in self._turns.add(self._zeros, None, dones):
            self.envs.discard(turn.env)
            # Envs that end together must not all take up the same debt.
            if self._owed > len(self.envs) * turn.length:
                self.envs.add(turn.env)
