"""Around the loops of ``learn`` and ``learn_offline``: how a run begins and ends, and what it tells the user."""

import math
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from stable_baselines3.common import utils
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback
from stable_baselines3.common.noise import ActionNoise, VectorizedActionNoise
from stable_baselines3.common.type_aliases import TrainFrequencyUnit

from sb3_axiom.learner.collector import Collector
from sb3_axiom.learner.offline import absent_env

#: After so many steps in which no episode has ended, the logger writes all the same.
LONGEST_SILENCE = 5000
#: With many envs it waits for longer: until each has taken so many.
LONG_EPISODE = 1000

#: ``f(callback, locals, globals)``, which tells the callback that training starts.
Start = Callable[[BaseCallback, dict[str, Any], dict[str, Any]], None]


@contextmanager
def _with_callbacks(given: Any) -> Iterator[Start]:
    started: list[BaseCallback] = []

    def start(callback: BaseCallback, local_variables: dict[str, Any], global_variables: dict[str, Any]) -> None:
        started.append(callback)
        callback.on_training_start(local_variables, global_variables)

    try:
        yield start
    except BaseException:
        _report_error(given)
        raise
    finally:
        if started:  # It is among its own ``locals``, and that circle would keep the model alive.
            started.pop().locals.pop("callback", None)


def _report_error(callback: Any) -> None:
    """Call ``on_training_error`` of each callback that has one. SB3 tells them nothing when ``learn`` raises."""
    for inner in callback if isinstance(callback, list) else getattr(callback, "callbacks", ()):
        _report_error(inner)
    if hasattr(callback, "on_training_error"):
        callback.on_training_error()


@contextmanager
def online(model: Any, callback: Any) -> Iterator[Start]:
    """For the length of ``learn``."""
    parts = model._axiom
    parts.refuse_if_live("learn()")
    parts.is_learning = True
    parts.metrics.is_lazy = callback is None and not model._custom_logger  # Nobody else holds the logger then.
    try:
        with _with_callbacks(callback) as start:
            try:
                yield start
            except BaseException:
                model._last_obs = None  # The env may be in the middle of a step.
                raise
    finally:
        parts.is_learning = parts.metrics.is_lazy = model.policy._is_contested = False
        parts.metrics.hand_over(model._logger)


@contextmanager
def from_log(model: Any, callback: Any, n_updates: int, reset_num_timesteps: bool) -> Iterator[Start]:
    """For the length of ``learn_offline``."""
    parts, progress = model._axiom, model._axiom.progress
    parts.refuse_if_live("learn_offline()")
    if parts.replay.own("learn_offline").is_empty:
        raise ValueError(
            "this model holds no log, which save() leaves out; make it with from_logs(), call add_transitions(), or load a "
            "checkpoint"
        )
    if model.keep_best:
        raise ValueError(
            "keep_best tries policies in the env, which learn_offline has no use of; leave it out, or use fit()"
        )
    if model.limits:
        raise ValueError(
            "limits sets its prices by episodes in the env, which learn_offline has none of; leave it out, or give a fixed "
            "price with reward_terms"
        )
    progress.is_offline = progress.is_pretrained = True
    progress.sought, parts.race = [], None
    if reset_num_timesteps:
        model.num_timesteps = 0
        progress.reset()
    model._total_timesteps = end = model.num_timesteps + n_updates
    progress.rate_end, progress.beta_end = max(progress.rate_end, end), progress.beta_end or end
    parts.absent_env = absent_env(model.observation_space, model.action_space)
    try:
        with _with_callbacks(callback) as start:
            yield start
    finally:
        parts.absent_env = None
        progress.is_fine_tuning = progress.keeps_final_exploration = model._n_updates > 0


