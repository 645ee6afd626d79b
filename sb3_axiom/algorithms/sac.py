"""Soft actor-critic, with a learned temperature (Haarnoja et al. 2018)."""

import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from sb3_axiom import checks
from sb3_axiom.algorithms.actor_critic import FALLING_RATE, ActorCriticAlgorithm
from sb3_axiom.learner.config import declared, passed_on, refuse_idle, takes_declared
from sb3_axiom.learner.parts import method_of
from sb3_axiom.learner.phases import Loss, Phase, keeps_constraints
from sb3_axiom.networks import GaussianActor, Tensors, losses
from sb3_axiom.policies.sac import SDE_KEYS, SACPolicy
from sb3_axiom.replay import Batch

#: In [-1, 1]. Under a tighter ``max_change`` the noise shrinks in proportion: α would otherwise grow without bound, to
#: keep up an entropy that never reaches the env.
_WIDE_REACH = 0.2


def _auto(value: Any) -> float | None:
    """1 for "auto", x for "auto_x", and None for a number."""
    return float(value.removeprefix("auto_") if value != "auto" else 1) if isinstance(value, str) else None


def _check_auto(name: str, value: Any, low: float) -> None:
    if not isinstance(value, str):
        return checks.check_number(name, value, low, 1e30)
    with suppress(ValueError):
        if value.startswith("auto") and 0 < (_auto(value) or 0) < math.inf:
            return None
    raise ValueError(f'{name} must be a number, "auto", or "auto_" and a positive number, not {value!r}')


def _take_up_ent_coef(model: "AxiomSAC") -> None:
    model.policy.start_temperature(_auto(model.ent_coef))
    model.policy.fixed_ent_coef.fill_(0 if isinstance(model.ent_coef, str) else model.ent_coef)


def _take_up_target_entropy(model: "AxiomSAC") -> None:
    """As in SB3, it becomes a number."""
    if (each := _auto(model.target_entropy)) is None:
        vars(model)["target_entropy"] = float(model.target_entropy)
        return
    half_span = model.policy.action_codec.half_span
    reach = np.ravel(math.inf if model.max_change is None else model.max_change) / half_span.clip(1e-30)
    vars(model)["target_entropy"] = float((np.log(np.minimum(reach / _WIDE_REACH, 1)) - each).sum())


