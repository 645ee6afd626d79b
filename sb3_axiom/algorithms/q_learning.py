"""Q-learning, on means or on quantiles, for one discrete action or many at once."""

import warnings
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import get_parameters_by_name

from sb3_axiom import checks
from sb3_axiom.algorithms import arguments, building, choices
from sb3_axiom.algorithms.base import AxiomAlgorithm
from sb3_axiom.learner.config import declared
from sb3_axiom.learner.parts import alias, readable
from sb3_axiom.learner.phases import Loss, Phase, keeps_constraints
from sb3_axiom.learner.progress import FallingRate
from sb3_axiom.networks import QNetwork, Tensors
from sb3_axiom.policies import QPolicy
from sb3_axiom.replay import Batch
from sb3_axiom.runtime.spaces.budget import Terms

FALLING_RATE = FallingRate(1e-3)


class QLearningAlgorithm(AxiomAlgorithm, is_abstract=True):
    """The family of ``AxiomDQN`` and ``AxiomQRDQN``, which differ in their loss alone.

    :param target_update_interval: Move the target network after every so many steps, counted over all envs.
    :param exploration_fraction: The share of the run over which ε, the chance of a random action, falls.
    :param exploration_initial_eps: The first ε.
    :param exploration_final_eps: The last ε.
    :param double: The online network chooses the next action, and the target network values it (van Hasselt et al. 2016).
    :param dueling: ``Q = V + A − mean(A)``, from two heads on one trunk (Wang et al. 2016).
    :param noisy: Explore through learned noise on the weights (Fortunato et al. 2018). ε is then 0, unless an
        exploration argument is given.
    :param margin: By how much a demonstrated action's value should lead, in scaled units (DQfD; Hester et al. 2018).
    :param margin_weight: The weight of that loss.
    :param support: Choose only among the actions that the log took at least this often, relative to its commonest in that
        state (discrete BCQ). At 1 the policy clones the log, and at 0 it is free. The number may be changed on a trained
        model; None builds no classifier.
    :param budget: ``dict(costs=..., limit=...)``. No action costs more than the limit: not in training, from ``predict``
        or from an exported file. ``costs`` has a number for each action, in one list for all branches or in a list for
        each. ``limit`` is a number, or the key of the observation that holds one. It may be replaced on a trained model.
        It turns ``dueling`` off, unless that is given.
    :param choose_from: The key of an observation whose rows are the actions, such as waiting jobs: a ``Sequence(Box)``, or a
        padded Box with a mask. A plain observation's is "obs". The action is -1 where no row is legal. The size of the
        Discrete action space is the most rows in training; ``predict`` and an exported file take any number.
    """

    target_update_interval: int = declared(checks.positive_count)
    exploration_fraction: float = declared(checks.size, then=choices.explore_again)
    exploration_initial_eps: float = declared(checks.share, then=choices.explore_again)
    exploration_final_eps: float = declared(checks.share, then=choices.plan_exploration)
    double: bool = declared(checks.check_flag)
    dueling: bool = declared(checks.check_flag, changes="never")
    noisy: bool = declared(checks.check_flag, changes="never")
    margin: float = declared(checks.size, needs="demos")
    margin_weight: float = declared(checks.size, needs="demos")
    support: float | None = declared(checks.optional(checks.share), then=choices.take_up_support)
    budget: dict[str, Any] | None = declared(then=building.replace_constraints)
    choose_from: str | None = declared(checks.optional(arguments.check_key), changes="never")

    horizons = ((0.99, 3), (0.99, 1), (0.9, 1))
    loss_name = "loss"
    action_kind = "discrete"
    policy: QPolicy
    exploration_schedule: Schedule

    # SB3's names
    q_net: QNetwork = alias("q_net")
    q_net_target: QNetwork = alias("q_net_target")
    batch_norm_stats = readable(lambda x: get_parameters_by_name(x.policy.networks[0], ["running_"]))
    batch_norm_stats_target = readable(lambda x: get_parameters_by_name(x.policy.networks[1], ["running_"]))
    _n_calls = _counted_steps = 0

    def phases(self) -> Sequence[Phase]:
        return [Phase("critic", self.critic_phase, self.policy.optimizer, *self.policy.networks, target_every=None)]

    @keeps_constraints
    def compute_target(self, batch: Batch) -> th.Tensor:
        """``y = R + γ^k · (1 − terminated) · Q_target(s', a*)``, with ``a*`` the best action that the constraints allow."""
        online, target = self.policy.networks
        next_values = target.evaluate(batch.next_observations)
        chooser = online.evaluate(batch.next_observations) if self.double else next_values
        best = self.policy.constraints.choose(batch.next_observations, chooser.means(online.tail))
        return batch.bootstrap(next_values.chosen(best))

    def _next_scores(self, observations: Tensors) -> th.Tensor:
        online, target = self.policy.networks
        return (online if self.double else target).evaluate(observations).means(online.tail)

    def critic_loss(self, batch: Batch, target: th.Tensor) -> Loss:
        values = self.policy.networks[0].evaluate(batch.observations)
        chosen = values.chosen(batch.choices)
        sample_losses, td_errors = self._td_loss(chosen, target)
        metrics = {"td_error": td_errors.mean(), "q_mean": chosen.detach().mean()}
        loss = Loss((batch.weights * sample_losses if self.per else sample_losses).mean(), metrics, td_errors)
        return choices.with_margin(self, loss, batch, values.means()) if self.imitates else loss

    def _td_loss(self, chosen: th.Tensor, target: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """Each sample's loss and absolute error."""
        raise NotImplementedError

    def q_values(self, observation: Any, state: tuple[np.ndarray, ...] | None = None) -> np.ndarray:
        """``[..., actions]``: the values that greedy acting compares, in reward units, with branches end to end.

        Noise is off and no mask is applied. The entries of the chosen actions sum to the value of the whole action.
        """
        return self._values(observation, state, "q_values")

    def _on_step(self) -> None:
        # The interval counts steps over all envs, so it holds for any number of them, and across a reload.
        progress, interval, attributes = self._axiom.progress, self.target_update_interval, self.__dict__
        if progress.lifetime_steps == self._counted_steps:  # A loop of the user's own has stepped the env.
            progress.lifetime_steps += self.n_envs
        attributes["_counted_steps"], attributes["_n_calls"] = progress.lifetime_steps, self._n_calls + 1
        if progress.lifetime_steps // interval > progress.last_target_move // interval:
            self.move_targets()
            progress.last_target_move = progress.lifetime_steps

    def _on_offline_update(self) -> None:
        super()._on_offline_update()
        if self._axiom.progress.offline_updates % self.target_update_interval == 0:
            self.move_targets()

    def _check_arguments(self, given: Collection[str]) -> None:
        super()._check_arguments(given)
        if self.budget is not None and self.choose_from is not None:
            raise ValueError(
                "a budget's costs go by an action's number, which under choose_from is only a row's place; leave budget out, "
                "and mask the rows that cost too much"
            )
        if self.budget is not None and not isinstance(self.budget, Terms):
            vars(self)["budget"] = Terms(self.budget)

    def _policy_arguments(self) -> dict[str, Any]:
        return super()._policy_arguments() | {"dueling": self.dueling, "noisy": self.noisy}

    def _setup_model(self) -> None:
        super()._setup_model()
        choices.plan_exploration(self)
        if self.n_envs > self.target_update_interval:
            warnings.warn(
                f"The number of environments used is greater than target_update_interval={self.target_update_interval}, "
                f"so the target moves after every {self.n_envs} steps",
                stacklevel=2,
            )

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), *([] if choices.has_own_schedule(self) else ["exploration_schedule"])]
