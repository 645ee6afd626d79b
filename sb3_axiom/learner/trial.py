"""``keep_best``: a run's last steps try its recent policies, and confirm the best on fresh episodes."""

import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_axiom.learner.bounds import bounds, per_step, tolerated
from sb3_axiom.learner.calibration import Calibration
from sb3_axiom.learner.contest import Contest, Player
from sb3_axiom.learner.greedy_turns import GreedyTurns
from sb3_axiom.learner.race import FINAL, N_TURNS
from sb3_axiom.learner.snapshots import Weights
from sb3_axiom.learner.turns import Turn
from sb3_axiom.policies import AxiomPolicy

#: The share of the run that the trial takes, and the share of the trial that goes on choosing or on calibrating.
TRIAL, CHOOSING, CALIBRATING = 0.25, 0.6, 0.5
#: A calibration takes its turns together in at most so many samples.
N_SAMPLES = 100
#: The most policies to try, and the turns that choosing must have room for, for each.
N_POLICIES, TURNS_EACH = 8, 2
#: A plant that never ends is tried in so many turns. So is one with a limit for each step, unless each env has room for
#: this many episodes.
N_PIECES, LEAST_EPISODES = 50, 8
#: The arguments that change what a trained policy does or should do, so that its trial no longer holds.
CHANGE_THE_POLICY = {"constraints", "budget", "support", "risk", "max_change", "limits"}


