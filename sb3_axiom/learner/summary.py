"""A model's settings as plain JSON values, with no path of the machine that they were used on."""

import enum
import math
from collections.abc import Mapping
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

import numpy as np
from stable_baselines3.common.utils import LinearSchedule

import sb3_axiom

#: Arguments that belong to the machine that trained a model.
LOCAL = ("tensorboard_log", "device", "verbose")

_SWITCHES = ("double", "dueling", "noisy", "per", "n_steps", "trap_aware", "normalize_obs", "mixed_precision")


def describe_model(model: Any) -> dict[str, Any]:
    """What ``model.info()`` gives."""
    policy, actions, progress = model.policy, model.policy.action_codec, model._axiom.progress
    values = {
        name: getattr(model, name)
        for name in model.defaults()
        if name not in ("demos", *LOCAL) and hasattr(model, name)
    }
    targets = {x for phase in model._phases() if phase.target is not None for x in phase.target.parameters()}
    info = {
        "algorithm": type(model).__name__,
        "policy": model._axiom.policy_name or type(policy).__name__,
        "switches": {**{name: values[name] for name in _SWITCHES if name in values}, "demos": progress.had_demos},
        "hyperparameters": values,
        "observation_space": policy.shared.env_codec.description,
        "action_space": actions.description,
        "n_parameters": sum(parameter.numel() for parameter in policy.parameters() if parameter not in targets),
        "steps": progress.lifetime_steps,
        "episodes": progress.lifetime_episodes,
        "updates": model._n_updates,
        "versions": library_versions(),
    }
    if trial := model._axiom.trial_of(policy):
        info["trial"] = asdict(trial)
    if actions.ownership is not None:
        info["parameters_of_each_choice"] = [leaf.name for leaf in actions.leaves if leaf.kind == "box"]
    return plain(info)


def plain(value: Any) -> Any:
    """A value as JSON. A linear schedule is written as in a zoo config, and any other object as its name."""
    if isinstance(value, LinearSchedule) and value.end_fraction == 1:
        return f"lin_{value.start:g}_to_{value.end:g}" if value.end else f"lin_{value.start:g}"
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, enum.Enum):
        return plain(value.value)
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{named.__module__}.{named.__qualname__}"


def library_versions() -> dict[str, str]:
    others = ("stable-baselines3", "sb3-contrib", "torch", "gymnasium", "numpy")
    return {"sb3-axiom": sb3_axiom.__version__, **{name: version(name) for name in others}}
