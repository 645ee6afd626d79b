"""A policy's gain where actions have consequences: fitted Q evaluation, checked by a doubly robust estimate."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import stats

from sb3_axiom.offline.behaviour import Overlap
from sb3_axiom.offline.dataset import Dataset
from sb3_axiom.offline.fqe import N_MEMBERS, FittedQEvaluation, Values

#: The error that all the networks share, which resampling cannot show, is taken to be this share of the gain.
SHARED_ERROR = 0.1
#: Half of a 90% interval, in standard errors.
Z_90 = float(stats.norm.ppf(0.95))


class Gain(NamedTuple):
    gain: float
    second_gain: float
    #: Half the width of the 90% interval.
    margin: float
    #: For a one-step log that all rows judge: each row's guess of the gain.
    scores: np.ndarray | None = None


class SequentialGain:
    """The gain is the discounted sum, along the log's own episodes, of ``Q(s, π(s)) − Q(s, a)`` (Kakade and Langford 2002).

    That is fitted Q evaluation less its mean error on the log, and exactly 0 for a policy that does what was logged.
    """

    def __init__(self, logged: Dataset, rng: np.random.Generator) -> None:
        self.logged, self.rng, self.evaluator = logged, rng, FittedQEvaluation(logged)
        #: The weight of what follows each cut in the mean return, and the share of that return which lies before them.
        self.tails = logged.gamma * logged.weights * logged.is_cut
        self.seen = 1 - self.tails.sum()
        self.learn_from(np.arange(len(logged)))
        self._everything = self.rows, self.is_own, self.seed

    def learn_from(self, rows: np.ndarray) -> None:
        """Fit values to these rows alone, from now on. Policies get the same halves and draws, and so compare closely."""
        self.rows, self.seed = rows, int(self.rng.integers(2**31))
        self.is_own = self.evaluator.deal(rows, self.rng)

    def _tail(self, values: Values) -> np.ndarray:
        """``[members]``: how much more the states after the cuts are worth than the starts, with the cuts' weights."""
        return values.following @ self.tails - values.own @ self.logged.starts * self.tails.sum()

    @cached_property
    def _operator_tail(self) -> np.ndarray:
        return self._tail(self.evaluator.evaluate(None, *self._everything)) if self.tails.any() else np.zeros(N_MEMBERS)

    @property
    def operator(self) -> float:
        """The operator's return."""
        return float((self.logged.steps.rewards @ self.logged.weights + self._operator_tail.mean()) / self.seen)

    def _error_of_sum(self, terms: np.ndarray, shares: np.ndarray, blocks: np.ndarray) -> float:
        """The standard error of a sum over rows, from how far each block is from its share of that."""
        return math.hypot(*np.bincount(blocks, terms - shares / shares.sum() * terms.sum()).tolist()) / self.seen

    def _second_gain(self, values: Values, ratios: np.ndarray, tail: float) -> tuple[float, float]:
        """Weighted doubly robust (Thomas and Brunskill 2016), with the ratio of one step; and its correction's error.

        A row's errors are those of the members that did not learn from it.
        """
        logged, rows = self.logged, self.rows
        shares = np.full(values.own.shape, 1 / N_MEMBERS)
        shares[:, rows] = ~self.is_own / (N_MEMBERS // 2)
        advantages = ((values.own - values.taken) * shares).sum(axis=0)
        errors = (logged.rewards + logged.gamma * values.following - values.taken)[:, rows]
        weights = logged.weights[rows] / max(logged.weights[rows].sum(), 1e-300)
        errors = ((errors - (errors @ weights)[:, None]) * shares[:, rows]).sum(axis=0)
        terms = logged.weights.sum() * weights * (ratios[rows] / max(ratios[rows] @ weights, 0.1) - 1) * errors
        gain = (advantages @ logged.weights + terms.sum() + tail) / self.seen
        return float(gain), self._error_of_sum(terms, weights + 1e-300, logged.blocks[rows])

    def __call__(self, actions: np.ndarray, next_actions: np.ndarray, overlap: Overlap) -> Gain:
        logged, operator_tail = self.logged, self._operator_tail
        values = self.evaluator.evaluate((actions, next_actions), self.rows, self.is_own, self.seed)
        terms, tails = (values.own - values.taken) * logged.weights, self._tail(values) - operator_tail
        gains, terms = (terms.sum(axis=1) + tails) / self.seen, terms.mean(axis=0)
        gain = float(gains.mean())
        second, noise = self._second_gain(values, overlap.ratios, tails.mean())
        errors = [
            self._error_of_sum(terms, logged.starts, logged.blocks),
            math.sqrt(max((second - gain) ** 2 - noise**2, 0)),  # What chance does not explain of their difference.
            np.abs(terms[~overlap.is_covered]).sum() / self.seen,
            SHARED_ERROR * gain,
        ]
        return Gain(
            gain, second, math.hypot(stats.t.ppf(0.95, N_MEMBERS - 1) * gains.std(), Z_90 * math.hypot(*errors))
        )
