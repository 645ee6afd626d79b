"""Turning whatever a user passes as ``env`` into a VecEnv."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.utils import check_for_correct_spaces
from stable_baselines3.common.vec_env import VecEnv, VecTransposeImage, unwrap_vec_normalize
from stable_baselines3.common.vec_env.patch_gym import _patch_env

from sb3_axiom import registry
from sb3_axiom.envs.gym_vector import GymVectorEnv
from sb3_axiom.envs.lean import LeanVecEnv, make_lean
from sb3_axiom.envs.monitor import Monitor, adopt_monitors
from sb3_axiom.envs.probes import hides_masks
from sb3_axiom.envs.wrapper import MASK_METHOD, wrap_env
from sb3_axiom.runtime.spaces.leaves import channels_last
from sb3_axiom.spaces import MASK_KEY
from sb3_axiom.spaces.description import describe, has_other_rows, is_flat

_WRAP_EACH = "each env inside it needs sb3_axiom.wrap_env"
_HOW = "make_vec_env(env_id, wrapper_class=wrap_env)"


def as_vec_env(env: Any, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
    """A VecEnv that gives flat observations, masks included, with images in the environment's own channel order."""
    env = _made(env, verbose)
    if not isinstance(env, VecEnv | gym.vector.VectorEnv):
        single = wrap_env(_single_env(env))
        if not adopt_monitors(single) and monitor_wrapper:
            single = Monitor(single)
        return LeanVecEnv([lambda: single])
    env = adopt(env)
    describe(env.observation_space)  # Refuses a part that no model can take.
    if not is_flat(env.observation_space):
        raise ValueError(f"this VecEnv has a Tuple or nested observation, so {_WRAP_EACH}: {_HOW}")
    # The policy transposes images itself, and so an exported file takes them as the environment gives them.
    if not isinstance(env, VecTransposeImage):
        return env
    # SB3's EvalCallback finds its env's VecNormalize by counting the wrappers around the training env's.
    return VecTransposeImage(env.venv, skip=True) if unwrap_vec_normalize(env) else env.venv


def _made(env: Any, verbose: int = 0) -> Any:
    if isinstance(env, str):
        registry.register_envs()
    return maybe_make_env(env, verbose)


def with_rows(env: Any, choose_from: str | None, max_rows: int | None) -> Any:
    """``env`` with each Sequence padded as a model with these arguments needs. A VecEnv's are padded already."""
    if (choose_from is None and max_rows is None) or isinstance(env := _made(env), VecEnv):
        return env
    if isinstance(env, gym.vector.VectorEnv):
        return GymVectorEnv(env, choose_from, max_rows)
    return wrap_env(_single_env(env), choose_from, max_rows)


def fitted_env(env: VecEnv, observation_space: spaces.Space, action_space: spaces.Space) -> VecEnv:
    """An env for a model that has these spaces. One that came from SB3 has its images with their channels first."""
    inner = env.venv if isinstance(env, VecTransposeImage) else env
    fitting = [x for x in (env, inner, channels_first(inner)) if same_space(x.observation_space, observation_space)]
    env = fitting[0] if fitting else env
    if not fitting and has_other_rows(observation_space, env.observation_space):
        raise ValueError(
            "this env's sets have another number of rows than this model's replay buffer; to train on it, save the model "
            "and give the env to load()"
        )
    check_for_correct_spaces(env, env.observation_space if fitting else observation_space, action_space)
    return env


def channels_first(env: VecEnv) -> VecEnv:
    """Wrapped as SB3 would have it."""
    space: Any = env.observation_space
    images = [x for x in (space.values() if isinstance(space, spaces.Dict) else [space]) if is_image_space(x)]
    return VecTransposeImage(env) if images and all(channels_last(x.shape or ()) for x in images) else env


def same_space(first: spaces.Space, second: spaces.Space) -> bool:
    """Where older releases of an env had float32's largest number for a bound, newer ones have infinity."""

    def bounded(space: Any) -> Any:
        if isinstance(space, spaces.Dict):
            return spaces.Dict({key: bounded(part) for key, part in space.items()})
        if not isinstance(space, spaces.Box) or space.dtype != np.float32:
            return space
        return spaces.Box(np.nan_to_num(space.low), np.nan_to_num(space.high))

    return first == second or bounded(first) == bounded(second)


def adopt(env: VecEnv | gym.vector.VectorEnv) -> VecEnv:
    """A user's batch of envs as a VecEnv that loses neither last observations nor masks."""
    vec_env = env if isinstance(env, VecEnv) else GymVectorEnv(env)
    if hides_masks(vec_env):
        how = _HOW if vec_env is env else "gymnasium.make_vec(env_id, wrappers=[wrap_env])"
        raise ValueError(
            f"this VecEnv has {MASK_METHOD}(), so {_WRAP_EACH}: {how}; or put the mask in the observation, as {MASK_KEY!r}"
        )
    make_lean(vec_env)
    return vec_env


def _single_env(env: Any) -> gym.Env:
    if hasattr(env, "possible_agents") and not isinstance(env, gym.Env):
        raise ValueError(
            "a PettingZoo env has several agents; to train one policy for all, give its parallel_env to SuperSuit: "
            "concat_vec_envs_v1(pettingzoo_env_to_vec_env_v1(env), 1)"
        )
    return _patch_env(env)
