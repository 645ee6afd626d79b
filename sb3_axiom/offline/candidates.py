"""The ways of learning that ``fit`` tries: from a clone of the operator to a policy that is hardly bound to the log."""

from typing import Any, NamedTuple

import numpy as np
import torch as th

from sb3_axiom.algorithms.actor_critic import ActorCriticAlgorithm
from sb3_axiom.algorithms.base import AxiomAlgorithm
from sb3_axiom.algorithms.dqn import AxiomDQN
from sb3_axiom.algorithms.hybrid import AxiomHybrid
from sb3_axiom.algorithms.td3 import AxiomTD3
from sb3_axiom.learner.progress import FallingRate
from sb3_axiom.networks.values import ValueNetwork
from sb3_axiom.offline.dataset import Dataset

MIN_UPDATES, MAX_UPDATES = 1000, 8000
PARAMETER_NOISE = 0.1
_NETWORK = {"net_arch": [64, 64], "plain": True, "layer_norm": True}
_CHOICES = {"double": True, "dueling": True}
_CRITICS = {
    "tau": 0.1,
    "policy_delay": 2,
    "target_policy_noise": 0.1,
    "target_noise_clip": 0.25,
    "pessimism": 0.0,
    "policy_kwargs": _NETWORK,
}
SHARED = {"learning_rate": FallingRate(2e-3, 2e-5), "batch_size": 128, "td_loss": "mse", "device": "cpu"}
#: The class and its arguments, for each kind of action.
FAMILIES: dict[str, tuple[type[AxiomAlgorithm], dict[str, Any]]] = {
    "discrete": (AxiomDQN, {**_CHOICES, "tau": 0.5, "target_update_interval": 10, "policy_kwargs": _NETWORK}),
    "continuous": (AxiomTD3, _CRITICS),
    "hybrid": (AxiomHybrid, {**_CRITICS, **_CHOICES, "parameter_noise": PARAMETER_NOISE}),
}
#: The pull on a parameter before its tanh. Without it an actor runs to the ends of the range, where the log is thin.
CENTRING = 0.1


class Recipe(NamedTuple):
    """
    :param pull: What a parameter's squared distance from the logged one costs, in standard deviations of the reward.
    :param gamma_power: The power to which ``gamma`` is raised. Where effects pass quickly, what comes later is noise.
    """

    name: str
    support: float
    pull: float
    gamma_power: int = 1


RECIPES = (
    Recipe("clone of the operator", 1.0, 1000.0),
    Recipe("cautious", 0.3, 3.0),
    Recipe("moderate", 0.07, 0.5),
    Recipe("bold", 0.015, 0.1),
    Recipe("bold and short-sighted", 0.015, 0.1, gamma_power=20),
)


class Sizes(NamedTuple):
    """Of the operator's returns, in reward units."""

    level: float
    spread: float
    #: The weight in an actor's loss of one standard deviation of the reward. That loss is divided by the values' size.
    unit: float


def _sizes(logged: Dataset, gamma: float) -> Sizes:
    rewards = logged.steps.rewards.astype(float)
    level = rewards.mean() / (1 - gamma * (1 - logged.steps.terminated.mean()))
    spread = logged.returns(rewards if logged.per_episode else rewards - rewards.mean(), gamma).std()
    unit = (rewards.std() or abs(rewards[0])) / max(abs(level), spread)
    return Sizes(float(level), float(max(rewards.std(), spread / 2)), float(unit))


def settings_of(recipe: Recipe, logged: Dataset) -> dict[str, Any]:
    """The arguments in which the candidates differ."""
    codec, gamma = (
        logged.action_codec,
        logged.gamma if recipe.gamma_power == 1 else round(logged.gamma**recipe.gamma_power, 6),
    )
    settings = {"support": recipe.support} if codec.n_branches else {}
    if codec.n_parameters:
        weight = recipe.pull * _sizes(logged, gamma).unit * (2 * PARAMETER_NOISE**2 if codec.n_branches else 1)
        settings["bc_weight"] = float(f"{weight:.2g}")
    return settings | {"gamma": gamma}


def train(recipe: Recipe, logged: Dataset, is_kept: np.ndarray, seed: int) -> AxiomAlgorithm:
    """A model that has learned from these rows."""
    log, settings = logged.log[is_kept], settings_of(recipe, logged)
    (cls, arguments), sizes = FAMILIES[logged.action_codec.kind], _sizes(logged, settings["gamma"])
    policy = "MlpPolicy" if logged.observation_codec.is_plain else "MultiInputPolicy"
    arguments = {**SHARED, **arguments, **settings, "reward_scale": 1 / sizes.spread, "seed": seed}
    model = cls.from_logs(policy, log, logged.observation_space, logged.action_space, **arguments)
    if isinstance(model, ActorCriticAlgorithm):
        model.preactivation_penalty = CENTRING * sizes.unit
    with th.no_grad():  # Values start at the operator's, which they would otherwise take most of the updates to reach.
        for network in model.policy.modules():
            if isinstance(network, ValueNetwork):
                network.outputs[-1].bias.add_(sizes.level / sizes.spread)
    return model.learn_offline(int(np.clip(len(log) // 2, MIN_UPDATES, MAX_UPDATES)))
