"""For the arguments of every class that need more than a common check: how each is checked, and taken up on a live model."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from sb3_axiom.algorithms import building
from sb3_axiom.checks import check_integer, check_number, check_option
from sb3_axiom.replay.storage import MAX_CAPACITY


def check_train_freq(name: str, value: Any) -> None:
    count, unit = value if isinstance(value, tuple | list) and len(value) == 2 else (value, "step")
    check_integer(name, count, 1)
    check_option(f"the unit of {name}", getattr(unit, "value", unit), ("step", "episode"))


def check_buffer_size(name: str, value: Any) -> None:
    check_integer(name, value, 1)
    if value > MAX_CAPACITY:
        raise MemoryError(f"{name}={value:,} needs over {value * 40 / 1e9:,.0f} GB; the limit is {MAX_CAPACITY:,}")


def check_memory(name: str, value: Any) -> None:
    if not isinstance(value, bool | np.bool_ | int | np.integer | Mapping):
        raise ValueError(f"{name} must be True, False, a number of steps or a dict of settings, not {value!r}")


def check_key(name: str, value: Any) -> None:
    if not isinstance(value, str):
        raise ValueError(f"{name} must be the key of an observation, or 'obs' for a plain one, not {value!r}")


def check_max_change(name: str, value: Any) -> None:
    for limit in np.ravel(np.array(value, object)):
        check_number(name, limit, high=math.inf, above=True)


def take_up_n_steps(model: Any) -> None:
    model._axiom.progress.has_own_n_steps = True
    building.connect_buffer(model)


def take_up_reward_scale(model: Any) -> None:
    if model.reward_scale == "auto" and model._n_updates:
        model.policy.reward_scale.mark_as_used()
    model.policy.measure([], model.reward_scale)
