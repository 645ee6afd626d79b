"""The ways of learning that ``fit`` tries: from a clone of the operator to a policy that is hardly bound to the log."""

from typing import Any, NamedTuple

import numpy as np
import torch as th

from sb3_axiom.algorithms.base import AxiomAlgorithm
from sb3_axiom.algorithms.dqn import AxiomDQN
from sb3_axiom.algorithms.hybrid import AxiomHybrid
from sb3_axiom.algorithms.td3 import AxiomTD3
from sb3_axiom.learner.progress import FallingRate
from sb3_axiom.networks.values import ValueNetwork
from sb3_axiom.offline.logged import Logged

MIN_UPDATES, MAX_UPDATES = 1000, 8000


class Recipe(NamedTuple):
    """:param pull: What a parameter's squared distance from the logged one costs, in standard deviations of the reward."""

    name: str
    support: float
    pull: float


RECIPES = (
    Recipe("clone of the operator", 1.0, 1000.0),
    Recipe("cautious", 0.3, 3.0),
    Recipe("moderate", 0.1, 0.5),
    Recipe("bold", 0.02, 0.1),
)


def _level(logged: Logged) -> float:
    """The operator's typical return."""
    steps = logged.steps
    return float(steps.rewards.mean(dtype=float) / (1 - logged.gamma * (1 - steps.terminated.mean())))


def settings_of(recipe: Recipe, logged: Logged) -> dict[str, Any]:
    """The arguments in which the candidates differ."""
    codec, rewards, settings = logged.action_codec, logged.steps.rewards.astype(float), {}
    if codec.n_branches:
        settings["support"] = recipe.support
    if codec.n_parameters:
        # The actor's loss is divided by the size of the values, which says nothing of how much an action matters.
        size = max(abs(_level(logged)), logged.returns(rewards - rewards.mean()).std(), 1e-30)
        weight = recipe.pull * (rewards.std() or abs(rewards[0])) / size
        settings["bc_weight"] = float(f"{weight * (2 * 0.1**2 if codec.n_branches else 1):.2g}")
    return settings


def train(recipe: Recipe, logged: Logged, is_kept: np.ndarray, seed: int) -> AxiomAlgorithm:
    """A model that has learned from these rows."""
    kind, log = logged.action_codec.kind, logged.part(is_kept)
    network = {"net_arch": [64, 64], "layer_norm": True}
    critics = {"tau": 0.1, "policy_delay": 2, "target_policy_noise": 0.1, "target_noise_clip": 0.25, "pessimism": 0.0}
    critics["policy_kwargs"] = network | {"residual": False, "value_gain": 1.0}  # type: ignore[assignment]
    choices = {"double": True, "dueling": True}
    options: dict[str, tuple[type[AxiomAlgorithm], dict[str, Any]]] = {
        "discrete": (AxiomDQN, {**choices, "tau": 0.5, "target_update_interval": 10, "policy_kwargs": network}),
        "continuous": (AxiomTD3, critics),
        "hybrid": (AxiomHybrid, {**critics, **choices, "parameter_noise": 0.1}),
    }
    cls, arguments = options[kind]
    model = cls.from_logs(
        "MlpPolicy" if logged.observation_codec.is_plain else "MultiInputPolicy",
        log,
        logged.observation_space,
        logged.action_space,
        **arguments,
        **settings_of(recipe, logged),
        learning_rate=FallingRate(2e-3, 2e-5),
        batch_size=128,
        gamma=logged.gamma,
        td_loss="mse",
        reward_scale=1 / _scale(logged),
        seed=seed,
        device="cpu",
    )
    _start_at(model, _level(logged))
    return model.learn_offline(int(np.clip(len(log) // 2, MIN_UPDATES, MAX_UPDATES)))


def _scale(logged: Logged) -> float:
    rewards = logged.steps.rewards.astype(float)
    return float(
        max(rewards.std(), logged.returns(rewards if logged.per_episode else rewards - rewards.mean()).std() / 2)
    )


@th.no_grad()
def _start_at(model: AxiomAlgorithm, level: float) -> None:
    """Values start at the operator's, which they would otherwise take most of the updates to reach."""
    for network in model.policy.modules():
        if isinstance(network, ValueNetwork):
            network.outputs[-1].bias.add_(level * model.policy.reward_scale.factor)
