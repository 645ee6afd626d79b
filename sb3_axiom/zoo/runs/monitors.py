"""Watching an env from inside a config's wrappers: its episodes' ends, their seeds and their steps.

The ``Monitor`` lies inside them, to see the env's own rewards and all the lives of an Atari game. So a wrapper's "done"
ends an episode only if the env itself is then reset, and that is known once the VecEnv has done so.
"""

from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_axiom.envs.monitor import Monitor

#: The numbers of each step of an episode, by name.
Trace = list[dict[str, float]]
_LARGEST_TRACED = 64


class InnerMonitor(Monitor):
    """A ``Monitor`` that remembers the episode that a reset has ended. On request it seeds and traces each episode."""

    _ended: dict[str, Any] | None = None
    _seeds: Iterator[int] | None = None
    _traces: list[Trace] | None = None

    def seed_episodes(self, first: int, stride: int) -> None:
        """After a reset with the seed ``first``, give each further episode its own. A VecEnv's own reset gives none."""
        self._seeds = count(first + stride, stride)

    def trace_episodes(self) -> list[Trace]:
        """A list to which each episode from now on is added."""
        self._traces = []
        return self._traces

    def reset(self, **kwargs: Any) -> Any:
        if self.rewards and self._ended is None:  # A wrapper may reset more than once.
            self._ended = self.summary()
        if self.rewards and self._seeds and kwargs.get("seed") is None:
            kwargs["seed"] = next(self._seeds)
        observation, info = super().reset(**kwargs)
        if self._traces is not None:
            self._seen = dict(_numbers("obs", observation))
        return observation, info

    def step(self, action: Any) -> Any:
        if self._traces is None:
            return super().step(action)
        if not self.rewards:
            self._traces.append([])
        chosen = dict(_numbers("action", action))
        observation, reward, _, _, info = result = super().step(action)
        told = dict(_numbers("info", {key: value for key, value in info.items() if key != "episode"}))
        self._traces[-1].append({"reward": float(reward), **chosen, **self._seen, **told})
        self._seen = dict(_numbers("obs", observation))
        return result

    def take_ended_episode(self) -> dict[str, Any] | None:
        ended, self._ended = self._ended, None
        return ended


def _numbers(name: str, value: Any) -> Iterator[tuple[str, float]]:
    """Each number of a nested value, under the expression that reaches it. Pictures and text are left out."""
    if isinstance(value, Mapping | tuple | list):
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _numbers(f"{name}[{key!r}]", part)
    elif (array := np.asarray(value)).dtype.kind in "biuf" and array.size <= _LARGEST_TRACED:
        for index, entry in np.ndenumerate(array):
            yield name + str(list(index)) * bool(index), float(entry)


class VecEpisodeEnds(VecEnvWrapper):
    """Puts ``episode`` into the ``info`` of a step after which a wrapper has had its env reset."""

    def reset(self) -> VecEnvObs:
        observation = self.venv.reset()
        self.venv.env_method("take_ended_episode")
        return observation

    def step_wait(self) -> VecEnvStepReturn:
        _, _, dones, infos = result = self.venv.step_wait()
        for index in np.flatnonzero(dones).tolist():
            if episode := self.venv.env_method("take_ended_episode", indices=[index])[0]:
                infos[index].setdefault("episode", episode)
        return result
