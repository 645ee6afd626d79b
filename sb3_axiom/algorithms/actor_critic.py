"""Deterministic policy gradients with twin critics: the update behind TD3, DDPG and the hybrid algorithm."""

from typing import Any, ClassVar

import numpy as np
import torch as th
from stable_baselines3.common.noise import ActionNoise

from sb3_axiom import losses
from sb3_axiom.algorithms.base import AxiomAlgorithm
from sb3_axiom.engines import Engine, Loss, Settings
from sb3_axiom.networks.actor_critic import Actor, Critic
from sb3_axiom.policies import ActorCriticPolicy
from sb3_axiom.replay import Batch


class ActorCriticAlgorithm(AxiomAlgorithm):
    """
    :param td_loss: "huber" or "mse"; by default Huber with ``per`` (Fujimoto et al. 2020) and otherwise squared.
    :param bc_weight: The weight of behaviour cloning on the demonstrations (Fujimoto and Gu 2021).
    """

    policy: ActorCriticPolicy
    default_policy: ClassVar[type[ActorCriticPolicy]] = ActorCriticPolicy
    action_kind = "continuous"
    loss_name = "critic_loss"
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

    def __init__(
        self,
        *,
        action_noise: ActionNoise | str | None,
        policy_delay: int,
        target_policy_noise: float,
        target_noise_clip: float,
        per: bool = False,
        td_loss: str | None = None,
        bc_weight: float = 1.0,
        **kwargs: Any,
    ) -> None:
        self.policy_delay, self.td_loss, self.bc_weight = policy_delay, td_loss, bc_weight
        self.target_policy_noise, self.target_noise_clip = target_policy_noise, target_noise_clip
        super().__init__(action_noise=action_noise, per=per, **kwargs)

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

    def compute_target(self, batch: Batch) -> th.Tensor:
        """``y = R + γ^k · (1 − terminated) · min_i Q_target,i(s', a')``, with ``a'`` the target actor's, smoothed."""
        smoothing = self.policy.noise_layout.current.smoothing
        parameters = (self.actor_target(batch.next_observations) + (0 if smoothing is None else smoothing)).clamp(-1, 1)
        features = self.critic_target.features(batch.next_observations)
        next_values = self.critic_target(features, self._next_choices(batch, parameters), parameters)
        return batch.bootstrap(next_values.min(dim=1, keepdim=True).values)

    def critic_loss(self, batch: Batch, target: th.Tensor) -> Loss:
        values = self.critic(self.critic.features(batch.observations), batch.choices, batch.parameters)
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

    def settings(self) -> Settings:
        return Settings(
            self.max_grad_norm,
            self.max_grad_value,
            self._td_loss_kind,
            imitates=self.imitates,
            cloning_weight=self._cloning_weight,
            preactivation_penalty=self.preactivation_penalty,
        )

    def _update(self, engine: Engine, batch: Batch) -> tuple[np.ndarray, dict[str, float]]:
        smoothing = self._rng.standard_normal(batch.parameters.shape, np.float32)
        smoothing *= self.target_policy_noise
        _clip(smoothing, self.target_noise_clip)
        is_due = (self._n_updates + 1) % self.policy_delay == 0
        result = engine.update(batch, self.policy.noise_layout.for_update(self._rng, len(smoothing), smoothing), is_due)
        if is_due:
            engine.sync_targets(self.tau)
        return result

    def _perturb_parameters(self, rows: np.ndarray, action_noise: Any, rng: np.random.Generator) -> None:
        if action_noise is None:
            return
        parameters = rows[:, self.policy.action_codec.n_branches :]
        noise = action_noise() if callable(action_noise) else rng.normal(0, self.parameter_noise, parameters.shape)
        if np.size(noise) not in (len(rows), parameters.size):
            raise ValueError(
                f"action_noise gives shape {np.shape(noise)}, and an action has {parameters.shape[1]} parameters"
            )
        parameters += np.reshape(noise, (len(rows), -1))
        _clip(parameters, 1)

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "actor.optimizer", "critic.optimizer"], []


def _clip(values: np.ndarray, limit: float) -> None:
    np.minimum(np.maximum(values, -limit, out=values), limit, out=values)
