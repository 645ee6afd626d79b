"""What Q-learning and the hybrid algorithm share for their discrete choices: ε's schedule, support, and the margin loss."""

from typing import Any

import torch as th
from stable_baselines3.common.utils import LinearSchedule

from sb3_axiom.learner.phases import Loss
from sb3_axiom.networks import losses
from sb3_axiom.replay import Batch
from sb3_axiom.spaces import MASK_KEY


class _Epsilon(LinearSchedule):
    """The schedule that the arguments give. Any other is the user's own, and is saved."""


def plan_exploration(model: Any) -> None:
    start = model.exploration_initial_eps if model.exploration_fraction else model.exploration_final_eps
    vars(model)["exploration_schedule"] = _Epsilon(start, model.exploration_final_eps, model.exploration_fraction or 1)


def has_own_schedule(model: Any) -> bool:
    return not isinstance(vars(model).get("exploration_schedule"), _Epsilon)


def explore_again(model: Any) -> None:
    """Where ε's fall is over, a new start or length would be lost on it. It begins again, from this step."""
    progress, step = model._axiom.progress, model.num_timesteps
    plan_exploration(model)
    progress.keeps_final_exploration = False
    if progress.of_exploration(step) >= model.exploration_fraction:
        progress.exploration_start = step
        progress.exploration_end = model._total_timesteps if model._axiom.is_learning else None


def take_up_support(model: Any) -> None:
    constraints = model.policy.constraints
    if (model.support is None) == ("support" in constraints.members):
        raise ValueError(
            "support shapes the weights, and cannot be turned on or off on this model; give it to the constructor, or set "
            "it to 0 to lift it"
        )
    if model.support is not None:
        constraints.members["support"].threshold = constraints.specs["support"]["support"] = model.support


def with_margin(model: Any, loss: Loss, batch: Batch, scores: th.Tensor) -> Loss:
    """Add the large-margin loss of DQfD (Hester et al. 2018) on the demonstrations' ``[batch, actions]`` values."""
    constraints, branches, rivals = model.policy.constraints, model.policy.branches, None
    legal = branches.legal(scores, constraints.masked(batch.observations).get(MASK_KEY))
    if constraints.repairing:  # The branches cannot choose their rivals alone.
        handicapped = scores.detach() - model.margin * branches.one_hot(batch.choices)
        rivals = branches.places(constraints.choose(batch.observations, handicapped, binding_only=True))
    margin = batch.mean_over_demos(losses.margin_loss(legal, branches.places(batch.choices), model.margin, rivals))
    weight = model.margin_weight * model._axiom.imitation.weight
    return Loss(loss.total + weight * margin, {**loss.metrics, "margin_loss": margin}, loss.td_errors)
