"""A contest: copies of a learner take episodes in turn, and the worst drop out. The learner itself holds the leader."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch as th

from sb3_axiom.learner.snapshots import Snapshot, Weights
from sb3_axiom.learner.turns import Turn, Turns

#: For each env: as it takes them, and encoded.
Actions = tuple[Any, np.ndarray]


@dataclass(eq=False)
class Player:
    #: Its place in the order of preference, which decides where the scores cannot.
    rank: int
    #: None for the leader.
    snapshot: Snapshot | None = None
    #: For each of its turns: the step at which that began, its env, its length, and its ``sums``.
    results: list[list[float]] = field(default_factory=list)
    #: How much of the env it has had.
    share: float = 0.0


class Contest:
    """Steps are the model's ``num_timesteps``. The attributes without an underscore are what a checkpoint keeps."""

    _weights: Weights
    _turns: Turns
    #: Who has each env's turn. With None the leader plays it, and it does not count.
    _playing: list[Player | None] = []  # noqa: RUF012
    _terms: Sequence[Any]

    def __init__(self, start: int, end: int) -> None:
        self.start, self.end = start, end
        #: The leader first.
        self.players = [Player(0)]
        #: Of the turns so far.
        self.mean_length = 0.0

    def begin(self, weights: Weights, n_envs: int, terms: Sequence[Any]) -> None:
        """For each call of ``learn``.

        :param terms: The buffer's reward terms, whose prices come off the scores.
        """
        self._weights, self._terms, self._playing = weights, terms, [None] * n_envs
        self._turns = Turns(n_envs, len(terms), self._longest_turn(n_envs))

    def _longest_turn(self, n_envs: int) -> int:
        raise NotImplementedError

    def forget_copies(self) -> None:
        """Go on from the learner's weights as they are now."""
        raise NotImplementedError

    def act(self, choose: Callable[[], Actions]) -> Actions:
        """For each env, what ``choose()`` gives it with the networks of the player whose turn it is."""
        snapshots = [player.snapshot if player else None for player in self._playing]
        first = snapshots[0]
        actions = self._weights.acting_as(first, choose) if first else choose()
        for snapshot in dict.fromkeys(x for x in snapshots if x is not first) if len(snapshots) > 1 else ():
            others = self._weights.acting_as(snapshot, choose) if snapshot else choose()
            take_over(actions, others, (env for env, x in enumerate(snapshots) if x is snapshot))
        return actions

    def record(self, step: int, rewards: np.ndarray, amounts: np.ndarray | None, dones: np.ndarray) -> None:
        """Take in a step of each env."""
        for turn in self._turns.add(rewards, amounts, dones):
            self._measure(turn)
            if player := self._playing[turn.env]:
                player.results.append([step - turn.length * len(dones), turn.env, turn.length, *turn.sums.tolist()])
                player.share += turn.length
            self._end_turn(step, turn)
            # Its steps and its turns both count, so that neither one who dawdles nor one who fails early crowds out the rest.
            self._playing[turn.env] = player = min(self.players, key=lambda x: (x.share, x.rank))
            player.share += self.mean_length

    def leave_out(self, envs: Iterable[int]) -> None:
        """The leader plays the turns under way in these envs, and they do not count."""
        for env in envs:
            self._playing[env] = None

    def _measure(self, turn: Turn) -> None:
        self.mean_length += (turn.length - self.mean_length) * (0.1 if self.mean_length else 1)

    def _end_turn(self, step: int, turn: Turn) -> None:
        """Before the env's next turn is given out."""

    def _enter(self, players: list[Player]) -> None:
        """Start afresh, with these."""
        self.players, self._playing = players, [None for _ in self._playing]

    def _lead(self, player: Player) -> None:
        if player.snapshot is not None:
            with self._weights.policy.shared.lock:
                self.players[0].snapshot = self._weights.take()
                self._weights.put(player.snapshot)
                player.snapshot = None
                self.players.sort(key=lambda x: x is not player)

    def _drop(self, player: Player) -> None:
        """Not the leader, who finishes its episodes."""
        self.players.remove(player)
        self._playing = [None if x is player else x for x in self._playing]

    def _results(self, player: Player, since: float = 0) -> np.ndarray:
        """A row for each turn that began at that step or later."""
        results = np.reshape(player.results, (-1, 4 + len(self._terms)))
        return results[results[:, 0] >= since]

    def _scores(self, player: Player, since: float = 0) -> np.ndarray:
        """Its returns, less the reward terms at today's prices."""
        allowed = sum(term.price * term.limit for term in self._terms if term.per_step and term.limit)
        return self._results(player, since)[:, 2:] @ [allowed, 1, *(-float(term.price) for term in self._terms)]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name[0] != "_"}

    def state_dict(self) -> dict[str, Any]:
        players = [vars(x) | {"snapshot": x.snapshot and x.snapshot.state_dict()} for x in self.players]
        return self.__getstate__() | {"players": players}

    @classmethod
    def from_state(cls, state: dict[str, Any], device: th.device) -> Any:
        contest = object.__new__(cls)
        vars(contest).update(state, players=[Player(**x) for x in state["players"]])
        for player in contest.players[1:]:
            player.snapshot = Snapshot.from_state(player.snapshot, device)  # type: ignore[arg-type]
        return contest


def take_over(actions: Actions, others: Actions, envs: Iterable[int]) -> None:
    for env in envs:
        actions[0][env], actions[1][env] = others[0][env], others[1][env]


def lead_of(scores: np.ndarray, other: np.ndarray) -> float:
    """By how many standard errors the first mean is above the second; 0 where too few scores show how they vary."""
    freedom = len(scores) + len(other) - 2
    if not (len(scores) and len(other)) or freedom < 2:
        return 0.0
    variance = (scores.var() * len(scores) + other.var() * len(other)) / freedom
    error, gap = math.sqrt(variance * (1 / len(scores) + 1 / len(other))), float(scores.mean() - other.mean())
    return gap / max(error, 1e-6 * abs(scores.mean()), 1e-30)  # Rounding is no lead.
