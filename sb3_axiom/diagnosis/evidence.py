"""What a check is given, and what it gives back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from sb3_axiom.data import EncodedSteps
from sb3_axiom.spaces import ActionCodec, Arrays, Leaf, ObservationCodec

#: A larger part of an observation, such as a picture, is reduced to a few random projections.
_MOST_ENTRIES, _N_PROJECTIONS = 512, 16
_MOST_RECENT = 20_000


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong with a run. ``message`` gives the evidence, and what to change."""

    kind: str
    message: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"


#: ``f(evidence)``, which returns or yields findings. None stands for no finding.
Check = Callable[["Evidence"], Any]


def certain(check: Check) -> Check:
    """Marks a quick check that finds nothing in any sound run. ``learn`` warns of its findings."""
    check.is_certain = True  # type: ignore[attr-defined]
    return check


@dataclass(frozen=True)
class Entry:
    """One number of the observation or of the action. Its ``index`` in the leaf is None for a projection."""

    leaf: Leaf
    index: tuple[int, ...] | None

    def code(self, root: str) -> str:
        """As the user's code reaches it, such as ``obs['hud'][3]``."""
        return leaf_code(root, self.leaf) + (str(list(self.index)) if self.index else "")

    @property
    def is_plain(self) -> bool:
        """Whether it means something by itself, unlike a pixel or a cell in a padded set of rows."""
        return self.index is not None and self.leaf.size <= 64 and not (self.leaf.is_image or self.leaf.has_rows)


def leaf_code(root: str, leaf: Leaf) -> str:
    return root + "".join(f"[{key!r}]" for key in leaf.path)


def _entries(leaf: Leaf) -> list[Entry]:
    if leaf.size > _MOST_ENTRIES:
        return [Entry(leaf, None)] * _N_PROJECTIONS
    return [Entry(leaf, index) for index in np.ndindex(leaf.shape)]


def _table(arrays: Arrays, leaves: list[Leaf]) -> np.ndarray:
    parts = []
    for leaf in leaves:
        values = arrays[leaf.name].reshape(-1, leaf.size)
        if leaf.size > _MOST_ENTRIES:
            # Whole weights keep a picture's sums exact, so equal pictures give equal rows wherever they lie in a batch.
            weights = np.random.default_rng(0).integers(-99, 100, (leaf.size, _N_PROJECTIONS)).astype(float)
            values = np.concatenate([rows @ weights for rows in np.split(values, range(256, len(values), 256))])
        parts.append(values)
    return np.concatenate(parts, axis=1, dtype=np.float32)


class Objective(NamedTuple):
    """The ``info`` key that was named as the true objective: its sums beside the returns at points of the run."""

    name: str
    sums: np.ndarray
    returns: np.ndarray


