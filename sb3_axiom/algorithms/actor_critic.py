"""Deterministic policy gradients with twin critics: the update behind TD3, DDPG and the hybrid algorithm."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch as th
from stable_baselines3.common.noise import ActionNoise

from sb3_axiom import checks, losses
from sb3_axiom.algorithms.base import AxiomAlgorithm
from sb3_axiom.learner.config import argument
from sb3_axiom.learner.phases import Loss, Phase
from sb3_axiom.networks.actor_critic import Actor, Critic
from sb3_axiom.policies import ActorCriticPolicy
from sb3_axiom.replay import Batch

_check_noise = checks.instance_of(ActionNoise, 'an SB3 ActionNoise, "auto" or None')


class ActorCriticAlgorithm(AxiomAlgorithm):
    """
    :param td_loss: "huber" or "mse"; by default Huber with ``per`` (Fujimoto et al. 2020) and otherwise squared.
    :param bc_weight: The weight of behaviour cloning on the demonstrations (Fujimoto and Gu 2021).
    """

    action_noise: Any = argument("auto", checks.optional(checks.unless(checks.is_auto, _check_noise)))
    policy_delay: int = argument(2, checks.positive_count)
    target_policy_noise: float = argument(0.2, checks.size)
    target_noise_clip: float = argument(0.5, checks.size)
    per: bool = argument(False, checks.check_flag, changes="on load")
    td_loss: str | None = argument(None, losses.check_td_loss)
    bc_weight: float = argument(1.0, checks.size, needs="demos")

    policy: ActorCriticPolicy
    default_policy: ClassVar[type[ActorCriticPolicy]] = ActorCriticPolicy
    action_kind = "continuous"
    sb3_defaults: ClassVar = AxiomAlgorithm.sb3_defaults | {
        "learning_rate": 1e-3,
        "buffer_size": 1_000_000,
        "learning_starts": 100,
        "batch_size": 256,
        "tau": 0.005,
        "train_freq": 1,
        "action_noise": None,
        "n_steps": 1,
    }
    preactivation_penalty = 0.0
    #: σ of ``action_noise="auto"``.
    parameter_noise = 0.1

    @property
    def actor(self) -> Actor:  # type: ignore[override]
        return self.policy.actor

    @property
    def actor_target(self) -> Actor:
        return self.policy.actor_target

    @property
    def critic(self) -> Critic:
        return self.policy.critic

    @property
    def critic_target(self) -> Critic:
        return self.policy.critic_target

    def phases(self) -> Sequence[Phase]:
        policy, delay = self.policy, self.policy_delay
        critic, actor = policy.critic, policy.actor
        return [
            Phase("critic", self.critic_phase, critic.optimizer, critic, policy.critic_target, target_every=delay),
            Phase(
                "actor", self.actor_loss, actor.optimizer, actor, policy.actor_target, every=delay, target_every=delay
            ),
        ]

    def noise(self) -> dict[str, int]:
        return {"smoothing": self.policy.action_codec.n_parameters}

    def compute_target(self, batch: Batch) -> th.Tensor:
        """``y = R + γ^k · (1 − terminated) · min_i Q_target,i(s', a')``, with ``a'`` the target actor's, smoothed."""
        limit = self.target_noise_clip
        smoothing = (batch.noise["smoothing"] * self.target_policy_noise).clamp(-limit, limit) if batch.noise else 0
        parameters = (self.actor_target(batch.next_observations) + smoothing).clamp(-1, 1)
        next_values = self.critic_target.of(batch.next_observations, self._next_choices(batch, parameters), parameters)
        return batch.bootstrap(next_values.min(dim=1, keepdim=True).values)

    def critic_loss(self, batch: Batch, target: th.Tensor) -> Loss:
        values = self.critic.of(batch.observations, batch.choices, batch.parameters)
        sample_losses = losses.td_loss(values, target.expand_as(values), self._td_loss_kind).sum(dim=1)
        td_errors = (values.detach() - target).abs().amax(dim=1)
        metrics = {"td_error": td_errors.mean(), "q_mean": values.detach()[:, 0].mean()}
        return Loss((batch.weights * sample_losses).mean(), metrics, td_errors)

    def actor_loss(self, batch: Batch) -> Loss:
        preactivations = self.actor.preactivations(batch.observations)
        parameters = preactivations.tanh()
        with th.no_grad():
            features = self.critic.features(batch.observations)
        q = self._actor_objective(batch, self.critic.scores(features, parameters))
        total, metrics = -q.mean(), {}
        if self.imitates:
            errors = ((parameters - batch.parameters) * self._own(batch.choices)).square().sum(dim=1)
            metrics["bc_loss"] = self._cloning_weight * losses.mean_over(errors, batch.is_demo)
            total = total / (q.detach().abs().mean() + 1e-6) + metrics["bc_loss"]
        if self.preactivation_penalty:
            total = total + self.preactivation_penalty * preactivations.square().mean()
        return Loss(total, metrics)

    # Where the hybrid algorithm differs.

    def _next_choices(self, batch: Batch, parameters: th.Tensor) -> th.Tensor:
        return batch.choices  # There are none.

    def _actor_objective(self, batch: Batch, scores: th.Tensor) -> th.Tensor:
        """``[batch]``: what the actor maximises, given the first critic's values."""
        return scores[:, 0]

    def _own(self, choices: th.Tensor) -> th.Tensor | float:
        """1 for the parameters that belong to each sample's choice."""
        return 1.0

    @property
    def _cloning_weight(self) -> float:
        return self.bc_weight / self.policy.action_codec.n_parameters

    @property
    def _td_loss_kind(self) -> str:
        return self.td_loss or ("huber" if self.per else "mse")

    def perturb_parameters(self, rows: np.ndarray, action_noise: Any, rng: np.random.Generator) -> None:
        if action_noise is None:
            return
        parameters = rows[:, self.policy.action_codec.n_branches :]
        noise = action_noise() if callable(action_noise) else rng.normal(0, self.parameter_noise, parameters.shape)
        if np.size(noise) not in (len(rows), parameters.size):
            raise ValueError(
                f"action_noise gives shape {np.shape(noise)}, and an action has {parameters.shape[1]} parameters"
            )
        parameters += np.reshape(noise, (len(rows), -1))
        np.minimum(np.maximum(parameters, -1, out=parameters), 1, out=parameters)

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        names, variables = super()._get_torch_save_params()  # Under SB3's names.
        return [
            x.removeprefix("policy.") if x in ("policy.actor.optimizer", "policy.critic.optimizer") else x
            for x in names
        ], variables
