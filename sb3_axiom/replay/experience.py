"""Reading what arrives at the replay buffer: SB3's arguments to ``add``, ``info`` fields, and traps."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from sb3_axiom.data import EncodedSteps, Transitions
from sb3_axiom.replay.traps import CounterTrap, InfoTrap, TrapRule
from sb3_axiom.spaces import ActionCodec, Arrays, ObservationCodec


class ExperienceReader:
    """
    :param traps: Says whether a step is a trap.
    :param info_keys: The ``info`` fields to keep.
    """

    def __init__(
        self, observations: ObservationCodec, actions: ActionCodec, traps: TrapRule | None, info_keys: Sequence[str]
    ) -> None:
        self.observation_codec, self.action_codec = observations, actions
        self.traps, self.info_keys = traps, list(info_keys)
        #: How many trap steps have been read.
        self.n_traps = 0
        if isinstance(traps, CounterTrap):
            traps.check_keys([] if observations.is_plain else [leaf.name for leaf in observations.inputs])

    def steps(
        self,
        obs: Any,
        next_obs: Any,
        action: np.ndarray,
        reward: np.ndarray,
        done: np.ndarray,
        infos: list[dict[str, Any]],
        handle_timeouts: bool,
        envs: np.ndarray | None = None,
    ) -> EncodedSteps:
        """One row for each env, or for each of ``envs``."""
        if envs is not None:
            codec, infos = self.observation_codec, [infos[index] for index in envs]
            obs, next_obs = (
                codec.from_arrays({key: x[envs] for key, x in codec.to_arrays(batch).items()})
                for batch in (obs, next_obs)
            )
            action, reward, done = action[envs], reward[envs], done[envs]
        ends = terminated = np.asarray(done, np.bool_).ravel()
        if handle_timeouts and any(ends.tolist()):
            terminated = ends & ~np.array([info.get("TimeLimit.truncated", False) for info in infos], np.bool_)
        return EncodedSteps(
            self.observation_codec.to_arrays(obs),
            np.ascontiguousarray(action, np.float32).reshape(len(ends), self.action_codec.width),
            np.asarray(reward, np.float32).reshape(len(ends)),
            self.observation_codec.to_arrays(next_obs),
            terminated,
            ends,
            {key: _field(infos, key) for key in self.info_keys},
        )

    def checked(self, steps: EncodedSteps) -> EncodedSteps:
        """Steps that may have been put together by hand, with their shapes and choices made safe for the kernels."""
        choices = steps.actions[:, : self.action_codec.n_branches]
        if not ((choices >= 0) & (choices < self.action_codec.branches)).all():
            raise ValueError(f"the replay buffer takes choices counted from 0, and got {choices.tolist()}")

        def shaped(arrays: Arrays) -> Arrays:
            return {x.name: np.reshape(arrays[x.name], (len(choices), *x.shape)) for x in self.observation_codec.leaves}

        return steps._replace(
            observations=shaped(steps.observations), next_observations=shaped(steps.next_observations)
        )

    def find_traps(self, steps: EncodedSteps, infos: Iterable[dict[str, Any]]) -> np.ndarray:
        is_trap = np.zeros(len(steps.ends), np.bool_)
        if self.traps is not None:
            actions = self.action_codec.decode(steps.actions)
            for row, info in enumerate(infos):
                obs, next_obs = self._one(steps.observations, row), self._one(steps.next_observations, row)
                is_trap[row] = self.traps(obs, actions[row], steps.rewards.item(row), next_obs, info)
            self.n_traps += int(np.count_nonzero(is_trap))
        return is_trap

    def find_logged_traps(self, steps: EncodedSteps) -> np.ndarray:
        """As ``find_traps``, with the ``info`` fields that the log brings."""
        if missing := [key for key in self.info_keys if key not in steps.infos]:
            raise ValueError(f"info_keys names {missing[0]!r}, but the log's info fields are {list(steps.infos)}")
        rows = range(len(steps.ends))
        return self.find_traps(steps, ({key: values[row] for key, values in steps.infos.items()} for row in rows))

    def _one(self, arrays: Arrays, row: int) -> Any:
        """One observation: by leaf name for the counter rule, and for any other as the env gave it."""
        if isinstance(self.traps, InfoTrap):
            return None
        values = {key: batch[row] for key, batch in arrays.items()}
        return values if isinstance(self.traps, CounterTrap) else self.observation_codec.nested(values)

    def to_transitions(self, steps: EncodedSteps) -> Transitions:
        actions = self.action_codec.decode(steps.actions)
        return Transitions.from_arrays(
            observations=self.observation_codec.from_arrays(steps.observations),
            actions=self.action_codec.split(actions) if self.action_codec.is_nested else actions,
            rewards=steps.rewards,
            next_observations=self.observation_codec.from_arrays(steps.next_observations),
            terminations=steps.terminated,
            truncations=steps.ends & ~steps.terminated,
            infos=steps.infos,
        )


def _field(infos: list[dict[str, Any]], key: str) -> np.ndarray:
    try:
        return np.array([float(info[key]) for info in infos])
    except KeyError:
        raise ValueError(f"info_keys names {key!r}, but the env's info has only {list(infos[0])}") from None
    except (TypeError, ValueError):
        raise ValueError(f"info_keys names {key!r}, which must be one number, not {infos[0][key]!r}") from None
