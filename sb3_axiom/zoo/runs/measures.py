"""What is measured of each episode: its return, its success, and the sum of some ``info`` keys.

Each is a column under its name. Progress lines, logs, curves, ``evaluate`` and ``compare`` show whatever columns there are.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from sb3_axiom.export.comparison import paired_difference
from sb3_axiom.zoo.runs.evaluation import Episode

RETURN, SUCCESS = "return", "success_rate"
#: One number for each episode, by name.
Columns = dict[str, list[float]]


def name_of(info_key: str) -> str:
    """An ``info`` key's column, whose name and ``logged_name`` must not be those of another."""
    return f"info/{info_key}" if info_key in (RETURN, SUCCESS, "reward", "ep_length") else info_key


def logged_name(name: str) -> str:
    """What the logger calls a column's mean, after ``eval/``, ``baseline/`` or ``rollout/``."""
    return {RETURN: "mean_reward", SUCCESS: SUCCESS}.get(name, f"mean_{name}")


def columns_of(episodes: Sequence[Episode]) -> Columns:
    columns = {RETURN: [each.reward for each in episodes]}
    if any(each.success is not None for each in episodes):
        columns[SUCCESS] = [float(bool(each.success)) for each in episodes]
    keys = dict.fromkeys(key for each in episodes for key in each.totals)
    return columns | {name_of(key): [each.totals.get(key, 0.0) for each in episodes] for key in keys}


def means_of(columns: Columns) -> dict[str, float]:
    return {name: float(np.mean(values)) for name, values in columns.items()}


def rank(means: Mapping[str, float], best_on: str | None) -> tuple[float, ...]:
    """The greater is the better: by ``best_on``, or else by success and then by the return."""
    return (means[name_of(best_on)],) if best_on else (means.get(SUCCESS, 0.0), means[RETURN])


def objectives(names: Iterable[str], info_keys: Iterable[str | None]) -> list[str]:
    """Those of some columns that say what the task really is: success, and the keys that were named as ``best_on``."""
    wanted = {SUCCESS, *(name_of(key) for key in info_keys if key)}
    return [name for name in names if name in wanted]


def differences(old: Columns, new: Columns) -> dict[str, dict[str, Any]]:
    """``paired_difference`` of each column. An env may report ``is_success`` only where it is true."""
    zeros = [0.0] * len(old[RETURN])
    return {name: paired_difference(old.get(name, zeros), new.get(name, zeros)) for name in old | new}


def label(name: str) -> str:
    return "success" if name == SUCCESS else name


def number(name: str, value: float, sign: str = "") -> str:
    return format(value, sign + (".0%" if name == SUCCESS else ".2f"))


def describe(columns: Columns, spread: bool = True) -> str:
    """As in ``return 3.10 +/- 0.52, success 40%``."""
    parts = {name: f"{label(name)} {number(name, mean)}" for name, mean in means_of(columns).items()}
    parts[RETURN] += f" +/- {np.std(columns[RETURN]):.2f}" * spread
    return ", ".join(parts.values())


def describe_difference(name: str, found: Mapping[str, Any]) -> str:
    mean, low, high = (number(name, found[key], "+") for key in ("difference", "low", "high"))
    return f"{mean} (95% interval {low} to {high})"
