"""Maintenance planning for a fleet of bridges. Importing this package registers ``BridgeFleet-v0``."""

from pathlib import Path

import gymnasium as gym

from axiom_fleet.bound import bound
from axiom_fleet.env import BridgeFleetEnv
from axiom_fleet.fleet import CONDITIONS, COSTS, TRANSITIONS, Fleet
from axiom_fleet.scoring import Rollouts, Score, roll_out, score
from axiom_fleet.solver import Plan, best_rule, evaluate_plan, random_return, solve
from sb3_axiom import hookimpl

__all__ = [
    "CONDITIONS",
    "COSTS",
    "TRANSITIONS",
    "BridgeFleetEnv",
    "Fleet",
    "Plan",
    "Rollouts",
    "Score",
    "best_rule",
    "bound",
    "evaluate_plan",
    "random_return",
    "roll_out",
    "score",
    "solve",
]
ENV_ID = "BridgeFleet-v0"


@hookimpl
def axiom_register_envs() -> None:
    if ENV_ID not in gym.registry:
        gym.register(ENV_ID, entry_point="axiom_fleet.env:BridgeFleetEnv")


@hookimpl
def axiom_zoo_configs() -> list[Path]:
    return [Path(__file__).parent / "zoo_configs"]


axiom_register_envs()
