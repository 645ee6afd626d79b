"""A plant as a Gymnasium environment, for training online."""

from functools import cache
from typing import Any

import gymnasium as gym
import numpy as np

from axiom_operators.logs import NOISE, make_log, observe
from axiom_operators.plants import PLANTS
from axiom_operators.truth import decode, encode, warmed_up
from sb3_axiom.data import prepare
from sb3_axiom.data.preparing import Prepared


@cache
def _sample(name: str) -> Prepared:
    return prepare({"path": make_log(PLANTS[name], 4_000), **PLANTS[name].options})


class PlantEnv(gym.Env):
    """One machine, with the spaces and the ``codebook`` of its operator's log.

    :param plant: ``"battery"``, ``"greenhouse"`` or ``"filter"``.
    """

    def __init__(self, plant: str) -> None:
        log, self.observation_space, self.action_space = _sample(plant)
        assert log.codebook is not None
        self.plant, self.codebook = PLANTS[plant], log.codebook

    def _observation(self) -> np.ndarray:
        return encode(observe(self.plant, self._state, self.np_random), self.codebook)[0]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._state = warmed_up(self.plant, self.np_random.integers(24, size=1), NOISE, self.np_random)
        return self._observation(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        self._state, reward = self.plant.step(self._state, decode([action], self.codebook), self.np_random)
        return self._observation(), float(reward[0]), False, False, {}
