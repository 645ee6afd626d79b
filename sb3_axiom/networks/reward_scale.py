"""The factor between the environment's rewards and those that a model trains on."""

import math
from typing import Any

import numpy as np
import torch as th
from torch import nn

#: How far the rewards' size may drift from the one the factor was chosen for, before it is chosen again.
DRIFT = 4.0
#: A scaled reward beyond this must be measured before it is learned from.
SURPRISE = 1000.0
#: A reward this small beside the others counts as 0, since float32 could not add the two.
NEGLIGIBLE = 1e-7


class RewardScale(nn.Module):
    """Holds the factor with the weights. Left to choose it, it makes the root mean square of the non-zero rewards 1."""

    #: ``factor``, for dividing values by. An engine would have to record anew whenever a number that it has read changes.
    divisor: th.Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("divisor", th.ones(()), persistent=False)
        self.factor = 1.0
        self._seen = np.zeros(2, np.float32)  # The number of non-zero rewards, and their size.

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "factor":
            self.divisor.fill_(value)

    @property
    def is_measured(self) -> bool:
        return self._seen.item(0) > 0

    def measure(self, rewards: np.ndarray) -> None:
        sizes = np.abs(rewards[~is_dust(rewards)], dtype=np.float64)
        if not len(sizes):
            return
        count, size = self._seen.tolist()
        least = NEGLIGIBLE * max(size, math.sqrt(np.square(sizes).mean()))
        count, sizes = count * (size >= least), sizes[sizes >= least]
        total = count + len(sizes)
        self._seen[:] = total, math.sqrt((count * size**2 + np.square(sizes).sum()) / total)

    def mark_as_used(self) -> None:
        """Values have been learned under this factor, so the next is not the first. It weighs nothing in the measure."""
        if not self.is_measured:
            self._seen[:] = 1e-20, 1 / self.factor

    def is_surprised(self, rewards: np.ndarray) -> bool:
        """Whether a step has the first reward, or one that is far too large for the factor."""
        largest = max(map(abs, rewards.tolist()))
        if largest and not self.is_measured:
            return not is_dust(rewards).all()
        return largest * self.factor > SURPRISE

    def proposal(self, first: bool) -> float:
        """The factor to use now. It stays as it is for as long as it is roughly right, unless this is the ``first``."""
        ideal = 1 / max(self._seen.item(1), 1e-20) if self.is_measured else self.factor
        return _as_saved(ideal) if first or not 1 / DRIFT < ideal / self.factor < DRIFT else self.factor

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if self.factor != 1 or self.is_measured:  # A policy that scales nothing has the keys of SB3's.
            super()._save_to_state_dict(destination, prefix, keep_vars)

    def get_extra_state(self) -> th.Tensor:
        return th.tensor([self.factor, *self._seen.tolist()], dtype=th.float32)

    def set_extra_state(self, state: th.Tensor) -> None:
        factor, *self._seen[:] = state.tolist()
        if factor != _as_saved(self.factor):  # A factor that the user gave keeps its own digits.
            self.factor = factor


def is_dust(rewards: np.ndarray) -> np.ndarray:
    """Which are 0, or what rounding leaves of a sum that should be 0, such as ``0.1 + 0.2 - 0.3``.

    Those are tiny and have lost nearly all their binary digits, which tells them from real rewards in a tiny unit.
    """
    return (np.abs(rewards) < 1e-6) & (np.frexp(rewards)[0] * 256 % 1 == 0)


def _as_saved(factor: float) -> float:
    return float(np.float32(factor))
