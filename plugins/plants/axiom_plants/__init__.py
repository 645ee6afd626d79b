"""Small plants, each with the rule that an engineer would write. Importing this package registers their environments."""

from pathlib import Path

import gymnasium as gym

from axiom_plants.desk import Desk, desk_optimum
from axiom_plants.dispatch import Dispatch, wspt
from axiom_plants.loops import Blender, Dryer, Kiln, Loop, Oven, Room, Tank
from axiom_plants.mill import Mill
from axiom_plants.offers import Courier, Knapsack, best_packing, best_rate, densest
from axiom_plants.pi import PI, OvenPI, tune
from axiom_plants.press import Press, thermostat
from axiom_plants.rig import Rig, rig_p
from axiom_plants.scoring import as_rule, play, returns
from axiom_plants.setups import Setups, best_schedule, whole_families, wspt_with_setups
from sb3_axiom import hookimpl

__all__ = [
    "LOOPS", "PI", "Blender", "Courier", "Desk", "Dispatch", "Dryer", "Kiln", "Knapsack", "Loop", "Mill", "Oven",
    "OvenPI", "Press", "Rig", "Room", "Setups", "Tank", "as_rule", "best_packing", "best_rate", "best_schedule",
    "densest", "desk_optimum", "play", "returns", "rig_p", "thermostat", "tune", "whole_families", "wspt",
    "wspt_with_setups",
]  # fmt: skip

#: By their dead time.
LOOPS = (Room, Tank, Oven, Blender, Dryer, Kiln)


@hookimpl
def axiom_register_envs() -> None:
    for plant in (*LOOPS, Dispatch, Press, Desk, Mill, Setups, Courier, Knapsack):
        if (env_id := f"{plant.__name__}-v0") not in gym.registry:
            gym.register(env_id, f"axiom_plants:{plant.__name__}")


@hookimpl
def axiom_zoo_configs() -> list[Path]:
    return [Path(__file__).parent / "zoo_configs"]


axiom_register_envs()
