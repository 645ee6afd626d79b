"""A discrete choice with continuous parameters (Xiong et al. 2018; Bester et al. 2019)."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from sb3_axiom import checks
from sb3_axiom.algorithms.actor_critic import ActorCriticAlgorithm
from sb3_axiom.algorithms.choices import ChoiceAlgorithm
from sb3_axiom.learner.config import argument, passed_on
from sb3_axiom.learner.phases import Loss, Phase
from sb3_axiom.policies import HybridPolicy
from sb3_axiom.replay import Batch
from sb3_axiom.spaces import MASK_KEY


class AxiomHybrid(ChoiceAlgorithm, ActorCriticAlgorithm):
    """An actor gives every choice its parameters, and twin Q-networks score the choices with them.

    The action space is a Tuple or Dict: ``(Discrete, (Box, ...))`` or ``(Discrete, Box, Box, ...)`` gives each choice
    its own parameters, ``(Discrete, Box)`` shares one vector, and ``(Discrete, Discrete, Box)`` has several choices.
    It takes TD3's arguments, DQN's for exploration, and the keywords of its base classes.

    :param parameter_noise: σ of the Gaussian around the actor's output, which exploration samples.
    :param action_noise: One of SB3's, for all parameters end to end, in place of that Gaussian.
    :param bc_weight: The weight of a demonstration's negative log-likelihood under that Gaussian.
    """

    parameter_noise: float = argument(0.1, checks.positive_size)

    policy: HybridPolicy
    default_policy = HybridPolicy
    action_kind = "hybrid"
    sb3_defaults: ClassVar = (
        ActorCriticAlgorithm.sb3_defaults | ChoiceAlgorithm.sb3_defaults | {"preactivation_penalty": 1e-3}
    )
    default_network: dict[str, Any] = {}  # noqa: RUF012
    implied_attributes: ClassVar = {}

    def __init__(
        self,
        policy: str | type[HybridPolicy],
        env: GymEnv | str | None,
        learning_rate: float | Schedule = 1e-3,
        buffer_size: int = 100_000,
        learning_starts: int = 1000,
        batch_size: int = 128,
        tau: float = 0.01,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] = 1,
        gradient_steps: int = 1,
        action_noise: ActionNoise | None = None,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int = 1,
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
        per: bool = True,
        parameter_noise: float = 0.1,
        bc_weight: float = 0.1,
        **kwargs: Any,
    ) -> None:
        super().__init__(**passed_on(locals()))

    def validate(self) -> None:
        super().validate()
        if (
            callable(self.action_noise)
            and self.demos is None
            and self.parameter_noise != self.defaults()["parameter_noise"]
        ):
            raise ValueError("action_noise takes the place of parameter_noise; give one of them")

    def phases(self) -> Sequence[Phase]:
        return [*super().phases(), *self._support_phases()]

    def _next_choices(self, batch: Batch, parameters: th.Tensor) -> th.Tensor:
        chooser = self.critic if self.double else self.critic_target
        scores = chooser.scores(chooser.features(batch.next_observations), parameters)
        return self.policy.branches.greedy(scores, batch.next_observations.get(MASK_KEY))

    def _own(self, choices: th.Tensor) -> th.Tensor | float:
        return 1.0 if self.critic.ownership is None else self.critic.ownership[choices[:, 0]]

    def critic_loss(self, batch: Batch, target: th.Tensor) -> Loss:
        loss = super().critic_loss(batch, target)
        if not self.imitates:
            return loss
        # The expert's choice, with the expert's parameters, should beat the others with the actor's.
        with th.no_grad():
            parameters = th.lerp(self.actor(batch.observations), batch.parameters, self._own(batch.choices))
        return self._with_margin(loss, batch, self.critic.scores(self.critic.features(batch.observations), parameters))

    def _actor_objective(self, batch: Batch, scores: th.Tensor) -> th.Tensor:
        with th.no_grad():
            mask, branches = self.policy.within_support(batch.observations).get(MASK_KEY), self.policy.branches
        if self.critic.ownership is None:
            # One vector cannot be the best for every choice, so it is trained for the choice that would be made.
            return branches.pick(scores, branches.greedy(scores, mask)).sum(dim=1)
        return (scores if mask is None else scores * mask.flatten(1).bool()).sum(dim=1)

    @property
    def _cloning_weight(self) -> float:
        return self.bc_weight / (2 * self.parameter_noise**2)

    def perturb_parameters(self, rows: np.ndarray, action_noise: Any, rng: np.random.Generator) -> None:
        super().perturb_parameters(rows, action_noise or "auto", rng)
