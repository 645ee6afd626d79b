"""The ways of learning that ``fit`` tries: from a clone of the operator to a policy that is hardly bound to the log."""

import warnings
from typing import Any, NamedTuple

import numpy as np
import torch as th

from sb3_axiom.algorithms.actor_critic import ActorCriticAlgorithm
from sb3_axiom.algorithms.base import AxiomAlgorithm
from sb3_axiom.algorithms.dqn import AxiomDQN
from sb3_axiom.algorithms.hybrid import AxiomHybrid
from sb3_axiom.algorithms.td3 import AxiomTD3
from sb3_axiom.data.encoding import EncodedSteps
from sb3_axiom.data.fields import take
from sb3_axiom.learner.progress import FallingRate
from sb3_axiom.networks.values import ValueNetwork
from sb3_axiom.offline.assumptions.residuals import REWARD, Residuals
from sb3_axiom.offline.dataset import Dataset
from sb3_axiom.offline.ensemble import CHUNK
from sb3_axiom.spaces import Arrays

MIN_UPDATES, MAX_UPDATES = 1000, 8000
N_COPIES, PARAMETER_NOISE = 5, 0.1
_NETWORK = {"net_arch": [64, 64], "plain": True, "layer_norm": True}
_CHOICES = {"double": True, "dueling": True}
_CRITICS = {
    "tau": 0.1,
    "policy_delay": 2,
    "target_policy_noise": 0.1,
    "target_noise_clip": 0.25,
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
    pessimism: float = 0.0


CLONE = "clone of the operator"
RECIPES = (
    Recipe(CLONE, 1.0, 1000.0),
    Recipe("cautious", 0.3, 3.0),
    Recipe("moderate", 0.07, 0.5),
    Recipe("bold", 0.015, 0.1),
    Recipe("bold and short-sighted", 0.015, 0.05, gamma_power=20),
    Recipe("bold and very short-sighted", 0.015, 0.05, gamma_power=40),
)


#: What takes a recipe's place where the action has a number. A far-sighted actor often runs away from the log.
FOR_NUMBERS = {
    "cautious": Recipe("cautious", 0.3, 6.0, gamma_power=5, pessimism=1.0),
    "bold": Recipe("cautious and short-sighted", 0.3, 3.0, gamma_power=20, pessimism=1.0),
}


def recipes_for(logged: Dataset) -> list[Recipe]:
    if not 0 < logged.gamma < 1:  # A power does nothing to it.
        return [recipe for recipe in RECIPES if recipe.gamma_power == 1]
    return [FOR_NUMBERS.get(x.name, x) if logged.action_codec.n_parameters else x for x in RECIPES]


class Sizes(NamedTuple):
    """Of the operator's returns, in reward units."""

    level: float
    spread: float
    #: The weight in an actor's loss of one standard deviation of the reward. That loss is divided by the values' size.
    unit: float


def _sizes(logged: Dataset, gamma: float) -> Sizes:
    rewards = logged.rewards
    level = rewards.mean() / (1 - gamma * (1 - logged.steps.terminated.mean()))
    spread = logged.returns(rewards if logged.terminates else rewards - rewards.mean(), gamma).std()
    unit = (rewards.std() or abs(rewards[0])) / max(abs(level), spread)
    return Sizes(float(level), float(max(rewards.std(), spread / 2)), float(unit))


def settings_of(recipe: Recipe, logged: Dataset, reach: int = 0) -> dict[str, Any]:
    """The arguments in which the candidates differ."""
    codec, gamma = (
        logged.action_codec,
        logged.gamma if recipe.gamma_power == 1 else round(logged.gamma**recipe.gamma_power, 6),
    )
    settings = {"support": recipe.support} if codec.n_branches else {}
    if codec.n_parameters:
        weight = recipe.pull * _sizes(logged, gamma).unit * (2 * PARAMETER_NOISE**2 if codec.n_branches else 1)
        settings |= {"bc_weight": float(f"{weight:.2g}"), "pessimism": recipe.pessimism}
    return settings | {"gamma": gamma} | ({"memory": reach} if reach else {})


def _untrained(logged: Dataset, settings: dict[str, Any], first: int, n_rows: int, seed: int) -> AxiomAlgorithm:
    """A model with the log's spaces and columns, which holds one of its rows and has room for so many more."""
    (cls, arguments), sizes = FAMILIES[logged.action_codec.kind], _sizes(logged, settings["gamma"])
    policy = "MlpPolicy" if logged.observation_codec.is_plain else "MultiInputPolicy"
    arguments = {**SHARED, **arguments, **settings, "reward_scale": 1 / sizes.spread, "seed": seed}
    arguments["buffer_size"] = max(n_rows + 1, cls.defaults()["buffer_size"])
    model = cls.from_logs(policy, logged.log[first], logged.observation_space, logged.action_space, **arguments)
    if isinstance(model, ActorCriticAlgorithm):
        model.preactivation_penalty = CENTRING * sizes.unit
    with th.no_grad():  # Values start at the operator's, which they would otherwise take most of the updates to reach.
        for network in model.policy.modules():
            if isinstance(network, ValueNetwork):
                network.outputs[-1].bias.add_(sizes.level / sizes.spread)
    return model


def _learned(model: AxiomAlgorithm, steps: EncodedSteps) -> AxiomAlgorithm:
    model._axiom.replay.own("fit").add_steps(steps)
    return model.learn_offline(int(np.clip(len(steps.rewards) // 2, MIN_UPDATES, MAX_UPDATES)))


def _rows_of(steps: EncodedSteps, rows: np.ndarray) -> EncodedSteps:
    some = EncodedSteps(*(take(field, rows) for field in steps._replace(infos={})))
    return some._replace(ends=some.ends | (np.diff(rows, append=-1) != 1))


def train(recipe: Recipe, logged: Dataset, is_kept: np.ndarray, seed: int, reach: int = 0) -> AxiomAlgorithm:
    """A model that has learned from these rows. Its memory has followed the rows between them too."""
    rows = np.flatnonzero(is_kept)
    model = _untrained(logged, settings_of(recipe, logged, reach), rows[0], len(rows), seed)
    steps = logged.staged(model.policy.shared.stages)._replace(rewards=logged.rewards.astype(np.float32))
    return _learned(model, _rows_of(steps, rows))


def teach(residuals: Residuals, actions: np.ndarray, seed: int) -> AxiomAlgorithm:
    """A model that takes these actions in the log's observations. Its values are each action's predicted reward.

    It is a clone, of a log in which one choice in ``N_COPIES`` is still the operator's, so that those have values too.
    """
    logged, n_choices = residuals.logged, residuals.logged.action_codec.n_branches
    rows = np.arange(len(logged) * (N_COPIES if len(logged) < N_COPIES * MAX_UPDATES else 1)) % len(logged)
    is_logged = (np.arange(len(rows)) // len(logged) + rows) % N_COPIES == 0
    steps, taught = _rows_of(logged.steps, rows), actions[rows]
    is_logged &= (taught[:, :n_choices] != steps.actions[:, :n_choices]).any(axis=1)
    taught[is_logged, :n_choices] = steps.actions[is_logged, :n_choices]
    usual = logged.rewards - residuals.errors[:, REWARD].numpy()
    rewards, ends = usual[rows] + residuals.immediate_gains(actions)[rows] * ~is_logged, np.ones(len(rows), bool)
    model = _untrained(logged, settings_of(RECIPES[0], logged) | {"gamma": 0.0}, 0, len(rows), seed)
    with warnings.catch_warnings():  # The values decide nothing.
        warnings.filterwarnings("ignore", "the learned values reach")
        return _learned(
            model, steps._replace(actions=taught, rewards=rewards.astype(np.float32), terminated=ends, ends=ends)
        )


@th.no_grad()
def act(model: AxiomAlgorithm, observations: Arrays) -> np.ndarray:
    """A candidate's encoded actions, in observations that have the features of its memory already."""
    policy, rows = model.policy, np.arange(len(next(iter(observations.values()))))
    policy.set_training_mode(False)
    batches = (policy.to_tensors(take(observations, x)) for x in np.array_split(rows, len(rows) // CHUNK + 1))
    return th.cat([policy._predict(batch).reshape(-1, policy.action_codec.width) for batch in batches]).float().numpy()


def actions_of(model: AxiomAlgorithm, logged: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """The same in each observation of the log that it was made from, and in the next."""
    steps, cuts = logged.staged(model.policy.shared.stages), np.flatnonzero(logged.is_cut)
    actions = act(model, steps.observations)
    following = np.roll(actions, -1, axis=0)
    if len(cuts):
        following[cuts] = act(model, take(steps.next_observations, cuts))
    return actions, following
