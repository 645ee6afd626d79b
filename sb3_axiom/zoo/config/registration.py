"""Making an environment's id known to Gymnasium."""

import importlib
import importlib.util
from collections.abc import Iterable

import gymnasium as gym

from sb3_axiom import registry

# RL Zoo's users never have to name these.
_USUAL_PACKAGES = ("ale_py", "minigrid", "pybullet_envs_gymnasium", "highway_env", "panda_gym")


def import_packages(packages: Iterable[str]) -> None:
    for package in packages:
        try:
            importlib.import_module(package)
        except ImportError as error:
            raise ValueError(f"--gym-packages: cannot import {package!r}: {error}") from error


def register_env(env_id: str, packages: Iterable[str] = ()) -> None:
    """Import ``packages``, the plugins' environments and, while the id is still unknown, the usual suites."""
    import_packages(packages)
    registry.register_envs()
    for package in _USUAL_PACKAGES:
        if env_id not in gym.registry and ":" not in env_id and importlib.util.find_spec(package):
            importlib.import_module(package)
    if env_id not in gym.registry and env_id.startswith("MinAtar/") and importlib.util.find_spec("minatar"):
        importlib.import_module("minatar.gym").register_envs()  # Its import alone registers nothing.


def is_atari(env_id: str) -> bool:
    """Whether an id is an Atari game's. The usual ids are told by their form, so the games need not be installed."""
    if "NoFrameskip" in env_id or "ALE/" in env_id:
        return True
    register_env(env_id)
    return env_id in gym.registry and "AtariEnv" in str(gym.registry[env_id].entry_point)
