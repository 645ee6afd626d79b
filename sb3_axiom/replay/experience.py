"""Reading what arrives at the replay buffer: SB3's arguments to ``add``, ``info`` fields, and the reward terms' amounts."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from sb3_axiom.data import EncodedSteps, Transitions
from sb3_axiom.native.calls import Cache, Call, Step
from sb3_axiom.native.jit import kernel
from sb3_axiom.replay.storage import TRAP, Arrival, Storage
from sb3_axiom.replay.terms import RewardTerm, RewardTerms
from sb3_axiom.spaces import PLAIN_KEY, ActionCodec, Arrays, ObservationCodec


class ExperienceReader:
    """
    :param terms: The reward terms to measure.
    :param info_keys: The ``info`` fields to keep.
    """

    def __init__(
        self, observations: ObservationCodec, actions: ActionCodec, terms: RewardTerms, info_keys: Sequence[str]
    ) -> None:
        self.observation_codec, self.action_codec = observations, actions
        self.terms, self.info_keys = terms, list(info_keys)
        #: How many trap steps have been read.
        self.n_traps = 0
        self._arrivals = Cache()

    def read(
        self,
        obs: Any,
        next_obs: Any,
        action: np.ndarray,
        reward: np.ndarray,
        done: np.ndarray,
        infos: list[dict[str, Any]],
        handle_timeouts: bool,
        envs: np.ndarray | None = None,
    ) -> Arrival:
        """One row for each env, or for each of ``envs``, in arrays that the next call for as many overwrites."""
        codec, key = self.observation_codec, (len(infos), None if envs is None else len(envs))
        first, last = (obs, next_obs) if codec.is_dict else ({PLAIN_KEY: obs}, {PLAIN_KEY: next_obs})
        if codec.sets:
            first, last = map(codec.for_training, (first, last))
        if key not in self._arrivals:
            self._arrivals[key] = self.blank(len(infos if envs is None else envs))
        arrival = self._arrivals[key]
        if envs is not None:
            first, last, infos = _of_envs(first, envs), _of_envs(last, envs), [infos[index] for index in envs]
            action, reward, done, arrival.lanes[:] = action[envs], reward[envs], done[envs], envs
        observations, actions, rewards, next_observations, terminated, ends, fields = arrival.steps
        pairs = [(actions, action), (rewards, reward), (ends, done), (terminated, done)]
        for name in observations:
            pairs += (observations[name], first[name]), (next_observations[name], last[name])
        for out, values in pairs:  # Never by broadcasting.
            is_alike = type(values) is np.ndarray and values.shape == out.shape
            out[...] = values if is_alike else np.asarray(values).reshape(out.shape)
        if handle_timeouts and True in ends.tolist():
            terminated &= ~np.array([info.get("TimeLimit.truncated", False) for info in infos], np.bool_).ravel()
        for name in fields:
            fields[name][:] = _field(infos, name)
        return arrival

    def blank(self, size: int) -> Arrival:
        """Arrays for so many steps, to be filled."""
        first, last = (
            {x.name: np.zeros((size, *x.shape), x.dtype) for x in self.observation_codec.leaves} for _ in "12"
        )
        actions, (terminated, ends) = np.zeros((size, self.action_codec.width)), np.zeros((2, size), np.bool_)
        steps = EncodedSteps(first, actions, np.zeros(size), last, terminated, ends, {})
        return self._arrival(steps)._replace(lanes=np.arange(size))

    def _arrival(self, steps: EncodedSteps) -> Arrival:
        size, fitted = len(steps.ends), partial(np.require, requirements="CWE")
        first, last = (
            {x.name: fitted(arrays[x.name], x.dtype).reshape(size, *x.shape) for x in self.observation_codec.leaves}
            for arrays in (steps.observations, steps.next_observations)
        )
        infos = np.zeros((size, len(self.info_keys)))
        for column, key in enumerate(self.info_keys):
            infos[:, column] = steps.infos.get(key, 0)
        steps = EncodedSteps(
            first, fitted(steps.actions, np.float32), fitted(steps.rewards, np.float32), last,
            fitted(steps.terminated, np.bool_), fitted(steps.ends, np.bool_), dict(zip(self.info_keys, infos.T, strict=True)),
        )  # fmt: skip
        amounts, is_trap = np.zeros((size, len(self.terms.by_name)), np.float32), np.zeros(size, np.bool_)
        return Arrival(steps, infos, amounts, is_trap, np.zeros(size, np.int64), np.zeros(size, np.int64))

    def read_log(self, steps: EncodedSteps, is_demo: bool) -> Arrival:
        """Episodes that lie end to end, with the ``info`` fields that they bring."""
        if not is_demo and (missing := [key for key in self.info_keys if key not in steps.infos]):
            raise ValueError(f"info_keys names {missing[0]!r}, but the log's info fields are {list(steps.infos)}")
        arrival = self._arrival(steps)
        if self.terms.by_name:
            infos = ({key: values[row] for key, values in steps.infos.items()} for row in range(len(steps.ends)))
            self.measure(arrival, steps, infos, is_demo)
        return arrival

    def checking(self, arrival: Arrival) -> Step:
        """The step that refuses an action that is not encoded. A kernel would take a bad choice for an index."""
        actions = arrival.steps.actions
        refuse = partial(_refuse_actions, actions, self.action_codec)
        return Call(_has_bad_action, actions, -self.action_codec.by_row, self.action_codec.branches, on_failure=refuse)

    def as_given(self, arrival: Arrival, obs: Any, next_obs: Any, reward: np.ndarray) -> EncodedSteps:
        """The steps, with those of all envs' observations and rewards that belong to them in place of their own."""
        first, last = (_of_envs(self.observation_codec.to_arrays(x), arrival.lanes) for x in (obs, next_obs))
        rewards = np.asarray(reward, np.float32)[arrival.lanes]
        return arrival.steps._replace(observations=first, next_observations=last, rewards=rewards)

    def measure(
        self, arrival: Arrival, steps: EncodedSteps, infos: Iterable[dict[str, Any]], is_demo: bool = False
    ) -> None:
        """Fill in an arrival's amounts and traps, from its steps in the env's units."""
        self.terms.measure(steps, infos, arrival.amounts, None if is_demo else arrival.is_trap)
        self.n_traps += arrival.is_trap.tolist().count(True)

    def mark_traps(self, storage: Storage, term: RewardTerm) -> None:
        """Apply a trap rule to steps that were stored without one. Their ``info`` is gone, so it must not read that."""
        terms = RewardTerms([term], self.terms.observation_codec, self.action_codec)
        no_info: Any = _NoInfo()
        amounts, is_trap = np.zeros((storage.size, 1), np.float32), np.zeros(storage.size, np.bool_)
        try:
            for slots in np.split(np.arange(storage.size), range(1024, storage.size, 1024)) if storage.size else ():
                part = slice(slots[0], slots[-1] + 1)
                terms.measure(storage.to_steps(slots), [no_info] * len(slots), amounts[part], is_trap[part])
        except _NoInfo.Read:
            warnings.warn(
                "the saved buffer was filled with no trap rule, and this one reads info, which it does not keep; so none of "
                "its steps counts as a trap. To unlearn a loophole, start with an empty buffer",
                stacklevel=5,
            )
            return
        storage.amounts[: storage.size, storage.term_names.index(term.name)] = amounts[:, 0]
        storage.links[: storage.size, TRAP] |= is_trap
        self.n_traps += int(is_trap.sum())

    def to_transitions(self, steps: EncodedSteps) -> Transitions:
        actions, codec = self.action_codec.decode(steps.actions), self.terms.observation_codec
        first, last = (
            {x.name: side[x.name] for x in codec.leaves} for side in (steps.observations, steps.next_observations)
        )
        return Transitions.from_arrays(
            observations=codec.from_arrays(first),
            actions=self.action_codec.split(actions) if self.action_codec.is_nested else actions,
            rewards=steps.rewards,
            next_observations=codec.from_arrays(last),
            terminations=steps.terminated,
            truncations=steps.ends & ~steps.terminated,
            infos=steps.infos,
        )


