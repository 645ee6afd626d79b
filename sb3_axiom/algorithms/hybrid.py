"""A discrete choice with continuous parameters (Xiong et al. 2018; Bester et al. 2019)."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from sb3_axiom import checks
from sb3_axiom.algorithms import choices
from sb3_axiom.algorithms.actor_critic import ActorCriticAlgorithm
from sb3_axiom.learner.config import declared, passed_on, takes_declared
from sb3_axiom.learner.phases import Loss
from sb3_axiom.policies import HybridPolicy
from sb3_axiom.replay import Batch


class AxiomHybrid(ActorCriticAlgorithm):
    """Parameterised actions: an actor gives every choice its parameters, and twin Q-networks score the choices with them.

    The action space is a Tuple or Dict: ``(Discrete, (Box, ...))`` or ``(Discrete, Box, Box, ...)`` gives each choice
    its own parameters, ``(Discrete, Box)`` shares one vector, and ``(Discrete, Discrete, Box)`` has several choices.

    :param parameter_noise: σ of the Gaussian around the actor's output, which exploration samples.
    :param action_noise: One of SB3's, for all parameters end to end, in place of that Gaussian.
    :param bc_weight: The weight of a demonstration's negative log-likelihood under that Gaussian.
    :param exploration_fraction: The share of the run over which ε, the chance of a wholly random action, falls.
    :param exploration_initial_eps: The first ε.
    :param exploration_final_eps: The last ε.
    :param double: The online critic makes the next choice, and the targets value it.
    :param dueling: Give each critic a head for the state's value and one for the advantages.
    :param noisy: Explore through learned noise on the critics' weights, in place of ε.
    :param margin: By how much a demonstrated choice's value should lead, in scaled units.
    :param margin_weight: The weight of that loss.
    :param support: Make only the choices that the log made at least this often, relative to its commonest in that state.
    """

    parameter_noise: float = declared(checks.positive_size)
    exploration_fraction: float = declared(checks.size, then=choices.explore_again)
    exploration_initial_eps: float = declared(checks.share, then=choices.explore_again)
    exploration_final_eps: float = declared(checks.share, then=choices.plan_exploration)
    double: bool = declared(checks.check_flag)
    dueling: bool = declared(checks.check_flag, changes="never")
    noisy: bool = declared(checks.check_flag, changes="never")
    margin: float = declared(checks.size, needs="demos")
    margin_weight: float = declared(checks.size, needs="demos")
    support: float | None = declared(checks.optional(checks.share), then=choices.take_up_support)

    policy: HybridPolicy
    default_policy = HybridPolicy
    horizons = ((0.99, 1), (0.96, 3), (0.9, 1))
    action_kind = "hybrid"
    default_network: dict[str, Any] = {}  # noqa: RUF012
    exploration_schedule: Schedule

    @takes_declared
    def __init__(
        self,
        policy: str | type[HybridPolicy],
        env: GymEnv | str | None,
        learning_rate: float | Schedule = 1e-3,
        buffer_size: int = 100_000,
        learning_starts: int | str = 1000,
        batch_size: int = 128,
        tau: float = 0.01,
        gamma: float | str = "auto",
        train_freq: int | tuple[int, str] = 1,
        gradient_steps: int = 1,
        action_noise: ActionNoise | str | None = None,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int | str = "auto",
        policy_delay: int = 2,
        target_policy_noise: float = 0.1,
        target_noise_clip: float = 0.25,
        exploration_fraction: float = 0.3,
        exploration_initial_eps: float = 1.0,
        exploration_final_eps: float = 0.05,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        parameter_noise: float = 0.1,
        double: bool = True,
        dueling: bool = True,
        noisy: bool = False,
        margin: float = 0.8,
        margin_weight: float = 1.0,
        support: float | None = None,
        pessimism: float = 1.0,
        td_loss: str | None = None,
        bc_weight: float = 0.1,
        preactivation_penalty: float = 1e-3,
        per: bool = True,
        per_alpha: float = 0.6,
        per_beta: float = 0.4,
        per_beta_steps: int | None = None,
        per_eps: float = 1e-3,
        demos: Any = None,
        demo_fraction: float = 0.25,
        demo_priority_bonus: float = 0.3,
        pretrain_steps: int = 1000,
        fade_imitation: bool = True,
        traps: Any = None,
        trap_aware: bool = False,
        trap_penalty: float = 0.0,
        priority_rules: Sequence[Any] | None = None,
        info_keys: Sequence[str] | None = None,
        limits: Mapping[str, Any] | None = None,
        constraints: Sequence[Any] | None = None,
        reward_terms: Sequence[Any] | None = None,
        observation_stages: Sequence[Any] | None = None,
        memory: bool | int | Mapping[str, Any] = False,
        max_change: float | Sequence[float] | None = None,
        move_penalty: float = 0.25,
        max_rows: int | None = None,
        normalize_obs: bool = True,
        reward_scale: float | str = "auto",
        max_grad_norm: float | None = None,
        max_grad_value: float | None = None,
        keep_best: bool = False,
        engine: str = "auto",
        mixed_precision: bool = False,
    ) -> None:
        super().__init__(**passed_on(locals()))

    def _next_choices(self, batch: Batch, parameters: th.Tensor) -> th.Tensor:
        chooser = self.critic if self.double else self.critic_target
        scores = chooser.scores(chooser.features(batch.next_observations), parameters)
        return self.policy.constraints.choose(batch.next_observations, scores)

    def _own(self, choices: th.Tensor) -> th.Tensor | float:
        return 1.0 if self.critic.ownership is None else self.critic.ownership[choices[:, 0]]

    def critic_loss(self, batch: Batch, target: th.Tensor) -> Loss:
        loss = super().critic_loss(batch, target)
        if not self.imitates:
            return loss
        # The expert's choice, with the expert's parameters, should beat the others with the actor's.
        with th.no_grad():
            parameters = th.lerp(self.actor(batch.observations), batch.parameters, self._own(batch.choices))
        return choices.with_margin(
            self, loss, batch, self.critic.scores(self.critic.features(batch.observations), parameters)
        )

    def _actor_objective(self, batch: Batch, scores: th.Tensor) -> th.Tensor:
        with th.no_grad():
            mask, branches = self.policy.constraints.candidates(batch.observations, scores), self.policy.branches
        if self.critic.ownership is None:
            # One vector cannot be the best for every choice, so it is trained for the choice that would be made.
            return branches.pick(scores, branches.greedy(scores, mask)).sum(dim=1)
        return (scores if mask is None else scores * mask).sum(dim=1)

    def _cloning_weight(self) -> float:
        return self.bc_weight / (2 * self.parameter_noise**2)

    def perturb_parameters(self, rows: np.ndarray, action_noise: Any, rng: np.random.Generator) -> None:
        super().perturb_parameters(rows, action_noise or "auto", rng)

    def q_values(self, observation: Any, state: tuple[np.ndarray, ...] | None = None) -> np.ndarray:
        """``[..., choices]``: each one's value with the actor's parameters, in reward units. No mask is applied."""
        return self._values(observation, state, "q_values")

    def _check_arguments(self, given: Collection[str]) -> None:
        super()._check_arguments(given)
        is_changed = self.parameter_noise != self._schema.defaults["parameter_noise"]
        if callable(self.action_noise) and self.demos is None and is_changed:
            raise ValueError("action_noise takes the place of parameter_noise; give one of them")

    def _policy_arguments(self) -> dict[str, Any]:
        return super()._policy_arguments() | {"dueling": self.dueling, "noisy": self.noisy}

    def _setup_model(self) -> None:
        super()._setup_model()
        choices.plan_exploration(self)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), *([] if choices.has_own_schedule(self) else ["exploration_schedule"])]
