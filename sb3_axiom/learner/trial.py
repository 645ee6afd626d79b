"""``keep_best``: a run's last steps try its recent policies, and confirm the best on fresh episodes."""

import math
import zlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import nn

from sb3_axiom.learner.contest import Contest, Player
from sb3_axiom.learner.race import FINAL
from sb3_axiom.learner.turns import Turn
from sb3_axiom.policies import AxiomPolicy

#: The share of the run that the trial takes, and the share of the trial that goes on choosing.
TRIAL, CHOOSING = 0.25, 0.6
#: The most policies to try, and the turns that choosing must have room for, for each.
N_POLICIES, TURNS_EACH = 8, 2
#: A plant that never ends is tried in so many turns.
N_PIECES = 50
#: That of an interval; that of the one-sided bound on a cost, and how far above its limit that may lie.
CONFIDENCE, COST_CONFIDENCE, TOLERANCE = 0.95, 0.9, 0.05
#: The arguments that change what a trained policy does, so that its trial no longer holds.
CHANGE_THE_POLICY = {"constraints", "budget", "support", "risk", "max_change"}


@dataclass(frozen=True)
class Trial:
    """How the policy that ``keep_best`` chose did, greedily, on episodes that had no part in the choice.

    :param episodes: How many those were.
    :param reward: Their mean return, in the env's units.
    :param costs: The mean of each reward term's amount in an episode, by the term's name.
    :param intervals: A 95% interval of each of those means, under "reward" and the names of the costs.
    :param keeps_limits: Whether, for each term with a ``limit``, the cost's one-sided 90% bound is within 5% of it.
    :param cut_at: Where episodes went on for too long: the number of steps that counted as one.
    """

    episodes: int
    reward: float
    costs: dict[str, float]
    intervals: dict[str, tuple[float, float]]
    keeps_limits: bool
    cut_at: int | None = None

    def __str__(self) -> str:
        means = {"reward": self.reward, **self.costs}
        figures = ", ".join(f"{x} {means[x]:.4g} [{low:.4g}, {high:.4g}]" for x, (low, high) in self.intervals.items())
        return f"{figures} over {self.episodes} fresh episodes" + (
            f", cut at {self.cut_at} steps" if self.cut_at else ""
        )

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Trial":
        return replace(cls(**fields), intervals={name: (x[0], x[1]) for name, x in fields["intervals"].items()})


