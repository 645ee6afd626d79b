"""Rules that say which steps are traps: those on which the agent collects a reward that was not meant for it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

#: ``f(obs, action, reward, next_obs, info)``, on one step in the environment's units.
TrapRule = Callable[[Any, Any, float, Any, dict[str, Any]], bool]


class InfoTrap:
    """``traps={"info": key}``: a step whose ``info[key]`` is true."""

    def __init__(self, key: str = "is_trap") -> None:
        if not isinstance(key, str):
            raise ValueError(f'traps={{"info": ...}} takes the name of one info field, not {key!r}')
        self.key = key

    def __call__(self, obs: Any, action: Any, reward: float, next_obs: Any, info: dict[str, Any]) -> bool:
        if self.key not in info:
            raise ValueError(
                f"the trap rule reads info[{self.key!r}], but this step's info has only {list(info)}; set it on every "
                "step, or say with `traps` what a trap is"
            )
        return bool(info[self.key])


class CounterTrap:
    """``traps={"counters": keys}``: a step on which one of these parts of the observation goes up."""

    def __init__(self, keys: str | Sequence[str]) -> None:
        self.keys = [keys] if isinstance(keys, str) else list(keys)
        if not self.keys:
            raise ValueError('traps={"counters": [...]} needs at least one observation key')

    def check_keys(self, known: Sequence[str]) -> None:
        for key in self.keys:
            if key not in known:
                raise ValueError(f"the trap rule counts {key!r}, but the observation has the keys {list(known)}")

    def __call__(self, obs: Mapping, action: Any, reward: float, next_obs: Mapping, info: dict[str, Any]) -> bool:
        return any(np.greater(next_obs[key], obs[key]).any() for key in self.keys)
