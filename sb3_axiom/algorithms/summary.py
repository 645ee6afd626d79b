"""``model.info()``: a model described in plain JSON values, with no path of the machine it was trained on."""

import enum
import math
from collections.abc import Mapping
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import numpy as np
from stable_baselines3.common.utils import LinearSchedule

import sb3_axiom

if TYPE_CHECKING:
    from sb3_axiom.algorithms.base import AxiomAlgorithm

_SWITCHES = ("double", "dueling", "noisy", "per", "n_steps", "trap_aware", "normalize_obs", "mixed_precision")
_LOCAL = ("demos", "tensorboard_log", "device", "verbose")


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


def summarize(model: "AxiomAlgorithm") -> dict[str, Any]:
    policy, actions = model.policy, model.policy.action_codec
    values = {name: getattr(model, name) for name in model.defaults() if name not in _LOCAL and hasattr(model, name)}
    weights = {parameter for trained in policy.trained.values() for parameter in trained.online.parameters()}
    info = {
        "algorithm": type(model).__name__,
        "policy": model.policy_name or type(policy).__name__,
        "switches": {**{name: values[name] for name in _SWITCHES if name in values}, "demos": model._had_demos},
        "hyperparameters": values,
        "observation_space": policy.observation_codec.description,
        "action_space": actions.description,
        "n_parameters": sum(parameter.numel() for parameter in weights),
        "steps": model._lifetime_steps,
        "episodes": model._lifetime_episodes,
        "updates": model._n_updates,
        "versions": library_versions(),
    }
    if actions.ownership is not None:
        info["parameters_of_each_choice"] = [leaf.name for leaf in actions.leaves if leaf.kind == "box"]
    return plain(info)
