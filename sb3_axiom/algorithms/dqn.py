"""Deep Q-learning (Mnih et al. 2015)."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from sb3_axiom.algorithms.q_learning import FALLING_RATE, QLearningAlgorithm
from sb3_axiom.learner.config import declared, passed_on, takes_declared
from sb3_axiom.networks import losses
from sb3_axiom.policies import QPolicy


class AxiomDQN(QLearningAlgorithm):
    """DQN for Discrete, MultiDiscrete and MultiBinary actions; double, dueling, prioritised and 3-step by default.

    It takes every argument of SB3's ``DQN``, with the same meaning.

    :param td_loss: "mse", or SB3's "huber". Huber's flat slope discounts the rare large errors, such as those of an
        episode's end, that a policy most needs to hear of.
    """

    td_loss: str | None = declared(losses.check_td_loss)

    default_policy = QPolicy

    @takes_declared
    def __init__(
        self,
        policy: str | type[QPolicy],
        env: GymEnv | str | None,
        learning_rate: float | Schedule = FALLING_RATE,
        buffer_size: int = 100_000,
        learning_starts: int = 100,
        batch_size: int = 64,
        tau: float = 1.0,
        gamma: float | str = "auto",
        train_freq: int | tuple[int, str] = 1,
        gradient_steps: int = 1,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int | str = "auto",
        target_update_interval: int = 150,
        exploration_fraction: float = 0.4,
        exploration_initial_eps: float = 1.0,
        exploration_final_eps: float = 0.01,
        max_grad_norm: float | None = 10,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        td_loss: str | None = "mse",
        double: bool = True,
        dueling: bool = True,
        noisy: bool = False,
        margin: float = 0.8,
        margin_weight: float = 1.0,
        support: float | None = None,
        budget: dict[str, Any] | None = None,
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
        choose_from: str | None = None,
        max_rows: int | None = None,
        normalize_obs: bool = True,
        reward_scale: float | str = "auto",
        max_grad_value: float | None = None,
        keep_best: bool = False,
        engine: str = "auto",
        mixed_precision: bool = False,
    ) -> None:
        super().__init__(**passed_on(locals()))

    def _td_loss(self, chosen: th.Tensor, target: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        chosen, target = chosen.view(-1), target.reshape(-1)
        return losses.td_loss(chosen, target, self.td_loss or "mse"), (chosen.detach() - target).abs_()