def plan(model: Any, collector: Collector, n_steps: int, is_new_run: bool) -> None:
    """Begin a run of ``learn`` or go on with one: its counters, the env and the action noise."""
    parts, progress = model._axiom, model._axiom.progress
    if model.n_envs > 1 and model.train_freq.unit == TrainFrequencyUnit.EPISODE:
        raise ValueError(f"train_freq in episodes needs one env, and there are {model.n_envs}; count it in steps")
    with model.policy.shared.lock:
        if is_new_run:
            restart(model)
        if is_new_run or model._last_obs is None:
            model._last_obs, model._last_original_obs = collector.reset(model.num_timesteps, not parts.resumes)
            model._last_episode_starts = np.ones(model.n_envs, bool)
            parts.resumes, parts.last_logged = False, model.num_timesteps
        model._total_timesteps, progress.is_offline = model.num_timesteps + n_steps, False
        begin(model)
    _reset_action_noise(model)


def restart(model: Any) -> None:
    """Set the counters back for a new run."""
    model.num_timesteps, model._episode_num, model.ep_info_buffer, model.ep_success_buffer = 0, 0, None, None
    model._axiom.progress.reset()


def begin(model: Any) -> None:
    """For each call of ``learn`` or ``live``: the logger's figures and the warm-up."""
    progress = model._axiom.progress
    model._resize_statistics()
    if not model.replay_buffer.size():
        progress.warmup_start = model.num_timesteps
    model.start_time, model._num_timesteps_at_start = time.time_ns(), model.num_timesteps
    if progress.had_demos and not model.imitates:
        warnings.warn(
            "this model was trained with demonstrations, which save() leaves out; to keep imitating them, give demos to "
            "load(), or use load_replay_buffer() or a checkpoint",
            stacklevel=5,
        )


def configure_logger(model: Any, tb_log_name: str, is_new_run: bool) -> None:
    """Only where it would differ: SB3 makes a folder, and for TensorBoard a file and a thread, for each logger."""
    options, parts = (model.verbose, model.tensorboard_log, tb_log_name), model._axiom
    if not model._custom_logger and (options != parts.logger_options or (model.tensorboard_log and is_new_run)):
        model._logger, parts.logger_options = utils.configure_logger(*options, is_new_run), options


def _reset_action_noise(model: Any) -> None:
    """As SB3 does, for a number of envs that may have changed."""
    noise = model.action_noise
    if isinstance(noise, VectorizedActionNoise) and noise.n_envs != model.n_envs:
        noise = noise.base_noise
    if isinstance(noise, ActionNoise):
        if model.n_envs > 1 and not isinstance(noise, VectorizedActionNoise):
            noise = VectorizedActionNoise(noise, model.n_envs)
        noise.reset()
        model.action_noise = noise


def acts_at_random(model: Any, learning_starts: int) -> bool:
    """In the warm-up, unless the policy has learned something, and so is worth following."""
    progress = model._axiom.progress
    if model.num_timesteps >= progress.warmup_start + learning_starts:
        return False
    is_taught = progress.is_fine_tuning or progress.is_pretrained or model.imitates
    return not (is_taught or (model.use_sde and model.use_sde_at_warmup))


def redraw_sde(model: Any, n_collected: int, n_envs: int) -> None:
    """gSDE's noise, if that is due after so many steps of a rollout."""
    if n_collected % (model.sde_sample_freq if model.sde_sample_freq > 0 else math.inf) == 0:
        model.actor.reset_noise(n_envs)


def is_no_callback(callback: BaseCallback) -> bool:
    """Whether it is what SB3 makes of None."""
    return type(callback) is ConvertCallback and callback.callback is None


