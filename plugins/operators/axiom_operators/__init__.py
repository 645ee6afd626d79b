"""Three small plants with rule-based operators. Importing this package registers their environments."""

import gymnasium as gym

from axiom_operators.logs import make_log, write_log
from axiom_operators.plants import PLANTS, Plant
from axiom_operators.truth import HORIZON, as_policy, operator_return, rule_return, true_return
from sb3_axiom import hookimpl

__all__ = ["PLANTS", "Plant", "as_policy", "make_log", "operator_return", "rule_return", "true_return", "write_log"]


@hookimpl
def axiom_register_envs() -> None:
    for name in PLANTS:
        if (env_id := f"{name.title()}-v0") not in gym.registry:
            gym.register(env_id, "axiom_operators.env:PlantEnv", max_episode_steps=HORIZON, kwargs={"plant": name})


axiom_register_envs()
