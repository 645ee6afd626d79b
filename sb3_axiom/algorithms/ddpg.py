"""Deep deterministic policy gradient (Lillicrap et al. 2016)."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from sb3_axiom.algorithms.actor_critic import FALLING_RATE, ActorCriticAlgorithm
from sb3_axiom.learner.config import passed_on, takes_declared
from sb3_axiom.policies import ActorCriticPolicy


class AxiomDDPG(ActorCriticAlgorithm):
    """DDPG for Box actions: ``AxiomTD3`` with one critic, no delay and no target noise."""

    default_policy = ActorCriticPolicy
    policy_delay, target_policy_noise, target_noise_clip = 1, 0.0, 0.0

    @takes_declared
    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str | None,
        learning_rate: float | Schedule = FALLING_RATE,
        buffer_size: int = 1_000_000,
        learning_starts: int | str = "auto",
        batch_size: int = 128,
        tau: float = 0.02,
        gamma: float | str = "auto",
        train_freq: int | tuple[int, str] = 1,
        gradient_steps: int = 3,
        action_noise: ActionNoise | str | None = "auto",
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int | str = "auto",
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        stats_window_size: int = 100,
        pessimism: float = 1.0,
        td_loss: str | None = None,
        bc_weight: float = 1.0,
        preactivation_penalty: float = 1e-3,
        per: bool = False,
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

    def _policy_arguments(self) -> dict[str, Any]:
        return super()._policy_arguments() | {"n_critics": self.policy_kwargs.get("n_critics", 1)}
