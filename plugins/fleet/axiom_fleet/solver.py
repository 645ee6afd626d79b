"""Exact answers by dynamic programming. With no cap, each bridge is a small problem of its own."""

from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.typing import ArrayLike

from axiom_fleet.fleet import CONDITIONS, HEALTH, START, Fleet, Observation


@dataclass(frozen=True)
class Plan:
    """A work for every year, bridge and condition, with the exact mean and standard deviation of its return.

    :param works: ``[year, bridge, condition]``
    """

    works: np.ndarray
    mean: float
    std: float

    def predict(self, observation: Observation, deterministic: bool = True) -> tuple[np.ndarray, None]:
        """Act as an SB3 model does. A plan draws nothing at random, whatever ``deterministic`` says."""
        horizon, n_bridges, _ = self.works.shape
        if isinstance(observation, dict) and "year" in observation:
            year = np.minimum(np.rint(observation["year"] * horizon).astype(int), horizon - 1)
            return self.works[year, np.arange(n_bridges), observation["condition"]], None
        if np.any(self.works != self.works[0]):
            raise ValueError("this plan changes with the year; make the fleet with observe_year=True")
        condition = observation["condition"] if isinstance(observation, dict) else observation
        return self.works[0, np.arange(n_bridges), condition], None


def _rewards(fleet: Fleet) -> np.ndarray:
    """``[bridge, work, condition, next condition]``"""
    return fleet.weights[:, None, None, None] * HEALTH - fleet.cost_weight * fleet.costs[:, None, None]


def optimal_q_values(fleet: Fleet) -> np.ndarray:
    """What a bridge earns from now on by one work and the best ones after it: ``[year, bridge, work, condition]``."""
    expected_reward = (fleet.transitions * _rewards(fleet)).sum(-1)
    q_values = np.empty((fleet.horizon, *expected_reward.shape))
    value = np.zeros((fleet.n_bridges, len(CONDITIONS)))
    for year in reversed(range(fleet.horizon)):
        q_values[year] = expected_reward + np.einsum("wcn,bn->bwc", fleet.transitions, value)
        value = q_values[year].max(1)
    return q_values


def evaluate_plan(fleet: Fleet, works: ArrayLike) -> Plan:
    """The exact mean and standard deviation of a plan's return.

    :param works: The work for each ``[condition]``, ``[bridge, condition]`` or ``[year, bridge, condition]``
    """
    shape = (fleet.horizon, fleet.n_bridges, len(CONDITIONS))
    if np.shape(works) not in (shape, shape[1:], shape[2:]):
        raise ValueError(f"works must have the shape {shape[2:]}, {shape[1:]} or {shape}, not {np.shape(works)}")
    table = fleet.checked_works(np.broadcast_to(works, shape), shape)
    rewards = _rewards(fleet)
    bridge, condition = np.ogrid[: fleet.n_bridges, : len(CONDITIONS)]
    # The first and second moments of the return still to come, [bridge, condition].
    first = second = np.zeros(shape[1:])
    for work in table[::-1]:
        chance, reward = fleet.transitions[work, condition], rewards[bridge, work, condition]
        second = (chance * (reward**2 + 2 * reward * first[:, None] + second[:, None])).sum(-1)
        first = (chance * (reward + first[:, None])).sum(-1)
    means = first @ START
    variance = (second @ START - means**2).sum()
    return Plan(table, float(means.sum()), float(np.sqrt(max(variance, 0))))


def solve(fleet: Fleet) -> Plan:
    """The optimum with no cap. To follow it, a policy needs the year."""
    return evaluate_plan(fleet, optimal_q_values(fleet).argmax(2))


def best_rule(fleet: Fleet) -> Plan:
    """The best of all rules that give one work to each condition, for every bridge and year alike."""
    rules = np.array(list(product(range(fleet.n_works), repeat=len(CONDITIONS))))
    chance = fleet.transitions[rules, np.arange(len(CONDITIONS))]  # [rule, condition, next condition]
    reward = fleet.weights.mean() * (chance * HEALTH).sum(-1) - fleet.cost_weight * fleet.costs[rules]
    value = np.zeros(rules.shape)
    for _ in range(fleet.horizon):
        value = reward + np.einsum("rcn,rn->rc", chance, value)
    return evaluate_plan(fleet, rules[(value @ START).argmax()])


def random_return(fleet: Fleet) -> float:
    """The expected return when every work is equally likely."""
    chance = fleet.transitions.mean(0)
    reward = fleet.weights.sum() * (chance * HEALTH).sum(-1) - fleet.n_bridges * fleet.cost_weight * fleet.costs.mean()
    return float(sum(START @ np.linalg.matrix_power(chance, year) @ reward for year in range(fleet.horizon)))
