"""Checking a config against an algorithm, and turning it into the constructor's arguments."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize

from sb3_axiom import registry
from sb3_axiom.checks import (
    check_flag,
    check_integer,
    check_names,
    check_number,
    check_option,
    keyword_defaults,
    suggestion,
)
from sb3_axiom.spaces import ActionCodec
from sb3_axiom.spaces.description import describe
from sb3_axiom.stock.views import view_of
from sb3_axiom.zoo.config.blocks import CLASS_LISTS, ZOO_KEYS, Config, as_number
from sb3_axiom.zoo.config.names import import_name, import_names

#: Constructor arguments that a flag sets. They are no part of the resolved hyperparameters.
FLAG_KEYS = ("seed", "device", "tensorboard_log", "verbose")
_SCHEDULES = ("learning_rate", "clip_range", "clip_range_vf")
_NOISES = {"normal": NormalActionNoise, "ornstein-uhlenbeck": OrnsteinUhlenbeckActionNoise}


def defaults(cls: Any) -> Config:
    """Each hyperparameter of a class, with its default."""
    found = view_of(cls).defaults()
    return {key: value for key, value in found.items() if key not in FLAG_KEYS and not key.startswith("_")}


def typed(cls: Any, config: Config) -> Config:
    """A config with known keys only, whose numbers have the types that the class takes."""
    known = {**defaults(cls), **ZOO_KEYS}
    result = {key: ZOO_KEYS[key] for key in ("n_timesteps", "n_envs", "policy")}
    for key, value in config.items():
        if key not in known:
            raise ValueError(f"{key} is not a key for {cls.__name__}; {suggestion(key, known)}")
        if key not in ZOO_KEYS or key in result or value not in (None, [], {}):
            value = as_number(value, float if isinstance(known[key], float) or key == "noise_std" else int)
            result[key] = [as_number(part, int) for part in value] if isinstance(value, list) else value
    return result


def resolve(cls: Any, config: Config, sb3_defaults: bool = False) -> Config:
    """Check a typed config, and add the value that each argument it leaves out would have, unless the env decides that."""
    _check_zoo_keys(config)
    values = defaults(cls)
    if "noise_type" in config and "action_noise" not in values:
        raise ValueError(f"noise_type does not apply to {cls.__name__}, which takes no action noise")
    found = view_of(cls).resolve(policy(config), arguments(config), sb3_defaults)
    values = {key: found[key] for key in values if key in found}
    if values.get("policy_kwargs"):
        config = {**config, "policy_kwargs": values["policy_kwargs"] | (config.get("policy_kwargs") or {})}
    if "noise_type" in config:
        del values["action_noise"]
    return typed(cls, {**values, **config})


def _check_zoo_keys(config: Config) -> None:
    for key in ("n_timesteps", "n_envs", "frame_stack"):
        check_integer(key, config.get(key, 1), 1)
    if not isinstance(config["policy"], str):
        raise ValueError(f"policy must be a name, such as MlpPolicy, not {config['policy']!r}")
    normalize = config.get("normalize", False)
    if isinstance(normalize, dict):
        check_names("normalize", normalize, keyword_defaults(VecNormalize, VecNormalize))
    else:
        check_flag("normalize", normalize)
    check_names("monitor_kwargs", config.get("monitor_kwargs", {}), ["info_keywords", "allow_early_resets"])
    if ("noise_type" in config) != ("noise_std" in config):
        raise ValueError("noise_type and noise_std go together; give both or neither")
    if "noise_type" in config:
        check_option("noise_type", config["noise_type"], tuple(_NOISES))
        check_number("noise_std", config["noise_std"])
    if config.get("action_noise") not in ((None,) if "noise_type" in config else (None, "auto")):
        raise ValueError("action_noise is written as noise_type and noise_std in a config; leave it out")
    for key in CLASS_LISTS:
        class_list(config, key)


def policy(config: Config) -> Any:
    """The policy's alias, or its class where the config gives a dotted name."""
    return import_name(config["policy"]) if "." in config["policy"] else config["policy"]


def class_list(config: Config, key: str) -> list[tuple[Callable[..., Any], dict[str, Any]]]:
    """The classes under ``env_wrapper``, ``vec_env_wrapper`` or ``callback``, each with its arguments."""
    entries: list[Config] = [{entry: {}} if isinstance(entry, str) else entry for entry in config.get(key, [])]
    try:
        pairs = [pair for entry in entries for pair in entry.items()]
        return [(import_name(name), import_names(kwargs, any_text=True)) for name, kwargs in pairs]
    except ValueError as error:
        raise ValueError(f"{key}: {error}") from None


def arguments(config: Config, action_space: spaces.Space | None = None) -> dict[str, Any]:
    """The constructor's keyword arguments. Action noise has the space's shape, or one entry where there is none yet."""
    kwargs = {}
    for key, value in config.items():
        if key not in ZOO_KEYS:
            try:
                kwargs[key] = _schedule(value) if key in _SCHEDULES else import_names(value, key, key == "demos")
            except ValueError as error:
                raise ValueError(f"{key}: {error}") from None
    if (
        isinstance(name := kwargs.get("traps"), str)
        and {".", ":"} & {*name}
        and name not in registry.named("axiom_trap_rules")
    ):
        kwargs["traps"] = import_name(name)
    if isinstance(kwargs.get("train_freq"), list):
        kwargs["train_freq"] = tuple(kwargs["train_freq"])
    if "noise_type" in config:
        zeros = np.zeros((1,) if action_space is None else _continuous_shape(action_space))
        kwargs["action_noise"] = _NOISES[config["noise_type"]](mean=zeros, sigma=zeros + config["noise_std"])
    return kwargs


def _schedule(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    first, to, last = value.removeprefix("lin_").partition("_to_")
    start, end = as_number(first, float), as_number(last, float) if to else 0.0
    if not (isinstance(start, float) and isinstance(end, float)) or min(start, end) < 0:
        raise ValueError(f"{value!r} is not a number; write 0.0005 or 5e-4, or lin_5e-4 to fall to zero")
    return LinearSchedule(start, end, 1.0)


def _continuous_shape(space: spaces.Space) -> tuple[int, ...]:
    size = ActionCodec(describe(space, "action")).n_parameters
    if not size:
        raise ValueError(f"noise_type needs continuous actions, and the env's are {space}")
    return space.shape if isinstance(space, spaces.Box) else (size,)