@dataclass(eq=False)
class Evidence:
    """A run's stored steps, episode after episode and the oldest first, in the env's own units.

    Arrays have a row for each step. ``observations``, ``next_observations`` and ``actions`` have a column for each of
    ``inputs`` and ``outputs``. ``rewards`` are those that training learns from: less what the reward terms charge.
    """

    steps: EncodedSteps
    #: Whether the env cut the episode after the step. An episode that is still under way merely ``ends``.
    truncated: np.ndarray
    observation_codec: ObservationCodec
    action_codec: ActionCodec
    #: Of all the stored steps, of which ``steps`` may be a part: the least and the most reward, and whether any terminates.
    reward_range: tuple[float, float]
    ever_terminates: bool
    #: The model, ours or a stock one. None in the evidence of demonstrations.
    model: Any = None
    demos: "Evidence | None" = None
    #: The ``info["is_success"]`` of the last episodes, where the env reports it.
    successes: list[bool] = field(default_factory=list)
    objective: Objective | None = None
    #: Gives the model's value of the steps with these numbers, in the reward's units.
    values: Callable[[np.ndarray], np.ndarray] | None = None
    #: Whether the run has come to its end, so that what has not happened yet will not.
    is_over: bool = True
    #: Each reward term that has a limit, with its amount in each step.
    costs: list[tuple[Any, np.ndarray]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.rewards, self.terminated, self.ends = self.steps.rewards.astype(float), *self.steps[4:6]
        self.inputs = [entry for leaf in self.observation_codec.inputs for entry in _entries(leaf)]
        leaves = sorted(self.action_codec.leaves, key=lambda leaf: leaf.kind == "box")
        self.outputs = [Entry(leaf, index) for leaf in leaves for index in np.ndindex(leaf.shape)]
        #: For each episode: the row of its last step and of its first, and its length.
        self.last = np.flatnonzero(self.ends)
        self.lengths = np.diff(self.last, prepend=-1)
        self.first = self.last - self.lengths + 1
        #: For each step: the number of its episode, and its own number within that.
        self.episode = np.repeat(np.arange(len(self.last)), self.lengths)
        self.time = np.arange(len(self)) - self.first[self.episode]
        #: The steps that show what the agent has learned: the last quarter.
        self.recent = np.arange(len(self) - min(-(-len(self) // 4), _MOST_RECENT), len(self))

    def __len__(self) -> int:
        return len(self.rewards)

    @cached_property
    def observations(self) -> np.ndarray:
        return _table(self.steps.observations, self.observation_codec.inputs)

    @cached_property
    def next_observations(self) -> np.ndarray:
        return _table(self.steps.next_observations, self.observation_codec.inputs)

    @cached_property
    def actions(self) -> np.ndarray:
        codec = self.action_codec
        choices, parameters = np.split(self.steps.actions, [codec.n_branches], axis=1)
        return np.concatenate([choices + codec.starts, codec.unscaled(parameters)], axis=1)

    @cached_property
    def changes(self) -> np.ndarray:
        return self.next_observations - self.observations

    @cached_property
    def moves(self) -> np.ndarray:
        """For each input: the share of the steps that change it."""
        return (self.changes != 0).mean(axis=0)

    @cached_property
    def counters(self) -> np.ndarray:
        """For each input: whether it only ever rises within an episode, or only falls, and is more than a flag."""
        is_monotone = (self.changes >= 0).all(axis=0) | (self.changes <= 0).all(axis=0)
        return is_monotone & (np.add.reduceat(self.changes != 0, self.first, dtype=np.int32).max(axis=0) > 1)

    @cached_property
    def clocks(self) -> np.ndarray:
        """For each input: whether it changes at each step, and is the same at that step of every episode."""
        columns, starts = np.flatnonzero(self.moves > 0.9), self.first[self.lengths > 1][-100:]
        found = np.zeros(len(self.inputs), bool)
        if len(starts) > 2:
            rows = np.flatnonzero(np.isin(self.first[self.episode], starts))
            longest = self.first[self.episode[rows[self.time[rows].argmax()]]]
            both = self.observations[np.stack([rows, longest + self.time[rows]])][..., columns]
            found[columns] = (both[0] == both[1]).mean(axis=0) > 0.9
        return found

    @cached_property
    def noise(self) -> np.ndarray:
        """For each input: whether it changes at each step to a value that it has hardly ever had."""
        found, recent = self.moves > 0.99, self.observations[self.recent]
        found[found] = [len(np.unique(column)) > len(recent) / 2 for column in recent[:, found].T]
        return found

    @cached_property
    def finished(self) -> np.ndarray:
        """For each episode: whether the env ended it."""
        return (self.terminated | self.truncated)[self.last]

    @cached_property
    def is_recent(self) -> np.ndarray:
        """For each episode: whether the env ended it within the ``recent`` steps."""
        return self.finished & (self.last >= self.recent[0])

    @cached_property
    def wins(self) -> np.ndarray:
        """For each episode: whether it ended in a terminal state that pays far more than other steps, and so is a goal."""
        usual, high = (
            np.quantile(self.rewards[~self.terminated], [0.5, 0.99]) if not self.terminated.all() else (np.inf, 0)
        )
        found = self.terminated[self.last] & (self.rewards[self.last] > high + abs(high - usual))
        # A payment that comes at a fixed time ends no quest.
        return found & (np.ptp(self.lengths[self.finished]) > 0 if found.any() else False)

    @cached_property
    def success_rate(self) -> float | None:
        """In the recent episodes: by ``is_success``, or else by ``wins``. None for a task with no known goal."""
        count = int(self.is_recent.sum())
        if self.successes and count:
            return float(np.mean(self.successes[-count:]))
        has_goal = self.wins.any() or (self.demos is not None and self.demos.wins.any())
        return float(self.wins[self.is_recent].mean()) if has_goal and count else None
