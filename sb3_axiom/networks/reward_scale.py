"""The factor between the environment's rewards and those that a model trains on."""

import math

import numpy as np
import torch as th
from torch import nn

#: How far the rewards' size may drift from the one the factor was chosen for, before it is chosen again.
DRIFT = 4.0


class RewardScale(nn.Module):
    """Holds the factor with the weights. Left to choose it, it makes the root mean square of the non-zero rewards 1."""

    def __init__(self) -> None:
        super().__init__()
        self._state = np.array([1, 0, 0], np.float32)  # The factor, the number of non-zero rewards, their size.

    @property
    def factor(self) -> float:
        return self._state.item(0)

    @factor.setter
    def factor(self, value: float) -> None:
        self._state[0] = value

    @property
    def is_measured(self) -> bool:
        return self._state.item(1) > 0

    def measure(self, rewards: np.ndarray) -> None:
        squares = np.square(rewards[rewards != 0], dtype=np.float64)
        if len(squares):
            _, count, size = self._state.tolist()
            self._state[1:] = (
                count + len(squares),
                math.sqrt((count * size**2 + squares.sum()) / (count + len(squares))),
            )

    def proposal(self, first: bool) -> float:
        """The factor to use now. It stays as it is for as long as it is roughly right, unless this is the ``first``."""
        ideal = 1 / max(self._state.item(2), 1e-20) if self.is_measured else self.factor
        return ideal if first or not 1 / DRIFT < ideal / self.factor < DRIFT else self.factor

    def get_extra_state(self) -> th.Tensor:
        return th.tensor(self._state)

    def set_extra_state(self, state: th.Tensor) -> None:
        self._state = state.cpu().numpy().astype(np.float32)
