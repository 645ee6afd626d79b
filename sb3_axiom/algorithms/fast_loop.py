"""``learn``'s loop where the user has put no Python in it: the env's call, a native one to store, and one to learn and act."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np
from stable_baselines3.common.type_aliases import RolloutReturn, TrainFrequencyUnit

from sb3_axiom.algorithms import contests
from sb3_axiom.algorithms.looks import Looks
from sb3_axiom.envs.checked import refuse
from sb3_axiom.envs.lean import LeanVecEnv
from sb3_axiom.envs.values import BadValue
from sb3_axiom.learner import runs
from sb3_axiom.learner.in_place import InPlace
from sb3_axiom.learner.updater import set_rate
from sb3_axiom.native.calls import Chain
from sb3_axiom.policies import AxiomPolicy
from sb3_axiom.replay import AxiomReplayBuffer

#: SB3's calls that the loop stands in for, by their paths from the model.
_CALLS = (
    *(
        "collect_rollouts",
        "_sample_action",
        "_store_transition",
        "_update_info_buffer",
        "train",
        "_update_learning_rate",
    ),
    *("predict", "policy.predict", "replay_buffer.add", "env.step", "env.step_async", "env.step_wait"),
)
_calls_of = attrgetter(*_CALLS)
#: What a loop's native steps are tied to. The env may change any of it, so each step looks.
_state_of = attrgetter(
    *("parts.n_assignments", "parts.behaviour", "parts.updater", "model.gamma", "model.n_steps", "updater.loop"),
    *("replay.experience", "replay.experience.storage.version", "replay.demos"),
)
#: A loop does not pay for fewer steps than the first. After the second it ends, so that ``_CALLS`` are looked at again.
SHORTEST, LONGEST = 8, 256


def own_calls(cls: type) -> list[Any]:
    """The functions behind ``_CALLS`` for a model of this class, to tell an override or a patch by."""
    owners = {"": cls, "policy": AxiomPolicy, "replay_buffer": AxiomReplayBuffer, "env": LeanVecEnv}
    return [getattr(owners[owner], name) for owner, _, name in (call.rpartition(".") for call in _CALLS)]


def run(model: Any, calls: Sequence[Any], end: int, looks: Looks, log_interval: int | None) -> RolloutReturn | None:
    """Any number of rounds, and then a rollout whose updates are still due. Gives that, or None if the loop does not apply.

    :param calls: From ``own_calls``.
    :param end: The step at which the run is over.
    """
    parts, step, n_envs = model._axiom, model.num_timesteps, model.n_envs
    if not (parts.updater and parts.updater.engine.replays and parts.behaviour and parts.collector):
        return None
    is_plain = model.train_freq.unit is TrainFrequencyUnit.STEP and not (model.use_sde or model.per_beta_steps)
    if not (
        is_plain and end - step >= SHORTEST * n_envs and InPlace.fits(parts.collector) and runs.updates_due(model, 1)
    ):
        return None
    if [getattr(call, "__func__", None) for call in _calls_of(model)] != calls:
        return None
    stop = min(end, step + LONGEST * n_envs, step + looks.next_step - parts.progress.lifetime_steps)
    return _Loop(model, log_interval).run(stop)


class _Loop:
    """Drives the model's own parts without the layers of SB3's calls, and gives the very weights that those give.

    It knows only the ordinary step and the recorded update. Any other, such as an episode's last step, goes the usual way.
    """

    def __init__(self, model: Any, log_interval: int | None) -> None:
        self.model, self.parts, self.log_interval = model, (parts := model._axiom), log_interval
        self.collector, self.updater, self.replay = parts.collector, parts.updater, parts.replay
        if parts.in_place is None or parts.in_place.key != InPlace.key_of(parts.collector):
            parts.in_place = InPlace(parts.collector, parts.behaviour)
        self.in_place, self.settings, self.rate = parts.in_place, model._settings(model.batch_size), None

    def run(self, stop: float) -> RolloutReturn:
        model, parts, in_place, state = self.model, self.parts, self.in_place, _state_of(self)
        attributes, env, n_envs, behaviour, lock = (
            vars(model),
            model.env,
            model.n_envs,
            parts.behaviour,
            model.policy.shared.lock,
        )
        n_steps, n_taken, n_episodes = model.train_freq.frequency * n_envs, 0, 0
        count, storage = runs.updates_due(model, n_steps), self.replay.experience.storage
        actions, rows = model._sample_action(model.learning_starts, model.action_noise, n_envs)
        self._keep(in_place.start_from(model._last_obs))
        while True:
            step = attributes["num_timesteps"] + n_envs
            try:
                has_ended = env.advance(actions)
                with lock:
                    storage.make_room(n_envs, 2 * n_envs)
                    if is_ordinary := not has_ended and _state_of(self) == state:
                        self._store(rows, step)
            except BadValue as fault:
                attributes["num_timesteps"] = step - n_envs
                refuse(fault, step)
            if not is_ordinary:
                n_episodes += self._take_in(rows, step)
            elif step - parts.last_logged >= runs.LONGEST_SILENCE:
                runs.log_endless(model, self.log_interval)

            is_current, n_taken, updates = _state_of(self) == state, n_taken + n_envs, None
            with lock:
                if n_taken == n_steps:
                    is_due = not (parts.selection and contests.is_on_trial(model))
                    if step >= stop or not is_current or (is_due and not (updates := self._updates(count))):
                        self._keep(env._obs_from_buf())
                        return RolloutReturn(n_steps, n_episodes, True)
                    n_taken = n_episodes = 0
                # Python among the updates may change what acting reads, and in a contest another player may act.
                is_joined = is_current and not (parts.race or parts.selection) and (not updates or updates.is_native)
                exploring = is_joined and in_place.load and behaviour.exploring(model.exploration_rate)
                if updates:
                    self._learn(in_place.joined(updates, exploring) if exploring else updates, count)
                elif exploring:
                    in_place.joined(None, exploring)()
            if exploring:
                actions = behaviour.decode(in_place.current, rows := behaviour.finish(model.action_noise))
            else:
                actions, rows = model._sample_action(model.learning_starts, model.action_noise, n_envs)

    def _keep(self, observation: Any) -> None:
        vars(self.model).update(_last_obs=observation, _last_original_obs=observation)

    def _store(self, rows: np.ndarray, step: int) -> None:
        """``runs.take_in``, for an ordinary step that lies in the env's arrays."""
        model, parts, in_place = self.model, self.parts, self.in_place
        model.__dict__["num_timesteps"], in_place.actions[...] = step, rows if rows.ndim == 2 else rows[:, None]
        in_place.store()
        parts.progress.lifetime_steps += model.n_envs
        if self.settings.reward_scale == "auto":
            runs.watch_rewards(model, model.env.buf_rews)
        if parts.race or parts.selection or parts.progress.had_demos:
            contests.record(model, model.env.buf_rews, model.env.buf_dones)
        model._update_current_progress_remaining(step, model._total_timesteps)
        model._on_step()

    def _take_in(self, rows: np.ndarray, step: int) -> int:
        """Any other step. Gives the number of episodes that it has ended."""
        model, outcome = self.model, self.collector.step(None, step)
        model.__dict__["num_timesteps"] = step
        self.parts.progress.lifetime_steps += model.n_envs
        n_episodes = runs.take_in(model, model.replay_buffer, rows, outcome, model.action_noise, self.log_interval)
        self._keep(self.in_place.start_from(model._last_obs))
        return n_episodes

    def _updates(self, count: int) -> Chain | None:
        """The round's, as ``train`` would make them; None where it has more to do than replay them."""
        model, parts, updater = self.model, self.parts, self.updater
        rate = parts.metrics.rates["train/learning_rate"] = model.lr_schedule(model._current_progress_remaining)
        if rate != self.rate or model.per or self.replay.terms.by_name:
            set_rate(updater.optimizers, rate)
            self.settings.beta = model._beta() if model.per else 1.0
            if not (updater.resume if self.rate is None else updater.aim)(self.settings):
                return None
            self.rate = rate
        return updater.whole_round(model._n_updates, count)

    def _learn(self, chain: Chain, count: int) -> None:
        model, metrics = self.model, self.parts.metrics
        metrics.begin_round(model._n_updates, model.num_timesteps)
        try:
            chain()
        finally:
            model.__dict__["_n_updates"] = metrics.n_updates
        metrics.has_news = True
        if not metrics.is_lazy:
            metrics.hand_over(model._logger)
        if self.parts.race:
            contests.advance_race(model, count)
            self.rate = None  # A challenger may have left its own settings.
