"""Settings as plain JSON values, with no path of the machine that they were used on."""

import enum
import math
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import numpy as np
from stable_baselines3.common.utils import LinearSchedule

import sb3_axiom

#: Arguments that belong to the machine that trained a model.
LOCAL = ("tensorboard_log", "device", "verbose")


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
