"""Building an experiment's environments."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import (
    SubprocVecEnv,
    VecEnv,
    VecFrameStack,
    VecNormalize,
    unwrap_vec_normalize,
)

from sb3_axiom.envs.normalization import Statistics, restore_statistics
from sb3_axiom.spaces import MASK_KEY, PLAIN_KEY
from sb3_axiom.stock.views import view_of
from sb3_axiom.zoo.config.blocks import Config
from sb3_axiom.zoo.config.experiment import Experiment
from sb3_axiom.zoo.config.hyperparameters import class_list
from sb3_axiom.zoo.config.names import import_names
from sb3_axiom.zoo.config.registration import register_env
from sb3_axiom.zoo.runs.monitors import InnerMonitor, VecEpisodeEnds


def make_env(experiment: Experiment, env_kwargs: Config | None = None) -> gym.Env:
    """One environment inside the config's ``env_wrapper``.

    :param env_kwargs: Arguments of the environment that replace the config's.
    """
    config = experiment.config
    register_env(experiment.env, experiment.gym_packages)
    try:
        env = gym.make(
            experiment.env, **import_names({**config.get("env_kwargs", {}), **(env_kwargs or {})}, any_text=True)
        )
    except gym.error.Error as error:
        hint = " If a package registers it, name that with --gym-packages."
        raise ValueError(f"{experiment.env}: {error}{hint * isinstance(error, gym.error.NameNotFound)}") from error
    keywords = tuple(key for key in info_keywords(config) if info_column(key) == key)
    env = InnerMonitor(env, **{**config.get("monitor_kwargs", {}), "info_keywords": keywords})
    for wrapper, kwargs in class_list(config, "env_wrapper"):
        env = wrapper(env, **kwargs)
    return view_of(experiment.cls).wrap_env(env, config)


def info_keywords(config: Config) -> tuple[str, ...]:
    """The ``info`` keys that the monitor files hold for each episode."""
    keys = config.get("monitor_kwargs", {}).get("info_keywords", ())
    return (keys,) if isinstance(keys, str) else tuple(keys)


def info_column(key: str) -> str:
    """An ``info`` key's column in the monitor files, four of whose names are taken."""
    return f"info/{key}" if key in ("r", "l", "t", "timestep") else key


def make_raw_vec_env(experiment: Experiment, n_envs: int, env_kwargs: Config | None = None) -> VecEnv:
    """Environments with neither normalisation nor frame stacking: what an ONNX file is given."""
    makers: list[Callable[[], gym.Env]] = [partial(make_env, experiment, env_kwargs)] * n_envs
    env: VecEnv
    if experiment.vec_env == "dummy":
        env = view_of(experiment.cls).vec_env_class(makers)
    else:
        makers[0]().close()  # So that a mistake is reported once, and not by every worker.
        if experiment.vec_env == "subproc":
            env = SubprocVecEnv(makers)
        else:
            from sb3_axiom.zoo.search.ray_vec_env import RayVecEnv

            env = RayVecEnv(makers)
    if experiment.config.get("env_wrapper") and env.has_attr("take_ended_episode"):
        env = VecEpisodeEnds(env)
    for wrapper, kwargs in class_list(experiment.config, "vec_env_wrapper"):
        env = wrapper(env, **kwargs)
    return env


def make_vec_env(
    experiment: Experiment, n_envs: int, env_kwargs: Config | None = None, stack_last: bool = False
) -> VecEnv:
    """Environments as the model sees them.

    :param stack_last: Stack frames after normalising them, whatever the algorithm.
    """
    env = make_raw_vec_env(experiment, n_envs, env_kwargs)
    # RL Zoo stacks last. A replay buffer stores what goes into VecNormalize, so for one the frames are stacked first.
    stack_last |= not view_of(experiment.cls).has_replay_buffer
    try:
        for wrap in (_normalize, _stack) if stack_last else (_stack, _normalize):
            env = wrap(env, experiment.config)
    except Exception:
        env.close()
        raise
    return env


def _stack(env: VecEnv, config: Config) -> VecEnv:
    if "frame_stack" not in config:
        return env
    space = env.observation_space
    for key, part in space.items() if isinstance(space, spaces.Dict) else [("the observation", space)]:
        if not isinstance(part, spaces.Box) or key == MASK_KEY:
            raise ValueError(
                f"frame_stack cannot stack {key} ({type(part).__name__}); "
                "use gymnasium.wrappers.FrameStackObservation under env_wrapper"
            )
    return VecFrameStack(env, config["frame_stack"])


def _normalize(env: VecEnv, config: Config) -> VecEnv:
    settings = config.get("normalize", False)
    if settings is False:
        return env
    kwargs: dict[str, Any] = {} if config.get("gamma", "auto") == "auto" else {"gamma": config["gamma"]}
    if isinstance(env.observation_space, spaces.Dict):
        parts, raw = env.observation_space.items(), (MASK_KEY, (config.get("budget") or {}).get("limit"))
        kwargs["norm_obs_keys"] = [key for key, part in parts if isinstance(part, spaces.Box) and key not in raw]
    return VecNormalize(env, **{**kwargs, **({} if settings is True else settings)})


def was_stacked_last(statistics: Statistics | None, space: spaces.Space) -> bool:
    """Whether a model's statistics are those of single frames, and its observations stacks of them."""
    parts = space.spaces if isinstance(space, spaces.Dict) else {PLAIN_KEY: space}
    moments = statistics["observations"] if statistics else {}
    return any(np.size(each["mean"]) != spaces.flatdim(parts[key]) for key, each in moments.items())


def use_statistics(env: VecEnv, statistics: Statistics | None) -> None:
    """Make an evaluation env normalise observations with fixed statistics, and leave its rewards alone."""
    normalizer = unwrap_vec_normalize(env)
    if statistics and normalizer:
        normalizer.training = normalizer.norm_reward = False
        restore_statistics(normalizer, statistics)
