"""Deep deterministic policy gradient (Lillicrap et al. 2016)."""

from typing import Any

import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from sb3_axiom.algorithms.actor_critic import ActorCriticAlgorithm
from sb3_axiom.algorithms.continuous import FALLING_RATE
from sb3_axiom.learner.config import passed_on
from sb3_axiom.policies import ActorCriticPolicy


class AxiomDDPG(ActorCriticAlgorithm):
    """DDPG for Box actions: ``AxiomTD3`` with one critic, no delay and no target noise."""

    policy_delay, target_policy_noise, target_noise_clip = 1, 0.0, 0.0

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str | None,
        learning_rate: float | Schedule = FALLING_RATE,
        buffer_size: int = 1_000_000,
        learning_starts: int | str = "auto",
        batch_size: int = 128,
        tau: float = 0.02,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] = 1,
        gradient_steps: int = 3,
        action_noise: ActionNoise | str | None = "auto",
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int = 2,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        stats_window_size: int = 100,
        **kwargs: Any,
    ) -> None:
        super().__init__(**passed_on(locals()))

    def _policy_arguments(self) -> dict[str, Any]:
        return {**super()._policy_arguments(), "n_critics": self.policy_kwargs.get("n_critics", 1)}
