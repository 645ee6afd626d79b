"""The hooks through which sb3-axiom finds the environments, their zoo configs and the puzzle's solution."""

from pathlib import Path
from typing import Any

import gymnasium as gym

from axiom_traplab import plants, puzzle, solvers
from sb3_axiom import hookimpl


@hookimpl
def axiom_register_envs() -> None:
    for env_id, entry_point, limit in (
        ("TrapPuzzle-v0", "axiom_traplab.puzzle:TrapPuzzle", puzzle.MAX_STEPS),
        ("PlantWatering-v0", "axiom_traplab.plants:PlantWatering", plants.MAX_STEPS),
    ):
        if env_id not in gym.registry:
            gym.register(env_id, entry_point, max_episode_steps=limit)


@hookimpl
def axiom_zoo_configs() -> list[Path]:
    return [Path(__file__).parent / "zoo_configs"]


@hookimpl
def axiom_load_transitions(source: Any) -> Any:
    """Lets a zoo config name the solver's demonstration, which is in no file."""
    return solvers.demonstrations() if isinstance(source, str) and source == "traplab:TrapPuzzle-v0" else None
