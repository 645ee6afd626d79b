"""Quantile regression DQN (Dabney et al. 2018)."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from sb3_axiom import checks
from sb3_axiom.algorithms.q_learning import FALLING_RATE, QLearningAlgorithm
from sb3_axiom.learner.config import declared, passed_on, takes_declared
from sb3_axiom.learner.parts import alias, readable
from sb3_axiom.networks import losses
from sb3_axiom.networks.quantiles import QuantileNetwork
from sb3_axiom.policies import QuantilePolicy


def _take_up_risk(model: "AxiomQRDQN") -> None:
    model.policy.risk = model.risk
    if model._follows_sb3 and model.kappa == 1 and "kappa" not in model._axiom.named:
        vars(model)["kappa"] = AxiomQRDQN.defaults()["kappa"]  # SB3's would understate the risk.


class AxiomQRDQN(QLearningAlgorithm):
    """Distributional RL: it learns the quantiles of the return. Double, dueling, prioritised and 3-step by default.

    It takes every argument of sb3-contrib's ``QRDQN``, with the same meaning.

    :param noisy: Explore through learned noise on the weights (Fortunato et al. 2018). ε is then 0, unless an
        exploration argument is given. A ``sigma_init`` in ``policy_kwargs`` turns it on.
    :param kappa: The Huber threshold, in scaled units. Errors below it pull the quantiles towards the mean, so it is kept
        small. sb3-contrib's is 1.
    :param risk: Act and bootstrap on the mean of this worst share of outcomes (CVaR); 1 is the plain mean. It may be
        changed on a trained model.
    """

    kappa: float = declared(checks.positive_size)
    risk: float = declared(checks.positive_share, then=_take_up_risk)

    policy: QuantilePolicy
    default_policy = QuantilePolicy

    # sb3-contrib's names
    quantile_net: QuantileNetwork = alias("quantile_net")
    quantile_net_target: QuantileNetwork = alias("quantile_net_target")
    n_quantiles = readable(lambda model: model.policy.n_quantiles)

    @takes_declared
    def __init__(
        self,
        policy: str | type[QuantilePolicy],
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
        kappa: float = 0.01,
        risk: float = 1.0,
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
        return losses.quantile_huber_loss(chosen, target, self.kappa)

    def quantiles(self, observation: Any, state: tuple[np.ndarray, ...] | None = None) -> np.ndarray:
        """``[..., actions, quantiles]``: each action's return at the levels ``(i + ½) / N``, in reward units.

        Noise is off. Branches lie end to end, and the rows of the chosen actions sum to the whole action's quantiles.
        """
        return self._values(observation, state, "quantiles")

    def _policy_arguments(self) -> dict[str, Any]:
        return super()._policy_arguments() | {"risk": self.risk}