@dataclass(frozen=True)
class Trial:
    """How the policy that ``keep_best`` chose did, greedily, on episodes that had no part in the choice.

    :param episodes: How many those were.
    :param reward: Their mean return, in the env's units.
    :param costs: The mean of each reward term's amount in an episode, or in a step if its limit is for one, by its name.
    :param intervals: A 95% interval of each of those means, under "reward" and the names of the costs.
    :param keeps_limits: Whether, for each term with a ``limit``, the cost's one-sided 90% bound is within 5% of it.
    :param cut_at: Where episodes went on for too long: the number of steps that counted as one.
    :param unkept: Those limits that it does not keep so, by the cost's name.
    """

    episodes: int
    reward: float
    costs: dict[str, float]
    intervals: dict[str, tuple[float, float]]
    keeps_limits: bool
    cut_at: int | None = None
    unkept: dict[str, float] = field(default_factory=dict)

    def __str__(self) -> str:
        means = {"reward": self.reward, **self.costs}
        figures = ", ".join(f"{x} {means[x]:.4g} [{low:.4g}, {high:.4g}]" for x, (low, high) in self.intervals.items())
        return f"{figures} over {self.episodes} fresh episodes" + (
            f", cut at {self.cut_at} steps" if self.cut_at else ""
        )

    def doubt(self) -> str | None:
        """What is wrong with the limits that it does not keep."""
        faults, advice = [], "That is too close to tell; learn for longer, or evaluate it on more episodes"
        for name, limit in self.unkept.items():
            cost, (low, high) = self.costs[name], self.intervals[name]
            is_broken = low > limit or low == limit == 0 < cost  # One event is more than none.
            verb = "breaks" if is_broken else "may break"
            faults.append(f"{verb} its limit of {limit:g} on {name!r}, at {cost:.3g} [{low:.3g}, {high:.3g}]")
            if is_broken:
                advice = "No policy was found that keeps the limits: they cannot be met, or need a longer run"
                advice += ". For a limit of 0, rule the actions out with a mask, or allow a small cost" * (limit == 0)
        return f"over {self.episodes} fresh episodes the policy {' and '.join(faults)}. {advice}" if faults else None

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
        #: Where a limit binds, it takes the place of the choice among policies.
        self.calibration: Calibration | None = None

    def begin(
        self, weights: Weights, n_envs: int, terms: Sequence[Any], train: Callable[[int], None] | None = None
    ) -> None:
        """:param train: For ``Calibration.branch``, if the learner can be trained so."""
        super().begin(weights, n_envs, terms)
        self._train, self._sample, self._sampled_at = train, list[Turn](), self.training_end
        piece = self.end if self.needs_episodes else max((self.training_end - self.start) // n_envs // N_TURNS, 1)
        self._greedy = None if all(term.hears_exploration for term in terms) else GreedyTurns(n_envs, piece)

    @property
    def needs_episodes(self) -> bool:
        """A piece of an episode says nothing of a limit on the whole."""
        return any(term.limit is not None and not term.per_step for term in self._terms)

    @property
    def greedy(self) -> GreedyTurns | None:
        """Those of the training, if a reward term asks for them."""
        return self._greedy

    @property
    def is_on(self) -> bool:
        return not self.due

    def _longest_turn(self, n_envs: int) -> int:
        piece = (self.end - self.training_end) // max(N_PIECES, 5 * n_envs)
        return max(piece, 2 * self.longest_episode, 1) if self.is_on and not self.needs_episodes else self.end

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
        self.chosen = self.calibration = None

    def _open(self, n_envs: int) -> None:
        """With as many of the newest policies as there is room for, once the episodes under way are over."""
        is_crowded = LEAST_EPISODES * self.longest_episode * n_envs > self.end - self.training_end
        if is_crowded and any(self._is_per_step) and not self.needs_episodes:
            self.longest_episode = 0  # Pieces serve as well.
        self._turns.cut_at(longest := self._longest_turn(n_envs))
        if self._train and (calibration := Calibration.of(self._terms)):
            self._enter([Player(0)])
            calibration.branch(self._weights, self._terms, self._train)
            self._weights.blend(calibration.copies, calibration.position)
            self.calibration = calibration
            return
        n_turns = (self._deadline() - self.training_end) / (self.mean_length or longest) - n_envs
        self._enter(sorted(self.players, key=lambda x: x.rank)[: max(int(n_turns / TURNS_EACH), 1)])
        self.n_tried = len(self.players)

    def _deadline(self) -> float:
        """The step by which the winner is chosen. It leaves each env the time to end an episode and to play two more."""
        usual = self.training_end + (CALIBRATING if self.calibration else CHOOSING) * (self.end - self.training_end)
        return min(usual, self.end - 3 * self.longest_episode * len(self._playing))

    def _end_turn(self, step: int, turn: Turn) -> None:
        if self._playing[turn.env]:
            sums = np.array([turn.sums / np.where(self._is_per_step, turn.length, 1), *self.extremes])
            self.extremes = [sums.min(axis=0).tolist(), sums.max(axis=0).tolist()]
            self.was_cut |= turn.length == self._turns.longest
        if self.chosen is not None:
            return
        if self.calibration:
            self._calibrate(self.calibration, step, turn)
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

    def _calibrate(self, calibration: Calibration, step: int, turn: Turn) -> None:
        """A sample has a turn for each env, or more where turns are short."""
        n_envs, deadline = len(self._playing), self._deadline()
        if step < (self.training_end + deadline) / 2:  # The search's first blends say little of its last.
            self.extremes = []
        self._sample += [turn] if self._playing[turn.env] else []
        is_full = len(self._sample) >= n_envs and step - self._sampled_at >= (deadline - self.training_end) / N_SAMPLES
        if is_full:
            lengths, sums = np.array([x.length for x in self._sample]), np.array([x.sums for x in self._sample])
            costs = self._figures(lengths, sums)[:, 1:].mean(axis=0)
            calibration.move(costs[calibration.columns], (self.end - deadline) / float(lengths.sum()))
            self._sample, self._sampled_at = [], step
        if step >= deadline:
            calibration.settle()
            self.chosen, calibration.copies, copies = step, [], calibration.copies
            self._weights.blend(copies, calibration.position)
        elif is_full:
            has_time = step < deadline - (deadline - self.training_end) / 3
            if has_time and self._train and calibration.widen(self._terms):
                calibration.branch(self._weights, self._terms, self._train)
            self._weights.blend(calibration.copies, calibration.position)

    @property
    def _is_per_step(self) -> list[bool]:
        return [False, *(term.per_step for term in self._terms)]

    def _figures(self, lengths: np.ndarray, sums: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        """The turns' sums, with each amount in the units of its limit."""
        return np.where(self._is_per_step, per_step(sums, lengths, weights), sums)

    def _merit(self, player: Player) -> tuple[float, float, int]:
        """First how far its costs are over their limits, then its score, then how new it is."""
        if not len(results := self._results(player)):
            return -math.inf, -math.inf, -player.rank
        costs = self._figures(results[:, 2], results[:, 3:]).mean(axis=0)[1:]
        limits = [(x.limit, cost) for x, cost in zip(self._terms, costs, strict=True) if x.limit is not None]
        excess = sum(max(cost - limit, 0) / (abs(limit) or 1) for limit, cost in limits)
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
        if is_counted.sum() < 2:
            return None
        weights = 1 / np.bincount(envs)[envs[is_counted]]
        sums = self._figures(results[is_counted, 2], results[is_counted, 3:], weights)
        means = np.average(sums, axis=0, weights=weights)
        low, high, most = (x.tolist() for x in bounds(sums, weights, np.array(self.extremes)))
        unkept = {
            name: float(term.limit)
            for name, term, bound in zip(names, self._terms, most[1:], strict=True)
            if term.limit is not None and bound > tolerated(term.limit)
        }
        return Trial(
            episodes=len(sums),
            reward=float(means[0]),
            costs=dict(zip(names, means[1:].tolist(), strict=True)),
            intervals=dict(zip(["reward", *names], zip(low, high, strict=True), strict=True)),
            keeps_limits=not unkept,
            cut_at=self._turns.longest if self.was_cut else None,
            unkept=unkept,
        )

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"calibration": self.calibration and self.calibration.state_dict()}

    @classmethod
    def from_state(cls, state: dict[str, Any], device: th.device) -> Any:
        calibration = state.get("calibration") and Calibration.from_state(state["calibration"], device)
        return super().from_state(state | {"calibration": calibration}, device)


def fingerprint(policy: AxiomPolicy) -> int:
    """Of the weights that act, by which a trial knows its policy."""
    weights = nn.ModuleList(policy.online_modules()).parameters()
    return zlib.crc32(b"".join(x.detach().cpu().contiguous().numpy().tobytes() for x in weights))
