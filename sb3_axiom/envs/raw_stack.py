"""The steps of ``VecFrameStack(VecNormalize(env))`` in the environment's units."""

from copy import deepcopy
from types import SimpleNamespace
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import (
    VecCheckNan,
    VecEnv,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
    VecTransposeImage,
)

from sb3_axiom.envs.lean import last_before
from sb3_axiom.envs.probes import layers
from sb3_axiom.spaces import PLAIN_KEY, by_name


class RawStack:
    """The model's frames were each normalised with the statistics of their time, so a second stack holds the raw ones."""

    def __init__(self, stack: VecFrameStack, normalizer: VecNormalize) -> None:
        self.normalizer = normalizer
        self._frames: Any = deepcopy(stack.stacked_obs)
        self._last: Any = None

    @classmethod
    def of(cls, env: VecEnv, normalizer: VecNormalize) -> "RawStack | None":
        """None unless one stack, and nothing else that could change a step, lies outside ``normalizer``."""
        outer = layers(env)[: layers(env).index(normalizer)]
        active = [
            x for x in outer if not (type(x) in (VecMonitor, VecCheckNan) or (type(x) is VecTransposeImage and x.skip))
        ]
        return cls(active[0], normalizer) if len(active) == 1 and type(active[0]) is VecFrameStack else None

    def reward_normalizer(self) -> Any:
        """What a replay buffer asks of a ``VecNormalize``, for rewards alone."""
        names = ("norm_reward", "normalize_reward", "ret_rms", "epsilon", "clip_reward")
        return SimpleNamespace(norm_obs=False, **{name: getattr(self.normalizer, name) for name in names})

    def reset(self) -> None:
        self._last = deepcopy(self._frames.reset(self.normalizer.old_obs))

    def push(self, dones: np.ndarray, infos: list[dict[str, Any]]) -> tuple[Any, Any, np.ndarray]:
        """The observations, the next ones and the rewards of the step that the env has just made."""
        if self._last is None:  # The env was handed over in the middle of its episodes.
            self.reset()
        ends: list[dict[str, Any]] = [{} for _ in infos]
        for index in np.flatnonzero(dones).tolist():
            if (stacked := infos[index].get("terminal_observation")) is not None:
                ends[index]["terminal_observation"] = last_before(self.normalizer, index, self._newest(stacked))
        before, self._last = self._last, self._frames.update(self.normalizer.old_obs, dones, ends)[0]
        after = deepcopy(self._last)
        for index, end in enumerate(ends):
            for key, values in by_name(end["terminal_observation"]).items() if end else ():
                by_name(after)[key][index] = values
        return before, after, self.normalizer.old_reward

    def _newest(self, stacked: Any) -> Any:
        stacks = by_name(getattr(self._frames, "sub_stacked_observations", self._frames))
        frames = {key: np.split(by_name(stacked)[key], x.n_stack, x.repeat_axis)[-1] for key, x in stacks.items()}
        return frames if isinstance(stacked, dict) else frames[PLAIN_KEY]
