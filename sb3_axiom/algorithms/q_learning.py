"""Q-learning, on means or on quantiles, for one discrete action or many at once."""

from collections.abc import Collection
from typing import Any, ClassVar

import torch as th
from stable_baselines3.common.utils import LinearSchedule

from sb3_axiom.algorithms.choices import ChoiceAlgorithm
from sb3_axiom.engines import Loss, Settings
from sb3_axiom.networks.values import QNetwork
from sb3_axiom.policies import QPolicy
from sb3_axiom.replay import AxiomReplayBuffer, Batch
from sb3_axiom.spaces import MASK_KEY


def falling_rate(start: float) -> LinearSchedule:
    """A default learning rate. It falls, so that the last model of a run is as good as its best, but not to 0, so that
    updates after the run still count."""
    return LinearSchedule(start, 5e-5, 1.0)


class QLearningAlgorithm(ChoiceAlgorithm):
    """The base of ``AxiomDQN`` and ``AxiomQRDQN``, which differ in their loss alone."""

    policy: QPolicy
    action_kind = "discrete"
    #: With ``shared_components``, one component's effect is faint beside the noise that all the others put into the
    #: reward. Longer windows, a longer horizon and priorities each add to that noise, and noise on the weights would move
    #: all components at once.
    component_defaults: ClassVar[dict[str, Any]] = {
        "learning_rate": LinearSchedule(3e-3, 3e-5, 1.0),
        "batch_size": 32,
        "gamma": 0.97,
        "n_steps": 1,
        "target_update_interval": 150,
        "per": False,
        "noisy": False,
        "exploration_fraction": 1.0,
        "exploration_final_eps": 0.1,
    }

    _steps_at_last_sync = 0
    _n_offline_updates = 0

    def __init__(self, *, target_update_interval: int, **kwargs: Any) -> None:
        self.target_update_interval = target_update_interval
        super().__init__(**kwargs)

    def _adapted_defaults(self, given: Collection[str]) -> dict[str, Any]:
        if not self.policy_kwargs.get("shared_components"):
            buffer_class = self.replay_buffer_class
            is_foreign = isinstance(buffer_class, type) and not issubclass(buffer_class, AxiomReplayBuffer)
            return super()._adapted_defaults(given) | ({"n_steps": 1} if is_foreign else {})
        defaults = self.component_defaults
        return defaults | ({} if self.demos is None else {"exploration_initial_eps": defaults["exploration_final_eps"]})

    @property
    def q_net(self) -> QNetwork:
        return self.policy.q_net

    @property
    def q_net_target(self) -> QNetwork:
        return self.policy.q_net_target

    def compute_target(self, batch: Batch) -> th.Tensor:
        """``y = R + γ^k · (1 − terminated) · Q_target(s', a*)``, with ``a*`` the best legal action."""
        next_values = self.q_net_target.evaluate(batch.next_observations)
        chooser = self.q_net.evaluate(batch.next_observations) if self.double else next_values
        best = self.policy.branches.greedy(chooser.means(self.policy.tail), batch.next_observations.get(MASK_KEY))
        return batch.bootstrap(next_values.chosen(best))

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

    def _settings(self, td_loss: str, kappa: float = 1.0) -> Settings:
        return Settings(
            self.max_grad_norm, self.max_grad_value, td_loss, self.double, kappa, self.policy.tail,
            self.imitates, self.margin, self.margin_weight,
        )  # fmt: skip

    def _on_step(self) -> None:
        # The interval counts steps over all envs, so it holds for any number of them, and across a reload.
        if (
            self._lifetime_steps // self.target_update_interval
            > self._steps_at_last_sync // self.target_update_interval
        ):
            self._get_engine().sync_targets(self.tau)
            self._steps_at_last_sync = self._lifetime_steps

    def _on_offline_update(self) -> None:
        self._n_offline_updates += 1
        if self._n_offline_updates % self.target_update_interval == 0:
            self._get_engine().sync_targets(self.tau)

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer"], []
