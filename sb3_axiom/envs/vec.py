"""Turning whatever a user passes as ``env`` into a VecEnv."""

import math
from copy import deepcopy
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecTransposeImage, unwrap_vec_normalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn
from stable_baselines3.common.vec_env.patch_gym import _patch_env

from sb3_axiom import registry
from sb3_axiom.envs.wrapper import MASK_METHOD, has_mask_key, wrap_env
from sb3_axiom.spaces import PLAIN_KEY
from sb3_axiom.spaces.description import describe, is_flat

_IMMUTABLE = (bool, int, float, str, np.number, np.bool_)


def as_vec_env(env: Any, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
    """A VecEnv that gives flat observations, masks included, with images in the environment's own channel order."""
    if isinstance(env, str):
        registry.register_envs()
        env = maybe_make_env(env, verbose)
    if not isinstance(env, VecEnv):
        single = wrap_env(_patch_env(env))
        if monitor_wrapper and not is_wrapped(single, Monitor):
            single = Monitor(single)
        return LeanVecEnv([lambda: single])
    describe(env.observation_space)  # Refuses a part that no model can take.
    if not is_flat(env.observation_space) or (not has_mask_key(env.observation_space) and env.has_attr(MASK_METHOD)):
        cause = f"has {MASK_METHOD}()" if is_flat(env.observation_space) else "has a Tuple or nested observation"
        raise ValueError(
            f"this VecEnv {cause}, so each env inside it needs sb3_axiom.wrap_env: "
            "make_vec_env(env_id, wrapper_class=wrap_env)"
        )
    # The policy transposes images itself, and so an exported file takes them as the environment gives them.
    if not isinstance(env, VecTransposeImage):
        return env
    # SB3's EvalCallback finds its env's VecNormalize by counting the wrappers around the training env's.
    return VecTransposeImage(env.venv, skip=True) if unwrap_vec_normalize(env) else env.venv


def leaf_value(observation: Any, name: str, shape: tuple[int, ...]) -> np.ndarray:
    """One part of one env's observation, which must have the shape that its space declares."""
    if name not in observation:
        raise ValueError(f"the env's observation has no {name!r}, which its space declares")
    value = np.asarray(observation[name])
    if value.shape == shape:
        return value
    if value.size == math.prod(shape) == 1:
        return value.reshape(shape)
    raise ValueError(f"the env's observation {name!r} has shape {value.shape}, but its space declares {shape}")


def _one_number(reward: Any) -> Any:
    if np.size(reward) != 1:
        raise ValueError(f"the env's reward must be one number, not {reward!r}")
    return np.ravel(reward)[0]


class LeanVecEnv(DummyVecEnv):
    """``DummyVecEnv`` without its deep copies at each step, and with a check where it would broadcast."""

    def step_wait(self) -> VecEnvStepReturn:
        for index, env in enumerate(self.envs):
            observation, reward, terminated, truncated, info = env.step(self.actions[index])
            self.buf_rews[index] = reward if isinstance(reward, float) else _one_number(reward)
            is_simple = not info or all(isinstance(value, _IMMUTABLE) for value in info.values())
            info = self.buf_infos[index] = dict(info) if is_simple else deepcopy(info)
            info["TimeLimit.truncated"] = truncated and not terminated
            self.buf_dones[index] = terminated or truncated
            if terminated or truncated:
                info["terminal_observation"] = deepcopy(observation)
                observation, self.reset_infos[index] = env.reset()
            self._save_obs(index, observation)
        return self._obs_from_buf(), self.buf_rews.copy(), self.buf_dones.copy(), self.buf_infos.copy()

    def _save_obs(self, env_idx: int, obs: Any) -> None:
        for key, buffer in self.buf_obs.items():
            name = PLAIN_KEY if key is None else key
            buffer[env_idx] = leaf_value({name: obs} if key is None else obs, name, buffer.shape[1:])

    def _obs_from_buf(self) -> Any:
        if None in self.buf_obs:
            return self.buf_obs[None].copy()  # type: ignore[index]
        return {key: buffer.copy() for key, buffer in self.buf_obs.items()}
