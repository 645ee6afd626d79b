"""Q-learning, on means or on quantiles, for one discrete action or many at once."""

import warnings
from collections.abc import Collection, Sequence
from typing import Any, ClassVar

import torch as th

from sb3_axiom import checks
from sb3_axiom.algorithms.budgeted import BudgetedAlgorithm
from sb3_axiom.learner.config import argument
from sb3_axiom.learner.phases import Loss, Phase
from sb3_axiom.learner.progress import FallingRate
from sb3_axiom.networks.preprocessing import Tensors
from sb3_axiom.networks.values import QNetwork
from sb3_axiom.replay import Batch
from sb3_axiom.spaces import MASK_KEY

FALLING_RATE = FallingRate(1e-3)


class QLearningAlgorithm(BudgetedAlgorithm):
    """The base of ``AxiomDQN`` and ``AxiomQRDQN``, which differ in their loss alone."""

    target_update_interval: int = argument(150, checks.positive_count)

    loss_name = "loss"
    _counted_steps = 0
    action_kind = "discrete"
    #: With ``shared_components``, one component's effect is faint beside the noise that all the others put into the
    #: reward. Longer windows, a longer horizon and priorities each add to that noise.
    component_defaults: ClassVar[dict[str, Any]] = {
        "learning_rate": FallingRate(3e-3, 3e-5),
        "batch_size": 32,
        "gamma": 0.97,
        "n_steps": 1,
        "target_update_interval": 150,
        "per": False,
        "exploration_fraction": 1.0,
        "exploration_final_eps": 0.1,
    }

    def _adapted_defaults(self, given: Collection[str]) -> dict[str, Any]:
        if self.policy_kwargs.get("shared_components"):
            # The other defaults follow these, as they would follow the same values from a caller.
            vars(self).update({name: value for name, value in self.component_defaults.items() if name not in given})
        return super()._adapted_defaults(given)

    def _setup_model(self) -> None:
        super()._setup_model()
        if self.n_envs > self.target_update_interval:
            warnings.warn(
                f"The number of environments used is greater than target_update_interval={self.target_update_interval}, "
                f"so the target moves after every {self.n_envs} steps",
                stacklevel=2,
            )

    @property
    def q_net(self) -> QNetwork:
        return self.policy.q_net

    @property
    def q_net_target(self) -> QNetwork:
        return self.policy.q_net_target

    def phases(self) -> Sequence[Phase]:
        policy = self.policy
        return [
            Phase("critic", self.critic_phase, policy.optimizer, policy.q_net, policy.q_net_target, target_every=None),
            *self._support_phases(),
        ]

    def compute_target(self, batch: Batch) -> th.Tensor:
        """``y = R + γ^k · (1 − terminated) · Q_target(s', a*)``, with ``a*`` the best legal action within the budget."""
        next_values = self.q_net_target.evaluate(batch.next_observations)
        chooser = self.q_net.evaluate(batch.next_observations) if self.double else next_values
        best = self.policy.choose(chooser.means(self.policy.tail), batch.next_observations)
        return batch.bootstrap(next_values.chosen(best))

    def _narrowed(self, next_observations: Tensors) -> Tensors:
        following, knapsack = super()._narrowed(next_observations), self.policy.knapsack
        if knapsack is None or getattr(self.compute_target, "__func__", None) is QLearningAlgorithm.compute_target:
            return following
        # Another compute_target knows of masks, and perhaps not of budgets.
        scores = (self.q_net if self.double else self.q_net_target).evaluate(following).means(self.policy.tail)
        return {**following, MASK_KEY: knapsack.affordable(scores, following)}

    def critic_loss(self, batch: Batch, target: th.Tensor) -> Loss:
        values = self.q_net.evaluate(batch.observations)
        chosen = values.chosen(batch.choices)
        sample_losses, td_errors = self._td_loss(chosen, target)
        metrics = {"td_error": td_errors.mean(), "q_mean": chosen.detach().mean()}
        loss = Loss((batch.weights * sample_losses if self.per else sample_losses).mean(), metrics, td_errors)
        return self._with_margin(loss, batch, values.means()) if self.imitates else loss

    def _td_loss(self, chosen: th.Tensor, target: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """Each sample's loss and absolute error."""
        raise NotImplementedError

    def _on_step(self) -> None:
        # The interval counts steps over all envs, so it holds for any number of them, and across a reload.
        progress, interval = self.progress, self.target_update_interval
        if progress.lifetime_steps == self._counted_steps:  # A loop of the user's own has stepped the env.
            progress.lifetime_steps += self.n_envs
        self._counted_steps = progress.lifetime_steps
        if progress.lifetime_steps // interval > progress.last_target_move // interval:
            self.move_targets()
            progress.last_target_move = progress.lifetime_steps

    def _on_offline_update(self) -> None:
        super()._on_offline_update()
        if self.progress.offline_updates % self.target_update_interval == 0:
            self.move_targets()
