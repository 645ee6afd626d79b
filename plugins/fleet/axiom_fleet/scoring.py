"""The expected return of any policy, from many episodes played at once."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from axiom_fleet.fleet import CONDITIONS, START, Fleet
from axiom_fleet.solver import optimal_q_values
from sb3_axiom.checks import check_integer

# Bridges in one call of predict: a network shared by the bridges holds a row of activations for each.
_BRIDGES_AT_ONCE = 50_000


class Policy(Protocol):
    def predict(self, observation: Any, *, deterministic: bool) -> tuple[Any, Any]: ...


class Score(NamedTuple):
    """An estimate of a policy's expected return, beside the exact optimum with no cap."""

    mean: float
    standard_error: float
    optimum: float


@dataclass(frozen=True)
class Rollouts:
    """What a policy did over many episodes.

    :param returns: ``[episode]``
    :param costs: In k$, ``[episode, year]``
    :param counts: How often each work was chosen, ``[year, urban or rural, condition, work]``
    :param score: The expected return
    """

    returns: np.ndarray
    costs: np.ndarray
    counts: np.ndarray
    score: Score


def roll_out(policy: Policy, fleet: Fleet, n_episodes: int = 5000, seed: int = 0) -> Rollouts:
    """Play greedy episodes side by side.

    :param policy: Anything with SB3's ``predict``
    :param fleet: ``Fleet(...)``, or ``env.unwrapped.fleet``
    """
    check_integer("n_episodes", n_episodes, 2)
    rng = np.random.default_rng(seed)
    q_values = optimal_q_values(fleet)
    values = q_values.max(2, keepdims=True)
    advantages = q_values - values
    bridges = np.arange(fleet.n_bridges)

    returns, shortfalls = np.zeros(n_episodes), np.zeros(n_episodes)
    costs = np.zeros((n_episodes, fleet.horizon))
    counts = np.zeros((fleet.horizon, 2, len(CONDITIONS), fleet.n_works), dtype=np.int64)
    n_batches = min(n_episodes, math.ceil(n_episodes * fleet.n_bridges / _BRIDGES_AT_ONCE))
    for episodes in np.array_split(np.arange(n_episodes), n_batches):
        condition, cap = fleet.start(rng, len(episodes)), fleet.draw_cap(rng, len(episodes))
        for year in range(fleet.horizon):
            action, _ = policy.predict(fleet.observe(condition, year, cap), deterministic=True)
            work = fleet.checked_works(action, condition.shape)
            shortfalls[episodes] -= advantages[year, bridges, work, condition].sum(-1)
            cells = (~fleet.urban * len(CONDITIONS) + condition) * fleet.n_works + work
            counts[year] += np.bincount(cells.ravel(), minlength=counts[year].size).reshape(counts[year].shape)
            condition, reward, costs[episodes, year] = fleet.advance(condition, work, rng, cap)
            returns[episodes] += reward

    # A policy's expected return is the optimum plus the expected sum of the optimal advantages of its actions (Kakade
    # and Langford 2002). The nearer the policy is to the optimum, the less that sum varies.
    optimum = float((values[0] @ START).sum())
    error = float(shortfalls.std(ddof=1) / math.sqrt(n_episodes))
    return Rollouts(returns, costs, counts, Score(optimum - float(shortfalls.mean()), error, optimum))


def score(policy: Policy, fleet: Fleet, n_episodes: int = 500, seed: int = 0) -> Score:
    """An unbiased estimate of the greedy policy's expected return. The arguments are those of ``roll_out``."""
    return roll_out(policy, fleet, n_episodes, seed).score
