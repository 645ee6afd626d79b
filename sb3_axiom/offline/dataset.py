"""A log as the estimators take it: features, encoded actions, blocks, and each row's weight in a return."""

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_axiom.data import Transitions
from sb3_axiom.networks.preprocessing import Preprocessor
from sb3_axiom.spaces import ActionCodec, Arrays, ObservationCodec
from sb3_axiom.spaces.description import describe, flatten

#: Episodes are cut into blocks of time, so that there are at least so many to hold out and to resample.
N_BLOCKS = 200


class Dataset:
    """A return counts from each episode's first step or, in a log that never terminates, from every step."""

    def __init__(self, log: Transitions, observation_space: spaces.Space, action_space: spaces.Space, gamma: float):
        self.log, self.observation_space, self.action_space, self.gamma = log, observation_space, action_space, gamma
        self.observation_codec = ObservationCodec(describe(flatten(observation_space)))
        self.action_codec = ActionCodec(describe(action_space, "action"))
        self.steps = steps = log.encode(self.observation_codec, self.action_codec, "log")
        self.per_episode = bool(steps.terminated.any())
        if gamma == 1 and not self.per_episode:
            raise ValueError(
                "no episode of the log terminates, so with gamma=1 a return has no end; give a gamma below 1"
            )
        #: The steps after which the log does not say what happened.
        self.is_cut = steps.ends & ~steps.terminated
        rows = np.arange(len(log))
        position = rows - np.maximum.accumulate(np.where(np.roll(steps.ends, 1), rows, 0))
        #: Each row's block, counted from 0.
        self.blocks = np.cumsum(position % max(len(log) // N_BLOCKS, 1) == 0) - 1
        is_start = position == 0 if self.per_episode else np.ones(len(log), bool)
        #: Each row's share among the starts, and the factor on its reward in their mean return.
        self.starts = is_start / is_start.sum()
        reach = gamma**position if self.per_episode else (1 - gamma ** (position + 1)) / (1 - gamma)
        self.weights = reach / is_start.sum()
        #: The steps with no category that is new to the policy.
        self.is_familiar = np.ones(len(log), bool)
        if log.codebook and any(column.categories for column in log.codebook.inputs):
            self.is_familiar = ~np.isinf(log.codebook.contract(log.observations)).any(axis=1)
        self.features, self.next_features = self._features(steps.observations, steps.next_observations)

    def __len__(self) -> int:
        return len(self.log)

    def _features(self, observations: Arrays, next_observations: Arrays) -> list[th.Tensor]:
        boxes = [leaf.name for leaf in self.observation_codec.inputs if leaf.kind == "box"]
        preprocessor = Preprocessor(self.observation_codec, (), False, boxes)
        preprocessor.measure(observations)
        return [
            th.cat([part(th.tensor(arrays[name])).flatten(1) for name, part in preprocessor.parts.items()], dim=1)
            for arrays in (observations, next_observations)
        ]

    def in_use(self, actions: np.ndarray) -> np.ndarray:
        """``[rows, parameters]``: whether each parameter belongs to the row's choice."""
        ownership = self.action_codec.ownership
        if ownership is None:
            return np.ones((len(actions), self.action_codec.n_parameters), bool)
        return ownership[np.clip(actions[:, 0].astype(int), 0, len(ownership) - 1)] > 0

    def returns(self, rewards: np.ndarray, gamma: float) -> np.ndarray:
        """From each step to the end of what was logged of its episode."""
        total, totals = 0.0, []
        for reward, is_end in zip(rewards[::-1].tolist(), self.steps.ends[::-1].tolist(), strict=True):
            totals.append(total := reward if is_end else reward + gamma * total)
        return np.array(totals[::-1])

    def deal(self, n_parts: int, rng: np.random.Generator) -> np.ndarray:
        """For each row, the part that its block falls to. Neighbours fall to different parts, so each spans the log."""
        rounds = np.tile(np.arange(n_parts), (self.blocks[-1] // n_parts + 1, 1))
        return rng.permuted(rounds, axis=1).ravel()[self.blocks]