class Selection(Contest):
    """The policies come from the end of training, after any race. None of them learns during the trial."""

    def __init__(self, start: int, end: int) -> None:
        super().__init__(start, end)
        self.training_end = end - int(TRIAL * (end - start))
        first = start + FINAL * (self.training_end - start)
        #: The steps at which a policy is still to be kept. The last is the learner's own.
        self.due = np.linspace(first, self.training_end, N_POLICIES + 1)[1:].tolist()
        #: The steps at which each had had a turn, and at which the winner was chosen.
        self.first_round: int | None = None
        self.chosen: int | None = None
        #: The least and the largest sums of any turn in the trial.
        self.extremes: list[list[float]] = []
        self.n_tried, self.longest_episode, self.was_cut = 1, 0, False

    @property
    def is_on(self) -> bool:
        return not self.due

    def _longest_turn(self, n_envs: int) -> int:
        piece = (self.end - self.training_end) // max(N_PIECES, 5 * n_envs)
        return max(piece, 2 * self.longest_episode, 1) if self.is_on else self.end

    def record(self, step: int, rewards: np.ndarray, amounts: np.ndarray | None, dones: np.ndarray) -> None:
        if self.is_on:
            super().record(step, rewards, amounts, dones)
            return
        for turn in self._turns.add(rewards, amounts, dones):
            self._measure(turn)
            self.longest_episode = max(self.longest_episode, turn.length)
        if step >= self.due[0]:
            self.due = [x for x in self.due if x > step]
            self._weights.find()
            self.players = [x for x in self.players if x.snapshot is None or self._weights.fits(x.snapshot)]
            if self.due:
                self.players.append(Player(len(self.due), self._weights.take()))
            else:
                self._open(len(dones))

    def forget_copies(self) -> None:
        self._enter([Player(0)])
        self.chosen = None

    def _open(self, n_envs: int) -> None:
        """With as many of the newest policies as there is room for, once the episodes under way are over."""
        self._turns.cut_at(longest := self._longest_turn(n_envs))
        n_turns = (self._deadline() - self.training_end) / (self.mean_length or longest) - n_envs
        self._enter(sorted(self.players, key=lambda x: x.rank)[: max(int(n_turns / TURNS_EACH), 1)])
        self.n_tried = len(self.players)

    def _deadline(self) -> float:
        """The step by which the winner is chosen. It leaves each env the time to end an episode and to play two more."""
        usual = self.training_end + CHOOSING * (self.end - self.training_end)
        return min(usual, self.end - 3 * self.longest_episode * len(self._playing))

    def _end_turn(self, step: int, turn: Turn) -> None:
        if self._playing[turn.env]:
            sums = np.array([turn.sums, *self.extremes])
            self.extremes = [sums.min(axis=0).tolist(), sums.max(axis=0).tolist()]
            self.was_cut |= turn.length == self._turns.longest
        if self.chosen is not None:
            return
        if self.first_round is None and all(x.results for x in self.players):
            self.first_round = step
        deadline = self._deadline()
        # The field halves in equal times, so that each round has about as many steps (Karnin et al. 2013).
        left = (deadline - step) / (deadline - (self.first_round or step)) if step < deadline else 0
        if (n_staying := math.ceil(self.n_tried**left)) < len(self.players):
            ranked = sorted(self.players, key=self._merit, reverse=True)
            self._lead(ranked[0])
            for player in ranked[n_staying:]:
                self._drop(player)
        self.chosen = step if len(self.players) == 1 else None

    def _merit(self, player: Player) -> tuple[float, float, int]:
        """First how far its costs are over their limits, then its score, then how new it is."""
        if not player.results:
            return -math.inf, -math.inf, -player.rank
        costs = zip(self._terms, self._results(player)[:, 3:].mean(axis=0), strict=True)
        excess = sum(
            max(cost - term.limit, 0) / (abs(term.limit) or 1) for term, cost in costs if term.limit is not None
        )
        return -excess, self._scores(player).mean(), -player.rank

    def result(self, step: int, names: list[str]) -> Trial | None:
        """None if the winner has not played two fresh episodes.

        :param names: Of the reward terms.
        """
        if self.chosen is None:
            return None
        results = self._results(self.players[0], self.chosen)
        starts, envs = results[:, 0], results[:, 1].astype(int)
        # The end of the run cuts off long episodes more often than short ones. Yet one env's mean is unbiased if its first
        # episode had the time to end (Glynn and Heidelberger 1990), so only those envs count, and each as much as another.
        is_counted = np.isin(envs, envs[starts <= step - self.longest_episode * len(self._playing)])
        if len(sums := results[is_counted, 2:]) < 2:
            return None
        weights = 1 / np.bincount(envs)[envs[is_counted]]
        means, bounds = np.average(sums, axis=0, weights=weights), self._bound(sums, weights, 1, COST_CONFIDENCE)
        low, high = (self._bound(sums, weights, side, (1 + CONFIDENCE) / 2).tolist() for side in (-1, 1))
        limits = [(x.limit, bound) for x, bound in zip(self._terms, bounds[1:], strict=True) if x.limit is not None]
        return Trial(
            episodes=len(sums),
            reward=float(means[0]),
            costs=dict(zip(names, means[1:].tolist(), strict=True)),
            intervals=dict(zip(["reward", *names], zip(low, high, strict=True), strict=True)),
            keeps_limits=all(bound <= limit + TOLERANCE * abs(limit) for limit, bound in limits),
            cut_at=self._turns.longest if self.was_cut else None,
        )

    def _bound(self, sums: np.ndarray, weights: np.ndarray, side: int, confidence: float) -> np.ndarray:
        """Student's, with one more episode at the trial's extreme on that side: a few episodes may all miss a rare failure."""
        from scipy.special import stdtrit  # Every model imports this module, and few hold a trial.

        sums, weights = np.vstack([sums, self.extremes[side > 0]]), np.append(weights, weights.mean())
        means, n = np.average(sums, axis=0, weights=weights), weights.sum() ** 2 / np.square(weights).sum()
        errors = np.sqrt(np.average(np.square(sums - means), axis=0, weights=weights) / (n - 1))
        return means + side * stdtrit(n - 1, confidence) * errors


def fingerprint(policy: AxiomPolicy) -> int:
    """Of the weights that act, by which a trial knows its policy."""
    weights = nn.ModuleList(policy.online_modules()).parameters()
    return zlib.crc32(b"".join(x.detach().cpu().contiguous().numpy().tobytes() for x in weights))