def take_in(
    model: Any, replay_buffer: Any, actions: Any, outcome: Any, action_noise: Any, log_interval: int | None
) -> int:
    """Store a step, and move the schedules and the log on. Gives the number of episodes that it has ended.

    :param outcome: What the VecEnv's ``step`` gave.
    """
    new_obs, rewards, dones, infos = outcome
    has_ended = True in dones.tolist()
    with model.policy.shared.lock:
        if has_ended or getattr(model._update_info_buffer, "__func__", None) is not BaseAlgorithm._update_info_buffer:
            model._update_info_buffer(infos, dones)
        model._store_transition(replay_buffer, actions, new_obs, rewards, dones, infos)
        model._update_current_progress_remaining(model.num_timesteps, model._total_timesteps)
        model._on_step()
    if has_ended:
        return end_episodes(model, dones, action_noise, log_interval)
    if model.num_timesteps - model._axiom.last_logged >= LONGEST_SILENCE:
        log_endless(model, log_interval)
    return 0


def watch_rewards(model: Any, rewards: np.ndarray) -> None:
    """Have the scaling look at rewards that it is not ready for, before an update does."""
    if model.reward_scale == "auto" and model.policy.shared.reward_scale.is_surprised(rewards):
        model._axiom.progress.scaling_is_due = True


def updates_due(model: Any, n_collected: int) -> int:
    """After a rollout of so many steps."""
    if model.num_timesteps <= model._axiom.progress.warmup_start + model.learning_starts:
        return 0
    return model.gradient_steps if model.gradient_steps >= 0 else n_collected


def end_episodes(model: Any, dones: np.ndarray, action_noise: Any, log_interval: int | None) -> int:
    """Count them, reset their noise, and write the log where that is due. Gives their number."""
    parts, ended = model._axiom, dones.nonzero()[0].tolist()
    parts.last_logged = model.num_timesteps
    for index in ended:
        vars(model)["_episode_num"] += 1
        parts.progress.lifetime_episodes += 1
        if isinstance(action_noise, ActionNoise):
            action_noise.reset(**({"indices": [index]} if isinstance(action_noise, VectorizedActionNoise) else {}))
        if log_interval is not None and model._episode_num % log_interval == 0:
            model.dump_logs()
    return len(ended)


def log_endless(model: Any, log_interval: int | None) -> None:
    """For a plant whose episodes do not end: it has no return to show, but a reward for each step."""
    if log_interval is not None and model.num_timesteps - model._axiom.last_logged > LONG_EPISODE * model.n_envs:
        log_steps(model)


def log_steps(model: Any) -> None:
    """Write the log, with the mean reward of the steps since an episode last ended or this was last called."""
    parts, n_steps = model._axiom, model.num_timesteps - model._axiom.last_logged
    parts.last_logged = model.num_timesteps
    if (reward := parts.replay.recent_reward(n_steps)) is not None:
        model.logger.record("rollout/step_rew_mean", reward)
    model.dump_logs()


def warn_of_idle_settings(model: Any, has_own_train: bool) -> None:
    """At the end of ``learn``."""
    parts, warmup_end = model._axiom, model._axiom.progress.warmup_start + model.learning_starts
    if parts.replay.has_trap_rule and not parts.replay.reader.n_traps:
        warnings.warn(f"the trap rule ({model.traps or 'info is_trap'}) never fired in this run", stacklevel=3)
    if model.gradient_steps and model._total_timesteps <= model.num_timesteps <= warmup_end:
        warnings.warn(
            f"learn() ended inside its warm-up of learning_starts={model.learning_starts} steps, and so made no update; "
            "to learn in rounds, give reset_num_timesteps=False and keep the replay buffer, as save_checkpoint() does",
            stacklevel=3,
        )
    switches = {"per": model.per, "normalize_obs": model.normalize_obs, "reward_scale": model.reward_scale != 1}
    idle = [name for name, is_on in switches.items() if is_on]
    if (
        has_own_train
        and idle
        and not parts.metrics.n_rounds
        and model.gradient_steps
        and model.num_timesteps > warmup_end
    ):
        warnings.warn(
            f"this class's train() never calls ours, which is where {', '.join(idle)} would act; override "
            "compute_target or critic_loss instead, or extend the class in sb3_axiom.compat, which has them off",
            stacklevel=3,
        )
