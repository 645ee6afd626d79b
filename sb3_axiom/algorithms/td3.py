"""Twin delayed DDPG (Fujimoto et al. 2018)."""

from typing import Any, ClassVar

import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from sb3_axiom.algorithms.actor_critic import ActorCriticAlgorithm
from sb3_axiom.algorithms.continuous import FALLING_RATE
from sb3_axiom.learner.config import passed_on
from sb3_axiom.policies import ActorCriticPolicy


class AxiomTD3(ActorCriticAlgorithm):
    """TD3 for Box actions.

    It takes every argument of SB3's ``TD3``, with the same meaning, and the keywords of ``ContinuousAlgorithm`` and
    ``AlgorithmSpec``.

    :param action_noise: One of SB3's, None, or "auto" for Gaussian noise of 0.1 on actions scaled to [-1, 1].
    """

    sb3_defaults: ClassVar = ActorCriticAlgorithm.sb3_defaults | {"policy_delay": 2}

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
        policy_delay: int = 2,
        target_policy_noise: float = 0.2,
        target_noise_clip: float = 0.5,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**passed_on(locals()))
