"""ε-greedy exploration for a deployed policy, with the propensity that off-policy evaluation needs."""

from typing import Any, NamedTuple

import numpy as np

from .state import State


class Exploration(NamedTuple):
    """What ``OnnxPolicy.explore`` gives. For a batch, the first two have an entry for each observation."""

    #: What to do: a decision for a row, and the environment's action for an observation.
    action: Any
    #: The chance that this action had. Log it beside the action.
    probability: Any
    #: As ``predict`` gives it.
    state: State | None


def epsilon_greedy(
    greedy: np.ndarray, legal: np.ndarray, rate: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """``[rows]`` choices, counted from 0, and their probabilities. A random choice may fall on the greedy one.

    :param legal: ``[rows, actions]``. Where a set has no legal row, the greedy choice is the only one.
    """
    legal = np.column_stack([legal, is_stuck := ~legal.any(axis=1)])
    n_legal = legal.sum(axis=1)
    random = (legal.cumsum(axis=1) > rng.integers(n_legal)[:, None]).argmax(axis=1)
    choices = np.where((rng.random(len(greedy)) < rate) & ~is_stuck, random, greedy)
    return choices, rate / n_legal + (1 - rate) * (choices == greedy)
