"""Learning from the replay buffer: the one ``train()``, which every family and both engines go through."""

import math
import warnings
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import MaybeCallback

from sb3_axiom.algorithms import arguments
from sb3_axiom.algorithms.rollouts import RolloutAlgorithm
from sb3_axiom.checks import check_integer, check_number
from sb3_axiom.engines import Engine, EngineChoice, Loss, Settings
from sb3_axiom.replay import AxiomReplayBuffer, Batch
from sb3_axiom.replay.foreign import draw_foreign

Self = TypeVar("Self", bound="TrainingAlgorithm")

#: Every so many updates, the scaling takes in new experience and the choice of engine is looked at again.
REVIEW_INTERVAL = 256
DEFAULT_TIMESTEPS = 100_000


class TrainingAlgorithm(RolloutAlgorithm):
    """The part of ``AxiomAlgorithm`` that draws batches and hands them to an engine."""

    #: SB3's name for the logged TD loss.
    loss_name: ClassVar[str] = "loss"

    # The constructor's arguments that are read here.
    per: bool
    per_beta: float
    per_beta_steps: int | None
    pretrain_steps: int
    traps: Any
    trap_penalty: float
    normalize_obs: bool
    reward_scale: float | str

    _engines: EngineChoice
    _built_with: dict[str, Any]
    _scaling_is_due = True
    _is_learning = False
    _is_pretrained = False
    _had_demos = False

    @property
    def active_engine(self) -> str:
        """Which engine runs: "fused" or "torch"."""
        return self._engines.review()

    def _get_engine(self) -> Engine:
        return self._engines.get()

    # Each family's maths. A subclass that overrides one of the first three runs on the torch engine.

    def compute_target(self, batch: Batch) -> th.Tensor:
        """``[batch, quantiles]``, or ``[batch, 1]``: what the values of the batch's actions are trained towards."""
        raise NotImplementedError

    def critic_loss(self, batch: Batch, target: th.Tensor) -> Loss:
        raise NotImplementedError

    def actor_loss(self, batch: Batch) -> Loss:
        raise NotImplementedError

    def settings(self) -> Settings:
        raise NotImplementedError

    def _update(self, engine: Engine, batch: Batch) -> tuple[np.ndarray, dict[str, float]]:
        """Draw the noise for one update, and run it."""
        return engine.update(batch, self.policy.noise_layout.for_update(self._rng, len(batch.rewards)))

    def _on_offline_update(self) -> None:
        """Takes the place of ``_on_step`` after an update of ``pretrain``."""

    # Training

    @property
    def imitates(self) -> bool:
        """Whether the replay buffer holds demonstrations."""
        return getattr(self.replay_buffer, "demos", None) is not None

    @property
    def beta(self) -> float:
        """The exponent of the importance weights, now."""
        progress = self._annealed if self.per_beta_steps is None else min(self._n_updates / self.per_beta_steps, 1.0)
        return self.per_beta + (1 - self.per_beta) * progress

    @property
    def _warms_up_at_random(self) -> bool:
        return not (self._is_fine_tuning or self._is_pretrained or self.imitates)

    def learn(
        self: Self,
        total_timesteps: int = DEFAULT_TIMESTEPS,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """As in SB3, with 100,000 steps by default. After an error or Ctrl-C the model can be used, saved and trained."""
        check_number("total_timesteps", total_timesteps, high=1e18)
        self._review()
        self._is_learning = True
        try:
            name = tb_log_name or type(self).__name__
            super().learn(math.ceil(total_timesteps), callback, log_interval, name, reset_num_timesteps, progress_bar)
        except BaseException:
            self._last_obs = None  # The env may be in the middle of a step.
            raise
        finally:
            self._is_learning = False
        buffer = self.replay_buffer
        if (
            isinstance(buffer, AxiomReplayBuffer)
            and buffer.reader.traps
            and total_timesteps
            and not buffer.reader.n_traps
        ):
            warnings.warn(f"the trap rule ({self.traps or 'info is_trap'}) never fired in this run", stacklevel=2)
        return self

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        result = super()._setup_learn(*args, **kwargs)
        if self._had_demos and not self.imitates:
            warnings.warn(
                "this model was trained with demonstrations, which save() leaves out; to keep imitating them, give "
                "demos to load(), or use load_replay_buffer() or a checkpoint",
                stacklevel=4,
            )
        if self.imitates and not self._is_pretrained:
            self.pretrain(self.pretrain_steps)
        return result

    def train(self, gradient_steps: int, batch_size: int | None = None) -> None:
        """Make ``gradient_steps`` updates, each on a new batch from the replay buffer."""
        if not self._is_learning:
            self._review()
        elif self._is_warming_up:
            return
        self._run_updates(gradient_steps, batch_size or self.batch_size, None)

    def pretrain(self: Self, n_updates: int) -> Self:
        """Update from what the replay buffer holds, with no step in the env. The target's interval counts updates."""
        check_integer("n_updates", n_updates, 0)
        self._review()
        self._run_updates(n_updates, self.batch_size, self._on_offline_update)
        self._is_pretrained = True
        return self

    def _run_updates(self, count: int, batch_size: int, after_each: Callable[[], None] | None) -> None:
        buffer, record, totals = self.replay_buffer, self._logger.record, []
        rate = self.lr_schedule(self._current_progress_remaining)
        for trained in self.policy.trained.values():
            for group in trained.optimizer.param_groups:
                group["lr"] = rate
        normalizer = None if self.env is None else self._get_stepper().normalizer
        for _ in range(count):
            if self._scaling_is_due or self._n_updates % REVIEW_INTERVAL == 0:
                self._update_scaling(normalizer)
                self._engines.is_stale = True
            engine, factor = self._get_engine(), self.policy.reward_scale.factor
            if isinstance(buffer, AxiomReplayBuffer):
                buffer.gamma, buffer.n_steps, buffer.trap_penalty = self.gamma, self.n_steps, self.trap_penalty
                batch, rows = buffer.draw(batch_size, self._rng, self.beta, normalizer, factor)
            else:
                batch = self._draw_foreign(batch_size, normalizer)
                np.multiply(batch.rewards, factor, out=batch.rewards)
            try:
                td_errors, metrics = self._update(engine, batch)
            except FloatingPointError as error:
                raise FloatingPointError(
                    f"at step {self.num_timesteps}, update {self._n_updates + 1}, {error}, so it was not applied; try a "
                    "lower learning_rate, normalize_obs=True or reward_scale='auto'"
                ) from None
            if isinstance(buffer, AxiomReplayBuffer):
                buffer.update_priorities(rows, td_errors)
            self._n_updates += 1
            totals.append(metrics)
            if after_each is not None:
                after_each()
        for name, value in _means(totals).items():
            record(f"train/{self.loss_name if name == 'loss' else name}", value)
        record("train/learning_rate", rate)
        record("train/n_updates", self._n_updates, exclude="tensorboard")

    def _draw_foreign(self, batch_size: int, normalizer: Any) -> Batch:
        assert self.replay_buffer is not None
        codecs = (self.policy.observation_codec, self.policy.action_codec)
        return draw_foreign(self.replay_buffer, batch_size, self.gamma, normalizer, *codecs)

    def _update_scaling(self, normalizer: Any) -> None:
        """Let the statistics behind ``normalize_obs`` and ``reward_scale`` take in the new experience."""
        if isinstance(self.replay_buffer, AxiomReplayBuffer):
            self.policy.measure(self.replay_buffer.unmeasured(self._n_updates == 0, normalizer), self.reward_scale)
        elif self.normalize_obs or self.reward_scale != 1:
            batch = self._draw_foreign(REVIEW_INTERVAL, normalizer)
            self.policy.measure([(batch.observations, batch.rewards)], self.reward_scale)
        self._scaling_is_due = False

    def dump_logs(self) -> None:
        buffer = self.replay_buffer
        if isinstance(buffer, AxiomReplayBuffer) and (self.per or self.imitates or buffer.reader.traps):
            for name, value in buffer.stats().items():
                self.logger.record(f"replay/{name}", value)
            if self.per:
                self.logger.record("replay/beta", self.beta)
        super().dump_logs()

    def _review(self) -> None:
        """Before training: take up what was changed on the model since the last time, or refuse it."""
        changed = [name for name, value in self._built_with.items() if arguments.differs(vars(self)[name], value)]
        if self.trap_penalty and not self._own_buffer("trap_penalty").reader.traps:
            changed.append("trap_penalty")
        if changed:
            raise ValueError(f"{changed[0]} cannot be set on this model now; give it to the constructor, or to load()")
        self._engines.is_stale = True

    def _own_buffer(self, feature: str) -> AxiomReplayBuffer:
        if not isinstance(self.replay_buffer, AxiomReplayBuffer):
            raise ValueError(f"{feature} needs our own replay buffer; leave replay_buffer_class out")
        return self.replay_buffer


def _means(metrics: list[dict[str, float]]) -> dict[str, float]:
    """Each figure's mean over the updates that gave it."""
    if len(metrics) == 1:
        return metrics[0]
    names = {name for figures in metrics for name in figures}
    return {name: float(np.mean([figures[name] for figures in metrics if name in figures])) for name in names}
