"""What ``learn`` does once the env has stepped: it stores, counts, logs and updates."""

import time
from dataclasses import dataclass, field
from typing import Any

import torch as th
from stable_baselines3.common.type_aliases import TrainFrequencyUnit

from sb3_axiom.learner import runs
from sb3_axiom.learner.snapshots import Weights
from sb3_axiom.live.notices import Tell
from sb3_axiom.live.record import Record

#: A learner that has fallen behind by more updates drops the rest.
MOST_OWED = 1000
#: Weights that are larger in norm have diverged: a few layers of them overflow float32.
LARGEST_WEIGHTS = 1e8
#: Sound weights are copied after so many updates, to go back to.
COPY_INTERVAL = 256


@dataclass(slots=True)
class _Episode:
    total: float = 0.0
    length: int = 0
    #: Of the piece that will be matched against the demonstrations.
    piece_total: float = 0.0
    piece_length: int = 0


@dataclass(eq=False)
class Learner:
    """Each process has one, and stores every step. Only one of them has been told to ``start`` updating.

    :param n_lanes: How many episodes may be under way.
    """

    model: Any
    n_lanes: int
    tell: Tell
    #: The steps and the episodes of the rollout under way, and the updates that are due.
    n_collected: int = 0
    n_episodes: int = 0
    owed: int = 0
    #: Whether it has been given every step.
    is_whole: bool = True
    _updates: bool = False
    _log_interval: int | None = None
    _n_matched: int = 0
    _episodes: dict[int, _Episode] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.record = Record(self.model.replay_buffer)

    def start_log(self, log_interval: int | None) -> None:
        model, self._log_interval = self.model, log_interval
        model.start_time, model._num_timesteps_at_start = time.time_ns(), model.num_timesteps
        model._axiom.last_logged = model.num_timesteps

    def start(self) -> None:
        """Update from now on."""
        model, self._updates = self.model, True
        self._weights = Weights(lambda: (model.policy, model._phases()), with_statistics=True)
        self._keep_weights()

    def take(self, data: bytes) -> None:
        """Store a step from the journal or the other process, unless the model has it."""
        self.record.unpack(data)
        model, progress = self.model, self.model._axiom.progress
        if (n_missing := self.record.number.item() - progress.lifetime_steps - 1) > 0:
            self.is_whole, progress.lifetime_steps = False, progress.lifetime_steps + n_missing
            model.num_timesteps += n_missing
            self.cut()
        if n_missing >= 0:
            self.store()

    def cut(self) -> None:
        """End the episodes under way."""
        self.model.replay_buffer.cut()
        self._episodes.clear()

    def store(self) -> None:
        """The step that ``record`` holds."""
        model, record, arrival = self.model, self.record, self.record.arrival
        buffer, progress, lane, is_demo = (
            model.replay_buffer,
            model._axiom.progress,
            arrival.lanes.item(),
            record.is_demo.item(),
        )
        if record.is_first.item() and self._episodes.pop(lane, None):  # Its last stream was never finished.
            buffer.cut(lane)
        elif other := buffer.experience if is_demo else buffer.demos:
            other.storage.cut(lane)
        buffer.put(arrival, self.n_lanes, is_demo)
        buffer.reader.n_traps += arrival.is_trap.item()
        vars(model)["num_timesteps"] += 1
        progress.lifetime_steps, progress.had_demos = progress.lifetime_steps + 1, progress.had_demos or is_demo
        model._update_current_progress_remaining(model.num_timesteps, model._total_timesteps)
        if self._updates:
            runs.watch_rewards(model, arrival.steps.rewards)
            model._on_step()
        else:
            progress.scaling_is_due = True
        self._count(lane, arrival.steps.rewards.item(), arrival.steps.ends.item(), is_demo)

    def _count(self, lane: int, reward: float, is_last: bool, is_demo: bool) -> None:
        model, episode = self.model, self._episodes.get(lane) or self._episodes.setdefault(lane, _Episode())
        episode.total, episode.length = episode.total + reward, episode.length + 1
        if self._updates and model.fade_imitation and model.imitates:
            self._match(episode, reward, is_last, is_demo)
        if is_last:
            del self._episodes[lane]
            info: Any = {
                "episode": {"r": episode.total, "l": episode.length, "t": (time.time_ns() - model.start_time) / 1e9}
            }
            info |= {"is_success": bool(x)} if (x := self.record.is_success.item()) >= 0 else {}
            model._update_info_buffer([info], ends := self.record.arrival.steps.ends)
            runs.end_episodes(model, ends, None, self._log_interval)
        elif model.num_timesteps - model._axiom.last_logged >= runs.LONG_EPISODE and self._log_interval:
            runs.log_steps(model)
        self.n_collected, self.n_episodes = self.n_collected + 1, self.n_episodes + is_last
        frequency, unit = model.train_freq
        if (self.n_collected if unit is TrainFrequencyUnit.STEP else self.n_episodes) >= frequency:
            if self._updates and (count := runs.updates_due(model, self.n_collected)):
                self.owed = min(self.owed + count, max(count, MOST_OWED))
            self.n_collected = self.n_episodes = 0

    def _match(self, episode: _Episode, reward: float, is_last: bool, is_demo: bool) -> None:
        """Let imitation fade as the agent's own episodes reach the demonstrations'."""
        imitation, buffer = self.model._axiom.imitation, self.model.replay_buffer
        episode.piece_total, episode.piece_length = episode.piece_total + reward, episode.piece_length + 1
        if not is_demo and buffer.n_demo > 1.1 * self._n_matched:  # A look at them all, for each tenth that is new.
            imitation.begin(*buffer.demos.storage.episodes(), 1)
            self._n_matched = buffer.n_demo
        if not is_demo and (is_last or episode.piece_length >= imitation.longest):
            imitation.match(episode.piece_total, episode.piece_length)
        elif not is_demo:
            return
        episode.piece_total, episode.piece_length = 0.0, 0

    def update(self, count: int) -> None:
        """Make so many of the updates that are due. They leave the weights sound."""
        model, self.owed = self.model, self.owed - count
        try:
            model.train(batch_size=model.batch_size, gradient_steps=count)
        except FloatingPointError as error:
            self.tell("update", f"an update was left out, and acting goes on: {error}")
        if not th.stack(th._foreach_norm(self._parameters)).sum().item() < LARGEST_WEIGHTS:
            self._weights.put(self._sound)
            self.tell(
                "weights",
                f"at step {model.num_timesteps:,} the weights diverged, so the learner went back to those of update "
                f"{self._kept_at:,}, and acting goes on; try a lower learning_rate",
            )
        elif model._n_updates - self._kept_at >= min(COPY_INTERVAL, self._kept_at):
            self._keep_weights()

    def _keep_weights(self) -> None:
        self._weights.find()
        self._sound, self._kept_at = self._weights.take(), self.model._n_updates
        self._parameters = [x.detach() for x in self.model.policy.parameters()]

    def finish(self) -> None:
        """Log the steps that have not been."""
        if self._log_interval and self.model.num_timesteps > self.model._axiom.last_logged:
            runs.log_steps(self.model)
