"""``LiveAgent``: the user's side of ``model.live()``."""

import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np
from stable_baselines3.common.noise import ActionNoise, NormalActionNoise, VectorizedActionNoise

from sb3_axiom.learner import runs
from sb3_axiom.learner.streams import Streams
from sb3_axiom.live.background import Background
from sb3_axiom.live.folder import Folder
from sb3_axiom.live.inputs import Inputs
from sb3_axiom.live.learner import Learner
from sb3_axiom.live.notices import Notices
from sb3_axiom.live.record import Outcome
from sb3_axiom.spaces import MASK_KEY, Arrays

_GOES_ON, _NO_STATE = np.zeros(1, np.bool_), np.zeros((1, 0), np.float32)


@dataclass(slots=True)
class _Stream:
    """An episode under way."""

    noise: Any
    #: The stages' state before ``observation``.
    state: np.ndarray
    #: Its place among the replay buffer's episodes.
    lane: int = -1
    is_first: bool = True
    #: Of the step under way. The outcome waits here if the next ``act`` has to say where the step led.
    observation: Arrays | None = None
    action: Any = None
    #: What tells the action that ``act`` returned, if that is an array.
    returned: Any = None
    outcome: Outcome | None = None


class LiveAgent:
    """What ``model.live()`` gives. Any thread may call it. Within one stream, ``act`` and ``observe`` take turns."""

    def __init__(
        self,
        learner: Learner,
        stages: Streams | None,
        notices: Notices,
        outlets: list[Callable[[bytes], None]],
        background: Background | None,
        folder: Folder | None,
        closing: ExitStack,
    ) -> None:
        self._model = model = learner.model
        self._learner, self._stages, self._notices, self._outlets = learner, stages, notices, outlets
        self._background, self._folder, self._pid = background, folder, os.getpid()
        #: It also runs when the agent is dropped, or Python exits.
        self._finish = weakref.finalize(self, _close, closing, self._pid, model.policy.shared.lock)
        self._inputs, self._lock = Inputs(model.policy, model._axiom.codebook), model.policy.shared.lock
        #: The one that was used longest ago comes first.
        self._streams: OrderedDict[Hashable, _Stream] = OrderedDict()
        self._free_lanes: list[int] = []
        self._terms_read_observations = any(x.observation_keys != () for x in model.replay_buffer.reward_terms)
        self._is_closed = self._has_forgotten = False

    def __enter__(self) -> "LiveAgent":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def is_learning(self) -> bool:
        """False once it is closed, or its background learner has died for good."""
        return not self._is_closed and (self._background is None or self._background.is_alive)

    @property
    def problems(self) -> list[str]:
        """The text of its latest warnings, such as of a full disk, for a health check."""
        return list(self._notices.told)

    def act(self, obs: Any, stream: Hashable = None, action_masks: Any = None) -> Any:
        """The action to take, in the action space's own form. It explores, as ``learn`` does.

        :param obs: One observation, flat or nested. A model that was made from a table also takes a row by column name.
        :param stream: Any key for the machine or the customer whose observation this is.
        :param action_masks: True for each legal action, with branches end to end; or put it in the observation.
        """
        model, codec = self._model, self._inputs.codec
        observation = self._inputs.observation("obs", obs, action_masks)
        codec.require_mask(observation)
        with self._lock:
            self._begin_call()
            own = self._streams.get(stream) or self._new_stream()
            if own.outcome:
                self._store(stream, own, own.outcome, observation)
                self._learn()
            elif own.observation:
                raise ValueError(
                    f"act() was called twice in a row{_on(stream)}; tell observe() what came of the first action, or drop "
                    "it with forget(). For several machines or customers at once, give each a stream"
                )
            if model.use_sde:
                runs.redraw_sde(model, self._learner.n_collected, 1)
            seen, is_random = self._seen(own, observation), runs.acts_at_random(model, model.learning_starts)
            actions, rows = model._act_on(codec.from_arrays(observation), seen, self._stages, is_random, own.noise)
            if not np.isfinite(rows).all():
                raise FloatingPointError(
                    f"the policy has no finite action for {obs!r:.200}, which may be far too large"
                )
            own.observation, own.action, own.returned = observation, rows, _key_of(actions[0])
            self._keep(stream, own)
        return actions[0]

    def observe(
        self,
        reward: float,
        next_obs: Any = None,
        terminated: bool = False,
        truncated: bool = False,
        info: dict[str, Any] | None = None,
        applied: Any = None,
        demo: bool = False,
        stream: Hashable = None,
        action_masks: Any = None,
    ) -> None:
        """Tell what came of the stream's last action. If this raises a ``ValueError``, nothing has been stored.

        :param reward: One finite number.
        :param next_obs: Where the step led. Without it, that is the observation of the stream's next ``act``.
        :param terminated: The episode is over, and nothing comes after it. The stream's next ``act`` begins a new one.
        :param truncated: The episode is cut off, as by a time limit. This needs ``next_obs``.
        :param info: For ``limits``, ``traps``, reward terms and ``info_keys``.
        :param applied: What was really done, if that was not the action of ``act``. It is stored and remembered.
        :param demo: Keep the step as a demonstration, which is imitated and never overwritten.
        :param stream: The key that ``act`` was given.
        :param action_masks: The mask of ``next_obs``. Without it, that is the mask of the stream's next ``act``.
        """
        with self._lock:
            self._begin_call()
            own = self._streams.get(stream)
            if own is None or own.observation is None or own.outcome:
                forgotten = f", nor beyond the newest max_streams={self._learner.n_lanes:,}" * self._has_forgotten
                raise ValueError(
                    f"observe() has no action to go with{_on(stream)}: act() comes first. An action is not kept across a "
                    f"restart{forgotten}"
                )
            is_ours = applied is None or (own.returned and own.returned == _key_of(applied))
            action = own.action if is_ours else self._inputs.applied(applied, own.observation)
            outcome = self._inputs.outcome(reward, next_obs, terminated, truncated, info, demo, action_masks, action)
            if demo and (constraints := self._model.policy.constraints).binds_exploration:
                advice = "; without demo=True it is learned from, and not imitated"
                rows = np.asarray(action, np.float32).reshape(1, -1)
                constraints.check_actions(self._seen(own, own.observation), rows, "the demonstration", advice)
            self._streams.move_to_end(stream)
            if terminated or truncated or len(outcome.next_observation or ()) == len(own.observation):
                self._store(stream, own, outcome)
                self._learn()
            else:  # Whatever is wrong with its info is told now.
                seen = self._seen(own, own.observation)
                self._learner.record.read(seen, seen, outcome, measures=not self._terms_read_observations)
                own.outcome = outcome

    def forget(self, stream: Hashable = None) -> None:
        """Drop a stream's memory, and any action of its that has had no reward. Its next ``act`` begins an episode."""
        with self._lock:
            self._drop(stream)

    def close(self) -> None:
        """Give the model the newest weights, and write the folder. Leaving the ``with`` block calls this."""
        with self._lock:
            if self._is_closed:
                return
            self._is_closed = True
        try:
            with self._lock:
                n_lost = sum(map(self._drop, list(self._streams)))
        finally:
            self._finish()
        if n_lost > max(1, self._model.num_timesteps // 20):
            self._notices.tell(
                "unfinished",
                f"{n_lost:,} steps were not stored, since no reward or no next observation came for them; give observe() "
                "terminated=True for a stream's last step, or next_obs",
            )
        self._notices.warn()

    # Streams

    def _begin_call(self) -> None:
        if self._is_closed:
            raise ValueError("this agent is closed; call model.live() again")
        if os.getpid() != self._pid:
            raise ValueError(
                "an agent serves only the process that called live(); call that after forking, or use threads"
            )
        self._notices.warn(stacklevel=4)

    def _new_stream(self) -> _Stream:
        noise = self._model.action_noise
        noise = noise.base_noise if isinstance(noise, VectorizedActionNoise) else noise
        if isinstance(noise, ActionNoise) and type(noise) is not NormalActionNoise:  # It may have a state.
            (noise := deepcopy(noise)).reset()
        return _Stream(noise, np.zeros_like(self._stages.state) if self._stages else _NO_STATE)

    def _keep(self, key: Hashable, stream: _Stream) -> None:
        """As the newest. A new one may take the place of the oldest."""
        if stream.lane < 0:
            if len(self._streams) == self._learner.n_lanes:
                self._has_forgotten = True
                if self._drop(next(iter(self._streams))):
                    self._notices.tell(
                        "streams",
                        f"more than max_streams={self._learner.n_lanes:,} streams are under way, so the oldest are dropped, "
                        "with their last steps. End a stream with terminated=True or forget(), or raise max_streams",
                    )
            stream.lane = self._free_lanes.pop() if self._free_lanes else len(self._streams)
        self._streams[key] = stream
        self._streams.move_to_end(key)

    def _drop(self, key: Hashable) -> bool:
        """Returns whether a step is lost with it."""
        if (stream := self._streams.get(key)) and stream.outcome and stream.outcome.next_observation:
            self._store(key, stream, stream.outcome)
        if stream := self._streams.pop(key, None):
            self._free_lanes.append(stream.lane)
        return bool(stream and stream.observation)

    def _seen(self, stream: _Stream, observation: Arrays) -> Arrays:
        """With the stages' features."""
        return self._stages.resume(stream.state).seen(observation) if self._stages else observation

    # Steps

    def _store(self, key: Hashable, stream: _Stream, outcome: Outcome, current: Arrays | None = None) -> None:
        """:param current: The observation of the ``act`` that has followed."""
        record, stages, seen = self._learner.record, self._stages, stream.observation
        assert seen is not None
        following = self._following(seen, outcome, current)
        try:
            if stages:
                seen, following = stages.resume(stream.state).advance(seen, outcome.action, following, _GOES_ON)
            record.read(seen, following, outcome)
        except ValueError:
            if stream.outcome:  # Nobody can give it again.
                stream.outcome = None
                self._drop(key)
            raise
        record.number[0] = self._model._axiom.progress.lifetime_steps + 1
        record.arrival.lanes[0], record.is_first[0] = stream.lane, stream.is_first
        stream.is_first, stream.observation, stream.outcome = False, None, None
        stream.state = stages.state.copy() if stages else _NO_STATE
        if outcome.terminated or outcome.truncated:
            self._drop(key)
        self._learner.store()
        for outlet in self._outlets:
            outlet(record.pack())

    def _following(self, observation: Arrays, outcome: Outcome, current: Arrays | None) -> Arrays:
        """Where a step led. Nothing is learned from that if it terminated, so its own observation may stand in."""
        given = outcome.next_observation
        if given is None or (current and all(np.array_equal(given[key], current[key]) for key in given)):
            return current or observation
        if MASK_KEY in observation and MASK_KEY not in given and not (outcome.terminated or self._is_closed):
            self._notices.tell(
                "mask",
                "no action mask came for a next_obs, so the mask before it stands in; where an episode is truncated, give "
                "observe() action_masks too",
            )
        return observation | given

    def _learn(self) -> None:
        if self._learner.owed:
            self._learner.update(self._learner.owed)
        if self._folder and not self._background:
            self._folder.save_if_due(self._model)


def _key_of(action: Any) -> Any:
    return (action.dtype, action.tobytes()) if type(action) is np.ndarray else None


def _close(closing: ExitStack, pid: int, lock: Any) -> None:
    if os.getpid() != pid:  # A forked child has none of the threads, and must leave the learner and the folder alone.
        return
    if lock._is_owned():  # A garbage collection may come inside ``predict``, and the threads need its lock to finish.
        threading.Thread(target=closing.close).start()
    else:
        closing.close()


def _on(stream: Hashable) -> str:
    return "" if stream is None else f" on the stream {stream!r:.80}"