class _NoInfo(Mapping[str, Any]):
    """Stands for an ``info`` that was not kept. An empty one would let ``info.get`` give a wrong answer."""

    class Read(Exception):
        pass

    def _refuse(self, *_: Any) -> Any:
        raise self.Read

    __getitem__ = __iter__ = __len__ = _refuse


def _refuse_actions(actions: np.ndarray, codec: ActionCodec) -> None:
    forms = ["choices counted from 0"] * bool(codec.n_branches)
    forms += ["parameters scaled to [-1, 1], as policy.scale_action gives them"] * bool(codec.n_parameters)
    raise ValueError(f"the replay buffer takes {' and then '.join(forms)}, and got {actions.tolist()!s:.200}")


@kernel
def _has_bad_action(actions: np.ndarray, least: int, branches: np.ndarray) -> bool:
    for i in range(len(actions)):
        for j in range(len(branches)):
            if not least <= actions[i, j] < branches[j] or actions[i, j] != int(actions[i, j]):
                return True
        for j in range(len(branches), actions.shape[1]):
            if not abs(actions[i, j]) <= 1.0001:  # Scaling rounds.
                return True
    return False


def _of_envs(observations: Arrays, envs: np.ndarray) -> Arrays:
    return {key: values[envs] for key, values in observations.items()}


def _field(infos: list[dict[str, Any]], key: str) -> np.ndarray:
    try:
        return np.array([float(info[key]) for info in infos])
    except KeyError:
        raise ValueError(f"info_keys names {key!r}, but the env's info has only {list(infos[0])}") from None
    except (TypeError, ValueError):
        raise ValueError(f"info_keys names {key!r}, which must be one number, not {infos[0][key]!r}") from None
