"""What the algorithms with a discrete choice share: the three switches, ε-greedy exploration and the margin loss."""

from collections.abc import Collection
from typing import Any, ClassVar

import numpy as np
import torch as th
from stable_baselines3.common.utils import LinearSchedule

from sb3_axiom import losses
from sb3_axiom.algorithms.base import AxiomAlgorithm
from sb3_axiom.engines import Loss
from sb3_axiom.policies import HybridPolicy, QPolicy
from sb3_axiom.replay import Batch
from sb3_axiom.spaces import MASK_KEY

_EXPLORATION = {"exploration_fraction", "exploration_initial_eps", "exploration_final_eps"}


class ChoiceAlgorithm(AxiomAlgorithm):
    """
    :param double: The online network chooses the next action, and the target network values it (van Hasselt et al. 2016).
    :param dueling: ``Q = V + A − mean(A)``, from two heads on one trunk (Wang et al. 2016).
    :param noisy: Explore through learned noise on the weights (Fortunato et al. 2018). ε is then 0, unless an
        exploration argument is given.
    :param margin: By how much a demonstrated action's value should lead, in scaled units (Hester et al. 2018).
    :param margin_weight: The weight of that loss.
    """

    policy: QPolicy | HybridPolicy
    sb3_defaults: ClassVar = AxiomAlgorithm.sb3_defaults | {
        "double": False,
        "dueling": False,
        "noisy": False,
        "n_steps": 1,
    }

    def __init__(
        self,
        *,
        exploration_fraction: float,
        exploration_initial_eps: float,
        exploration_final_eps: float,
        double: bool = True,
        dueling: bool = True,
        noisy: bool = False,
        margin: float = 0.8,
        margin_weight: float = 1.0,
        **kwargs: Any,
    ) -> None:
        self.exploration_fraction = exploration_fraction
        self.exploration_initial_eps, self.exploration_final_eps = exploration_initial_eps, exploration_final_eps
        self.double, self.dueling, self.noisy = double, dueling, noisy
        self.margin, self.margin_weight = margin, margin_weight
        super().__init__(**kwargs)

    def _adapted_defaults(self, given: Collection[str]) -> dict[str, Any]:
        if self.noisy and _EXPLORATION.isdisjoint(given):
            return {"exploration_initial_eps": 0.0, "exploration_final_eps": 0.0}
        # A policy that has learned from demonstrations is worth following from the first step.
        return {} if self.demos is None else {"exploration_initial_eps": self.exploration_final_eps}

    def _policy_arguments(self) -> dict[str, Any]:
        return {**super()._policy_arguments(), "dueling": self.dueling, "noisy": self.noisy}

    def _setup_model(self) -> None:
        super()._setup_model()
        start = self.exploration_initial_eps if self.exploration_fraction else self.exploration_final_eps
        self.exploration_schedule = LinearSchedule(start, self.exploration_final_eps, self.exploration_fraction or 1)

    def _update_schedules(self) -> None:
        super()._update_schedules()
        self.exploration_rate = self.exploration_schedule(1 - self._annealed if self._anneals_exploration else 0.0)
        self._logger.record("rollout/exploration_rate", self.exploration_rate)

    def _with_margin(self, loss: Loss, batch: Batch, scores: th.Tensor) -> Loss:
        """Add the demonstrations' margin loss on ``[batch, actions]`` values."""
        legal = self.policy.branches.legal(scores, batch.observations.get(MASK_KEY))
        margin = losses.mean_over(losses.margin_loss(legal, batch.choices, self.margin), batch.is_demo)
        return Loss(loss.total + self.margin_weight * margin, {**loss.metrics, "margin_loss": margin}, loss.td_errors)

    def q_values(self, observation: Any) -> np.ndarray:
        """``[..., actions]``: the values that greedy acting compares, in reward units, with branches end to end.

        Noise is off and no mask is applied. The entries of the chosen actions sum to the value of the whole action.
        """
        return self._values(observation, "q_values")

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "exploration_schedule"]