class AxiomSAC(ActorCriticAlgorithm):
    """SAC for Box actions. It takes every argument of SB3's ``SAC``.

    :param action_noise: One of SB3's, on top of the policy's own randomness.
    :param ent_coef: The temperature α. A number is fixed, and in the environment's reward units. "auto_x" is learned,
        from x in the scaled units of training, and "auto" from 1.
    :param target_entropy: What a learned α steers the entropy to: a number, "auto_x" for −x for each dimension of the
        action, or "auto" for −1 each. Both are lower where ``max_change`` is under a tenth of the range.
    :param target_update_interval: Move the critics' targets after every so many updates.
    :param actor_pessimism: As ``pessimism``, for the value that the actor maximises.
    :param use_sde: Explore with smooth, state-dependent noise (gSDE; Raffin et al. 2021).
    :param sde_sample_freq: Draw that noise anew after so many steps; -1 for once in each rollout.
    :param use_sde_at_warmup: Use it in the warm-up too, in place of uniform actions.
    """

    ent_coef: str | float = declared(partial(_check_auto, low=0), then=_take_up_ent_coef)
    target_entropy: str | float = declared(partial(_check_auto, low=-1e30), then=_take_up_target_entropy)
    target_update_interval: int = declared(checks.positive_count)
    actor_pessimism: float = declared(checks.share)
    use_sde: bool = declared(checks.check_flag, changes="never")
    sde_sample_freq: int = declared(partial(checks.check_integer, low=-1), needs="use_sde")
    use_sde_at_warmup: bool = declared(checks.check_flag, needs="use_sde")

    policy: SACPolicy
    default_policy = SACPolicy
    actor: GaussianActor

    @takes_declared
    def __init__(
        self,
        policy: str | type[SACPolicy],
        env: GymEnv | str | None,
        learning_rate: float | Schedule = FALLING_RATE,
        buffer_size: int = 1_000_000,
        learning_starts: int | str = "auto",
        batch_size: int = 128,
        tau: float = 0.02,
        gamma: float | str = "auto",
        train_freq: int | tuple[int, str] = 1,
        gradient_steps: int = 3,
        action_noise: ActionNoise | str | None = None,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int | str = "auto",
        ent_coef: str | float = "auto_0.1",
        target_update_interval: int = 1,
        target_entropy: str | float = "auto",
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        use_sde_at_warmup: bool = False,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        policy_delay: int = 2,
        actor_pessimism: float = 0.0,
        pessimism: float = 1.0,
        td_loss: str | None = None,
        bc_weight: float = 1.0,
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

    def phases(self) -> Sequence[Phase]:
        critic, actor, delay, interval = self.critic, self.actor, self.policy_delay, self.target_update_interval
        phases = [
            Phase("critic", self.critic_phase, critic.optimizer, critic, self.critic_target, target_every=interval),
            Phase("actor", self.actor_loss, actor.optimizer, actor, every=delay),
            Phase("ent_coef", self.ent_coef_loss, self.policy.ent_coef_optimizer, every=delay),
        ]
        return phases if isinstance(self.ent_coef, str) else phases[:2]

    def noise(self) -> dict[str, int]:
        return dict.fromkeys(["action", "next_action"], self.policy.action_codec.n_parameters)

    def acting_noise(self) -> dict[str, int]:
        return {"action": self.policy.action_codec.n_parameters}

    def explore(self, observations: Tensors, noise: Tensors) -> th.Tensor:
        with self.actor.drawing(noise["action"]):
            return super().explore(observations, noise)

    def temperature(self) -> th.Tensor:
        """α, in the scaled units of training, with no gradient."""
        policy = self.policy
        if isinstance(self.ent_coef, str):
            return policy.log_ent_coef.detach().exp()
        return policy.fixed_ent_coef.reshape(1) * policy.reward_scale.factor

    @keeps_constraints
    def compute_target(self, batch: Batch) -> th.Tensor:
        """``y = R + γ^k · (1 − terminated) · (Q_target(s', a') − α·log π(a'|s'))``, with ``a'`` drawn from the actor."""
        following, alpha = batch.next_observations, method_of(self, "temperature")()
        sample = self.actor.sample(following, batch.noise.get("next_action"))
        values = self.critic_target.of(
            following, batch.choices, self.policy.constraints.project(following, sample.parameters)
        )
        return batch.bootstrap(losses.pessimistic(values, self.pessimism) - alpha * sample.log_prob())

    def critic_loss(self, batch: Batch, target: th.Tensor) -> Loss:
        """Half of TD3's, as in SB3."""
        loss = super().critic_loss(batch, target)
        return loss._replace(total=0.5 * loss.total)

    def actor_loss(self, batch: Batch) -> Loss:
        """``α·log π(a|s) − Q(s, a)``, with ``a`` drawn from the actor."""
        observations, alpha = batch.observations, method_of(self, "temperature")()
        sample = self.actor.sample(observations, batch.noise.get("action"))
        values = self.critic.of(
            observations, batch.choices, self.policy.constraints.project(observations, sample.parameters)
        )
        q, log_prob = losses.pessimistic(values, self.actor_pessimism), sample.log_prob()
        entropy = -log_prob.detach().mean()
        self.policy.entropy.copy_(entropy)  # For the next phase, which would otherwise need a pass of its own.
        loss = Loss((alpha * log_prob - q).mean(), {"ent_coef": alpha, "entropy": entropy})
        greedy = sample.mean.tanh()
        return self._with_cloning(self._with_moves(loss, batch, greedy), batch, greedy, q)

    def ent_coef_loss(self, batch: Batch) -> Loss:
        """``log α · (entropy − target_entropy)``."""
        return Loss(self.policy.log_ent_coef * (self.policy.entropy - self.target_entropy))  # type: ignore[operator]

    # SB3's names. Each of its ways to fix the temperature, or to learn it afresh, acts here too.

    @property
    def ent_coef_tensor(self) -> th.Tensor:
        if isinstance(self.ent_coef, str):
            return self.policy.log_ent_coef.detach().exp()[0] / self.policy.reward_scale.factor
        return self.policy.fixed_ent_coef

    @ent_coef_tensor.setter
    def ent_coef_tensor(self, value: th.Tensor) -> None:
        self.ent_coef = float(value)
        _take_up_ent_coef(self)

    @property
    def log_ent_coef(self) -> th.Tensor | None:
        return self.policy.log_ent_coef if isinstance(self.ent_coef, str) else None

    @log_ent_coef.setter
    def log_ent_coef(self, value: th.Tensor | None) -> None:
        if value is None:
            self.ent_coef_tensor = self.ent_coef_tensor
        else:
            self.ent_coef = self.ent_coef if isinstance(self.ent_coef, str) else "auto"
            self.policy.log_ent_coef.data.copy_(value.detach().reshape(1))

    @property
    def ent_coef_optimizer(self) -> th.optim.Optimizer | None:
        return self.policy.ent_coef_optimizer if isinstance(self.ent_coef, str) else None

    @ent_coef_optimizer.setter
    def ent_coef_optimizer(self, optimizer: th.optim.Optimizer | None) -> None:
        if optimizer is None:
            self.log_ent_coef = None
        elif optimizer.param_groups[0]["params"][0] is self.policy.log_ent_coef:
            self.policy.ent_coef_optimizer = optimizer
        else:
            raise ValueError("ent_coef_optimizer must train model.log_ent_coef; assign that first, and then give it")

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        names, variables = super()._get_torch_save_params()
        return names, variables if isinstance(self.ent_coef, str) else [*variables, "ent_coef_tensor"]

    def _check_arguments(self, given: Collection[str]) -> None:
        super()._check_arguments(given)
        for key in () if self.use_sde or self._axiom.is_built else self.policy_kwargs.keys() & SDE_KEYS:
            refuse_idle(self, f"policy_kwargs[{key!r}]", self.policy_kwargs[key], "use_sde=True")
        if "target_entropy" in given and self.target_entropy != "auto" and not isinstance(self.ent_coef, str):
            refuse_idle(self, "target_entropy", self.target_entropy, 'ent_coef="auto"')

    def _policy_arguments(self) -> dict[str, Any]:
        return super()._policy_arguments() | {"use_sde": self.use_sde}

    def _setup_model(self) -> None:
        super()._setup_model()
        _take_up_ent_coef(self)
        _take_up_target_entropy(self)
        if self.use_sde:
            self.actor.rng = self._axiom.rng  # type: ignore[assignment]
