"""The VecEnv that steps environments in this process."""

from copy import deepcopy
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn
from stable_baselines3.common.vec_env.util import dict_to_obs

from sb3_axiom.envs.monitor import adopt_monitors
from sb3_axiom.envs.probes import layers
from sb3_axiom.envs.values import NUMBERS, fitted, one_each, part, refuse_old_step, reset_env
from sb3_axiom.spaces import PLAIN_KEY

_IMMUTABLE = (*NUMBERS, str)


class LeanVecEnv(DummyVecEnv):
    """``DummyVecEnv`` without its deep copies at each step, and with a check where it would broadcast or cast.

    It has no state of its own, so that ``make_lean`` can turn a ``DummyVecEnv`` into one.
    """

    def reset(self) -> Any:
        for index, (env, seed, options) in enumerate(zip(self.envs, self._seeds, self._options, strict=True)):
            observation, self.reset_infos[index] = reset_env(
                env, seed=seed, **({"options": options} if options else {})
            )
            self._save_obs(index, observation)
        self._reset_seeds()
        self._reset_options()
        return self._obs_from_buf()

    def step_wait(self) -> VecEnvStepReturn:
        self.advance(self.actions)
        return self.outcome()

    def outcome(self) -> VecEnvStepReturn:
        """What the buffers hold, in new arrays."""
        # Wrappers replace an info's last observation, and ``last_before`` wants it as it is.
        infos = [dict(info) if "terminal_observation" in info else info for info in self.buf_infos]
        return self._obs_from_buf(), self.buf_rews.copy(), self.buf_dones.copy(), infos

    def advance(self, actions: Any) -> bool:
        """Step each env, and leave what it gives in the buffers. Returns whether an episode has ended."""
        has_ended = False
        for index, env in enumerate(self.envs):
            try:
                observation, reward, terminated, truncated, info = env.step(actions[index])
            except ValueError as error:
                refuse_old_step(error)
                raise
            self.buf_rews[index] = reward if isinstance(reward, NUMBERS) else one_each("reward", reward, 1)[0]
            info = self.buf_infos[index] = _copied(info) if info else {}
            info["TimeLimit.truncated"] = not terminated and bool(truncated)
            self.buf_dones[index] = done = terminated or truncated
            self._save_obs(index, observation)
            if done:
                last: Any = {key: buffer[index].copy() for key, buffer in self.buf_obs.items()}
                info["terminal_observation"], has_ended = dict_to_obs(self.observation_space, last), True
                observation, self.reset_infos[index] = env.reset()
                self._save_obs(index, observation)
        return has_ended

    def _save_obs(self, env_idx: int, obs: Any) -> None:
        for key, buffer in self.buf_obs.items():
            value, shape = np.asarray(obs if key is None else part(obs, key)), buffer.shape[1:]
            is_exact = value.dtype is buffer.dtype or buffer.dtype.kind == "f"
            if not (is_exact and value.shape == shape):
                value = fitted(PLAIN_KEY if key is None else key, value, shape, buffer.dtype)
            buffer[env_idx] = value

    def _obs_from_buf(self) -> Any:
        if None in self.buf_obs:
            return self.buf_obs[None].copy()  # type: ignore[index]
        arrays = {key: buffer.copy() for key, buffer in self.buf_obs.items()}
        return dict_to_obs(self.observation_space, arrays)


def _copied(info: Any) -> dict[str, Any]:
    """As ``deepcopy``, which takes longer over the numbers of an ``info`` than a small env takes over its step."""
    if type(info) is not dict:
        return deepcopy(info)
    copy = info.copy()
    for key, value in info.items():
        if not isinstance(value, _IMMUTABLE):
            copy[key] = _copied(value)
    return copy


def last_before(normalizer: VecNormalize, index: int, normalized: Any) -> Any:
    """An ended episode's last observation as ``normalizer`` got it. Undoing its work rounds, and cannot undo a clip."""
    if isinstance(normalizer.venv, LeanVecEnv):
        return deepcopy(normalizer.venv.buf_infos[index]["terminal_observation"])
    return normalizer.unnormalize_obs(normalized)


def make_lean(env: VecEnv) -> None:
    """Have the ``DummyVecEnv`` inside ``env``, if that is what it holds, step as a ``LeanVecEnv``.

    SB3's keeps an episode's last observation without a copy while it resets, and casts without a word. No wrapper can
    mend that from outside, and one around each env would change what the user finds in ``envs``.
    """
    if type(base := layers(env)[-1]) is DummyVecEnv:
        base.__class__ = LeanVecEnv
        for each in base.envs:
            adopt_monitors(each)
