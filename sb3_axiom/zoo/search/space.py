"""Search spaces: what ``tune`` may choose for each hyperparameter."""

from dataclasses import replace
from typing import Any

from sb3_axiom.checks import check_flag, check_names, check_number
from sb3_axiom.zoo.config.blocks import Config
from sb3_axiom.zoo.config.experiment import Experiment
from sb3_axiom.zoo.config.hyperparameters import defaults

_ANY: Config = {
    "learning_rate": {"low": 1e-5, "high": 1e-2, "log": True},
    "gamma": [0.9, 0.95, 0.98, 0.99, 0.995],
    "policy_kwargs.net_arch": [[64, 64], [128, 128], [256, 256]],
    "batch_size": [32, 64, 128, 256],
    "gae_lambda": [0.8, 0.9, 0.95, 1.0],
    "exploration_fraction": {"low": 0.02, "high": 0.5},
    "exploration_final_eps": {"low": 0.0, "high": 0.2},
    "target_update_interval": [10, 100, 500, 2000],
}
_EXPLORATION = ("exploration_fraction", "exploration_final_eps")


def default_space(experiment: Experiment) -> Config:
    """The usual hyperparameters, as far as they have an effect in this experiment."""
    known, config = defaults(experiment.cls), experiment.resolved().config
    space = {key: choices for key, choices in _ANY.items() if key.partition(".")[0] in known}
    if "per" in known and _accepts(experiment, n_steps=3):
        space["n_steps"] = [1, 3, 5]
    if "exploration_fraction" not in known:  # An actor-critic, whose targets follow by Polyak averaging.
        space.pop("target_update_interval", None)
        if "tau" in known:
            space["tau"] = {"low": 0.001, "high": 0.05, "log": True}
    is_by_row = config.get("choose_from") or (config.get("policy_kwargs") or {}).get("shared_components")
    if "policy_kwargs.net_arch" in space and is_by_row:
        space["policy_kwargs.net_arch"] = [[16], [32], [64]]
    elif "exploration_fraction" in known and config["policy"] == "CnnPolicy":  # Its dense layer is the extractor's.
        space["policy_kwargs.net_arch"] = [[], [128], [256]]
    if config.get("noisy"):
        space = {key: choices for key, choices in space.items() if key not in _EXPLORATION}
    if "noise_type" in config:
        space["noise_std"] = {"low": 0.02, "high": 0.5, "log": True}
    return space


def _accepts(experiment: Experiment, **keys: Any) -> bool:
    """A plugin's algorithm, or another buffer class, may rule out what our own classes allow."""
    try:
        replace(experiment, config={**experiment.config, **keys}).resolved()
    except ValueError:
        return False
    return True


def check_space(space: Any) -> None:
    """Refuse all but a mapping from keys to lists of choices, or to ranges with ``low``, ``high`` and ``log``."""
    if not isinstance(space, dict) or not space:
        raise ValueError("expected keys, each with a list of choices or a range such as {low: 0.1, high: 0.5}")
    for key, values in space.items():
        if isinstance(values, dict):
            check_names(f"the range of {key}", values, ["low", "high", "log"])
            check_flag(f"log of {key}", values.get("log", False))
            lowest = 0 if values.get("log") else -float("inf")
            check_number(f"low of {key}", values.get("low"), lowest, above=True)
            check_number(f"high of {key}", values.get("high"), values["low"])
        elif not isinstance(values, list) or not values:
            raise ValueError(f"{key} needs a list of choices or a range, not {values!r}; fix a value with -params")


def extremes(values: Any) -> list[Any]:
    """The choices for one key, or the ends of its range."""
    return values if isinstance(values, list) else [values["low"], values["high"]]


def suggest(trial: Any, space: Config) -> Config:
    """An Optuna trial's value for each key. A range whose ends are both integers gives integers."""
    chosen = {}
    for key, values in space.items():
        if isinstance(values, list):
            # Optuna stores only scalars as choices.
            labels = [_label(value) for value in values]
            chosen[key] = values[labels.index(trial.suggest_categorical(key, labels))]
        elif all(isinstance(end, int) for end in extremes(values)):
            chosen[key] = trial.suggest_int(key, **values)
        else:
            chosen[key] = trial.suggest_float(key, **values)
    return chosen


def _label(value: Any) -> Any:
    return repr(value) if isinstance(value, list | dict | tuple) else value
