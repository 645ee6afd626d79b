"""``VecNormalize``'s statistics as plain values, which a saved model carries."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecNormalize

from sb3_axiom.spaces import by_name

Statistics = dict[str, Any]

_SETTINGS = ("clip_obs", "clip_reward", "epsilon", "gamma")


def observation_moments(env: VecNormalize) -> dict[str, RunningMeanStd]:
    """The running moments of each leaf that ``env`` normalises."""
    return by_name(env.obs_rms) if env.norm_obs else {}


def statistics_of(env: VecNormalize) -> Statistics:
    """As JSON: ``observations`` maps leaf names to ``mean``, ``var`` and ``count``, which ``returns`` has too."""

    def plain(moments: RunningMeanStd) -> dict[str, Any]:
        return {name: np.asarray(getattr(moments, name)).tolist() for name in ("mean", "var", "count")}

    return {
        "observations": {key: plain(moments) for key, moments in observation_moments(env).items()},
        "returns": plain(env.ret_rms),
        "norm_reward": bool(env.norm_reward),
        **{name: float(getattr(env, name)) for name in _SETTINGS},
    }


def restore_statistics(env: VecNormalize, statistics: Statistics) -> None:
    """Put saved moments back, with the settings that decide what a normalised observation means."""
    moments = observation_moments(env)
    if set(moments) != set(statistics["observations"]):
        raise ValueError(
            f"the model was trained under a VecNormalize of the observations {list(statistics['observations'])}, and "
            f"this one normalises {list(moments)}; give it the same norm_obs and norm_obs_keys"
        )
    env.clip_obs, env.epsilon = statistics["clip_obs"], statistics["epsilon"]
    pairs = [(moments[key], saved) for key, saved in statistics["observations"].items()]
    for running, saved in [*pairs, (env.ret_rms, statistics["returns"])]:
        running.mean, running.var, running.count = np.array(saved["mean"]), np.array(saved["var"]), saved["count"]


@contextmanager
def frozen(env: VecNormalize) -> Iterator[None]:
    """For the reset after a checkpoint, whose statistics have already counted an observation for the coming step."""
    training, env.training = env.training, False
    try:
        yield
    finally:
        env.training = training


def is_unused(env: VecNormalize) -> bool:
    """Whether ``env`` has yet to take a step."""
    return env.ret_rms.count < 1


def reward_unit(statistics: Statistics | None) -> float:
    """What one unit of normalised reward is worth in the environment's units."""
    if statistics is None or not statistics["norm_reward"]:
        return 1.0
    return float(np.sqrt(statistics["returns"]["var"] + statistics["epsilon"]))


def hand_over(saved: Statistics | None, env: VecNormalize | None, is_trained: bool) -> None:
    """Fill a new ``VecNormalize`` with a model's statistics, and warn of an env that is normalised differently."""
    problem = None
    if saved is None:
        if env is not None and is_trained:
            problem = "without VecNormalize, and the env has one, so its inputs or rewards will be in other units"
    elif env is None:
        problem = "under VecNormalize, and the env has none; wrap it in a new one, which gets the saved statistics"
    else:
        if is_unused(env):
            restore_statistics(env, saved)
        if env.training and env.norm_reward != saved["norm_reward"]:
            problem = f"under VecNormalize(norm_reward={saved['norm_reward']}), and the env's has the opposite"
    if problem:
        warnings.warn(f"this model was trained {problem}", stacklevel=4)
