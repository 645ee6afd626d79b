"""Updates with no env, in stretches between which Python sees to schedules, targets, callbacks and the logger."""

import time
from typing import Any, NoReturn

import gymnasium as gym
from stable_baselines3.common.callbacks import BaseCallback

#: The learning rate is set so many times in a run, and at least once in so many updates.
N_RATES = LONGEST_STRETCH = 100


class Absent(gym.Env):
    """Has a model's spaces, for SB3's callbacks, which ask about the env that they train in."""

    def __init__(self, observation_space: gym.Space, action_space: gym.Space) -> None:
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError("this model learns from a log, and has no env to play in; give the callback one of its own")

    step = reset


def run_stretches(model: Any, callback: BaseCallback | None, log_interval: int | None) -> None:
    """Update until ``num_timesteps``, which counts the updates, reaches the end of the run.

    Stretches begin at fixed updates, so that neither a callback nor a checkpoint changes the schedules.
    """
    progress, end, start, first = model.progress, model._total_timesteps, time.monotonic(), model.num_timesteps
    length = min(max(progress.rate_end // N_RATES, 1), LONGEST_STRETCH)
    moves_itself = any(phase.target is not None and phase.target_every is None for phase in model.phases())
    while (done := model.num_timesteps) < end:
        model._current_progress_remaining = 1 - (done - done % length) / progress.rate_end
        counts = [end - done, length - done % length]
        if log_interval:
            counts.append(log_interval - done % log_interval)
        if moves_itself:
            interval = getattr(model, "target_update_interval", 1)
            counts.append(interval - progress.offline_updates % interval)
        if callback:
            callback.on_rollout_start()
        before = model._n_updates
        try:
            model.updater.run(1 if callback else min(counts), model.batch_size, model._normalizer)
        finally:
            for _ in range(model._n_updates - before):
                model.num_timesteps += 1
                model._on_offline_update()
        goes_on = callback is None or callback.on_step()
        if callback:
            callback.on_rollout_end()
        if log_interval and (model.num_timesteps % log_interval == 0 or model.num_timesteps == end):
            elapsed = max(time.monotonic() - start, 1e-9)
            model.logger.record("time/updates_per_second", int((model.num_timesteps - first) / elapsed))
            model.logger.record("time/time_elapsed", int(elapsed), exclude="tensorboard")
            model.logger.dump(model.num_timesteps)
        if not goes_on:
            return
