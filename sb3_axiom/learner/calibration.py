"""Ending on a policy that keeps its limits: a blend of copies that were trained at lower and at higher prices.

A price finds the right policy only on average, and a few noisy episodes cannot tell many policies apart. Along a blend the
cost changes steadily, so every episode helps to find the one place where it meets the limit.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch as th

from sb3_axiom.learner.bounds import TOLERANCE
from sb3_axiom.learner.snapshots import Snapshot, Weights

#: The first copies' prices lie so many doublings below and above the learner's. They are trained at most so many times.
SPREAD, N_ROUNDS = 0.6, 3
#: The n-th sample moves a position by ``GAIN / n ** DECAY`` of its relative excess.
GAIN, DECAY = 0.6, 0.75
#: It aims so many standard errors below the tolerated cost, for the search's own error and for the bound that follows.
CAUTION = 3.3
#: New copies take so many standard errors of excess at an end of the blend, over this share of the samples.
CLEAR, EVIDENCE = 2.5, 0.15


@dataclass(eq=False)
class Calibration:
    """A Robbins-Monro search with one position for each limit: 0 at the copy where it is cheap, and 1 where it is dear.

    :param columns: The reward terms whose prices it varies.
    :param limits: Theirs.
    :param ranges: For each of them, the cheap and the dear price, in doublings above the learner's.
    """

    columns: list[int]
    limits: list[float]
    ranges: list[list[float]]
    position: list[float]
    #: The copy at which every price is low, and then one for each limit.
    copies: list[Snapshot] = field(default_factory=list)
    #: For each sample with these copies: the position, and the costs.
    positions: list[list[float]] = field(default_factory=list)
    costs: list[list[float]] = field(default_factory=list)
    n_rounds: int = 0
    #: How many samples the steps that will confirm the result would make.
    n_samples: float = 1.0

    @classmethod
    def of(cls, terms: Sequence[Any]) -> "Calibration | None":
        """None if no limit binds."""
        columns = [n for n, term in enumerate(terms) if term.limit is not None and term.price_at(0) is not None]
        limits, ranges = [terms[n].limit for n in columns], [[-SPREAD, SPREAD] for _ in columns]
        return cls(columns, limits, ranges, [0.5] * len(columns)) if columns else None

    def branch(self, weights: Weights, terms: Sequence[Any], train: Callable[[int], None]) -> None:
        """Train the copies from the learner, on the steps that are stored.

        :param train: ``f(n_copies)``, which updates the learner for its share of the work.
        """
        terms = [terms[column] for column in self.columns]
        before, copies = [term.price for term in terms], []
        try:
            for dear in (None, *terms):
                _set_prices(terms, [term.price_at(x[term is dear]) for term, x in zip(terms, self.ranges, strict=True)])
                with weights.learning_as(copy := weights.take()):
                    train(len(terms) + 1)
                copies.append(copy)
        finally:
            _set_prices(terms, before)
        self.copies, self.positions, self.costs, self.n_rounds = copies, [], [], self.n_rounds + 1

    def aims(self) -> np.ndarray:
        """The costs to search for: the noisier they are, the further below the limits."""
        limits, costs = np.array(self.limits), self.costs[len(self.costs) // 3 :]
        error = np.std(costs, axis=0, ddof=1) / math.sqrt(self.n_samples) if len(costs) > 1 else 0
        return limits - np.clip(CAUTION * error - TOLERANCE * abs(limits), 0, abs(limits) / 2)

    def move(self, costs: np.ndarray, n_samples: float) -> None:
        """Take in what the blend cost at today's position.

        :param n_samples: How many of its length there will be room to confirm the result on.
        """
        self.n_samples = 1 / (1 / self.n_samples + (1 / n_samples - 1 / self.n_samples) / (len(self.costs) + 1))
        self.positions.append(self.position)
        self.costs.append(costs.tolist())
        excess = np.array(self.costs) - self.aims()
        size = np.maximum(np.abs(self.limits), np.sqrt(np.square(excess).mean(axis=0)))
        step = GAIN / len(excess) ** DECAY * excess[-1] / np.where(size, size, 1)
        self.position = np.clip(self.position + step, 0, 1).tolist()

    def widen(self, terms: Sequence[Any]) -> bool:
        """Move on the prices of each limit whose aim clearly lies beyond them. Returns whether that needs new copies."""
        if self.n_rounds == N_ROUNDS:
            return False
        positions, excess = np.array(self.positions), np.array(self.costs) - self.aims()
        before = list(self.ranges)
        for n, (low, high) in enumerate(before):
            end, price_at = self.position[n], terms[self.columns[n]].price_at
            beyond = excess[abs(positions[:, n] - end) < 0.25, n] * (1 if end else -1)
            if end not in (0, 1) or len(beyond) < max(2, EVIDENCE * self.n_samples):
                continue
            middle, edge = (low + high) / 2, high if end else low
            further = middle + 4 * (edge - middle)
            is_clear = beyond.mean() > CLEAR * excess[:, n].std(ddof=1) / math.sqrt(len(beyond))
            if is_clear and price_at(further) != price_at(edge):
                self.ranges[n], self.position[n] = sorted([middle, further]), 0.5
        return self.ranges != before

    def settle(self) -> None:
        """At the mean position of the later samples that met the aim. Where a cost jumps, that is on the safe side."""
        if self.costs:
            first = len(self.costs) // 2
            positions, is_met = np.array(self.positions[first:]).T, (self.costs[first:] <= self.aims()).T
            self.position = [
                float(x[met].mean()) if met.any() else 1.0 for x, met in zip(positions, is_met, strict=True)
            ]

    def state_dict(self) -> dict[str, Any]:
        return vars(self) | {"copies": [x.state_dict() for x in self.copies]}

    @classmethod
    def from_state(cls, state: dict[str, Any], device: th.device) -> "Calibration":
        return replace(cls(**state), copies=[Snapshot.from_state(x, device) for x in state["copies"]])


def _set_prices(terms: Sequence[Any], prices: Sequence[float]) -> None:
    for term, price in zip(terms, prices, strict=True):
        term.price = price
