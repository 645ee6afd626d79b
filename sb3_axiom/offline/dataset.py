"""A log as the estimators take it: features, encoded actions, blocks, and each row's weight in a return."""

import copy
from functools import cached_property

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_axiom.data import Transitions
from sb3_axiom.data.encoding import EncodedSteps
from sb3_axiom.data.fields import PROBABILITY_KEY
from sb3_axiom.networks.preprocessing import Preprocessor
from sb3_axiom.networks.stages import Stages
from sb3_axiom.offline.circumstances import Circumstances
from sb3_axiom.spaces import ActionCodec, Arrays, ObservationCodec
from sb3_axiom.spaces.description import describe, flatten

#: Episodes are cut into blocks of time, so that there are at least so many to hold out and to resample.
N_BLOCKS = 200
#: With fewer episodes than this, a return that counted from their starts would leave most of long ones out.
FEW_EPISODES = 30
#: The gain on the standardised features of memory. They are many, and as loud as the observation they would drown it.
MEMORY_GAIN = 0.4


def positions(ends: np.ndarray) -> np.ndarray:
    """How many rows of its episode come before each."""
    rows = np.arange(len(ends))
    return rows - np.maximum.accumulate(np.where(np.append(True, ends[:-1]), rows, 0))


class Dataset:
    """A return counts from each episode's first step or, in a log of a process that goes on and on, from every step."""

    def __init__(self, log: Transitions, observation_space: spaces.Space, action_space: spaces.Space, gamma: float):
        self.log, self.observation_space, self.action_space, self.gamma = log, observation_space, action_space, gamma
        self.action_codec = ActionCodec(describe(action_space, "action"))
        if self.action_codec.by_row or ObservationCodec(describe(observation_space)).sets:
            raise ValueError(
                "the estimator's networks take no set of rows, as choose_from and a Sequence have; to learn from this log, "
                "use from_logs and learn_offline, and judge the policy in an env"
            )
        self.observation_codec = ObservationCodec(describe(flatten(observation_space)))
        self.steps = steps = log.encode(self.observation_codec, self.action_codec, "log")
        self.terminates, self.is_one_step = bool(steps.terminated.any()), bool(steps.terminated.all())
        if gamma == 1 and not self.terminates:
            raise ValueError(
                "no episode of the log terminates, so with gamma=1 a return has no end; give a gamma below 1"
            )
        n_episodes = steps.ends.sum()
        self.per_episode = self.terminates and bool(n_episodes >= min(FEW_EPISODES, len(log) * (1 - gamma) / 3))
        #: What the estimators and the candidates learn from. The checks may move a late reward, or take a level out.
        self.rewards = steps.rewards.astype(float)
        #: The chance that each logged action had, and 0 where the log does not say.
        self.probabilities = steps.infos.get(PROBABILITY_KEY, np.zeros(len(log))).astype(float)
        #: The steps after which the log does not say what happened.
        self.is_cut = steps.ends & ~steps.terminated
        self.position = position = positions(steps.ends)
        #: Each row's block, counted from 0. One customer's decisions stay together, also where each stands by itself.
        self.blocks = np.cumsum(position % max(len(log) // N_BLOCKS, 1) == 0) - 1
        if self.is_one_step and (machines := self.circumstances.machines) and len(machines.labels) >= N_BLOCKS:
            self.blocks = machines.codes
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
        #: How many steps back the features reach.
        self.reach = 0
        self._staged: dict[tuple[str, ...], EncodedSteps] = {}

    def __len__(self) -> int:
        return len(self.log)

    @cached_property
    def circumstances(self) -> Circumstances:
        return Circumstances(self.log, self.steps)

    @property
    def reward_name(self) -> str:
        codebook = self.log.codebook
        return codebook.roles["rewards"][0] if codebook and codebook.roles else "reward"

    def _features(self, observations: Arrays, next_observations: Arrays) -> list[th.Tensor]:
        boxes = [leaf.name for leaf in self.observation_codec.inputs if leaf.kind == "box"]
        preprocessor = Preprocessor(self.observation_codec, (), False, boxes)
        preprocessor.measure(observations)
        return [
            th.cat([part(th.tensor(arrays[name])).flatten(1) for name, part in preprocessor.parts.items()], dim=1)
            for arrays in (observations, next_observations)
        ]

    def part(self, is_kept: np.ndarray) -> "Dataset":
        """These rows, as they were logged."""
        return Dataset(self.log[is_kept], self.observation_space, self.action_space, self.gamma)

    def with_rewards(self, rewards: np.ndarray) -> "Dataset":
        changed = copy.copy(self)
        changed.rewards = rewards
        return changed

    def with_memory(self, reach: int) -> "Dataset":
        """With the features that a model with ``memory=reach`` adds to the observation."""
        stages = Stages([{"memory": reach}], flatten(self.observation_space), self.action_space)
        steps, changed = self.staged(stages), copy.copy(self)
        here, there = (th.from_numpy(side[stages.keys[0]]) for side in (steps.observations, steps.next_observations))
        mean, scale = here.mean(dim=0), MEMORY_GAIN / here.std(dim=0).clamp_min(1e-30) * (here.std(dim=0) > 0)
        changed.features = th.cat([self.features, ((here - mean) * scale).clamp(-5, 5)], dim=1)
        changed.next_features = th.cat([self.next_features, ((there - mean) * scale).clamp(-5, 5)], dim=1)
        changed.reach = reach
        return changed

    def staged(self, stages: Stages | None) -> EncodedSteps:
        """The steps as a model with these stages sees them. Models that are built alike share the result."""
        if stages and (keys := tuple(stages.keys)) not in self._staged:
            self._staged[keys] = stages.on_log(self.steps)
        return self._staged[tuple(stages.keys)] if stages else self.steps

    def in_use(self, actions: np.ndarray) -> np.ndarray:
        """``[rows, parameters]``: whether each parameter belongs to the row's choice."""
        ownership = self.action_codec.ownership
        if ownership is None:
            return np.ones((len(actions), self.action_codec.n_parameters), bool)
        return ownership[np.clip(actions[:, 0].astype(int), 0, len(ownership) - 1)] > 0

    def code(self, actions: np.ndarray) -> th.Tensor:
        """Each choice one-hot, and its parameters."""
        codec = self.action_codec
        code = np.zeros((len(actions), codec.n_actions + codec.n_parameters), np.float32)
        choices = actions[:, : codec.n_branches].astype(np.int64).clip(0, codec.branches - 1)
        np.put_along_axis(code, choices + codec.offsets[:-1], 1, axis=1)
        code[:, codec.n_actions :] = actions[:, codec.n_branches :].clip(-1, 1) * self.in_use(actions)
        return th.from_numpy(code)

    def returns(self, rewards: np.ndarray, gamma: float) -> np.ndarray:
        """From each step to the end of what was logged of its episode."""
        total, totals = 0.0, []
        for reward, is_end in zip(rewards[::-1].tolist(), self.steps.ends[::-1].tolist(), strict=True):
            totals.append(total := reward if is_end else reward + gamma * total)
        return np.array(totals[::-1])

    def deal(self, n_parts: int, rng: np.random.Generator) -> np.ndarray:
        """For each row, the part that its block falls to. Neighbours fall to different parts, so each spans the log."""
        rounds = np.tile(np.arange(n_parts), (self.blocks.max() // n_parts + 1, 1))
        return rng.permuted(rounds, axis=1).ravel()[self.blocks]
