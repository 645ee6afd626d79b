"""The planning problem as tables. The default figures are those of the public project markov-dqn-v09-quantile."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sb3_axiom.checks import check_flag, check_integer, check_number

CONDITIONS = ("Good", "Fair", "Poor")
START = np.array([0.70, 0.25, 0.05])
URBAN_WEIGHT = 1.5
# [condition, next condition]
HEALTH = np.array([[3.0, -1.0, -3.0], [2.0, 0.0, -2.0], [5.0, 2.0, -1.0]])

WORKS = ("none", "31", "33", "34", "35", "38")
# In k$, for each work.
COSTS = (0.0, 2279.69, 1018.62, 766.76, 1005.71, 3126.26)
# [work, condition, next condition]. One published row sums to 0.99, and is scaled.
TRANSITIONS = (
    ((0.99, 0.01, 0.00), (0.00, 0.98, 0.02), (0.00, 0.00, 1.00)),
    ((0.87, 0.05, 0.08), (0.02, 0.97, 0.01), (21 / 99, 10 / 99, 68 / 99)),
    ((0.99, 0.01, 0.00), (0.00, 0.98, 0.02), (0.00, 0.00, 1.00)),
    ((0.87, 0.13, 0.00), (0.03, 0.97, 0.00), (0.00, 0.00, 1.00)),
    ((0.95, 0.05, 0.00), (0.02, 0.97, 0.01), (0.06, 0.20, 0.74)),
    ((0.90, 0.08, 0.02), (0.02, 0.97, 0.01), (0.00, 0.17, 0.83)),
)

Observation = np.ndarray | dict[str, np.ndarray]


class Fleet:
    """Bridges that age independently, each given one work a year. Methods take any leading batch axes.

    :param n_urban: Number of urban bridges, whose health counts 1.5 times. They come first.
    :param n_rural: Number of rural bridges
    :param horizon: Years in an episode
    :param cost_weight: Reward lost for each k$ spent
    :param observe_year: Whether a policy sees the year as well as the conditions
    :param transitions: Probabilities, ``[work, condition, next condition]``, for any number of works
    :param costs: The cost of each work, in k$
    :param cap: The most that a year's works may cost, in k$. From a pair ``(low, high)`` each episode draws its own, which
        a policy then sees.
    """

    def __init__(
        self,
        n_urban: int = 20,
        n_rural: int = 80,
        horizon: int = 30,
        cost_weight: float = 0.001,
        observe_year: bool = False,
        transitions: ArrayLike = TRANSITIONS,
        costs: ArrayLike = COSTS,
        cap: float | Sequence[float] | None = None,
    ) -> None:
        check_integer("n_urban", n_urban, 0)
        check_integer("n_rural", n_rural, 0)
        check_integer("n_urban + n_rural", n_urban + n_rural, 1)
        check_integer("horizon", horizon, 1)
        check_number("cost_weight", cost_weight, high=np.finfo(np.float32).max.item())
        check_flag("observe_year", observe_year)
        self.n_bridges = n_urban + n_rural
        self.horizon = horizon
        self.cost_weight = cost_weight
        self.observe_year = observe_year
        self.transitions = _checked_transitions(transitions)
        self.n_works = len(self.transitions)
        self.costs = _table("costs", costs)
        if self.costs.shape != (self.n_works,):
            raise ValueError(f"costs must hold one number for each of the {self.n_works} works, not {costs!r}")
        self.work_names: Sequence[str] = (
            WORKS if np.array_equal(self.costs, COSTS) else [str(work) for work in range(self.n_works)]
        )
        self.urban = np.arange(self.n_bridges) < n_urban
        self.weights = np.where(self.urban, URBAN_WEIGHT, 1.0)
        self._cumulative = self.transitions.cumsum(-1)
        self._set_cap(cap)

    def _set_cap(self, cap: Any) -> None:
        self.observes_cap = np.ndim(cap) > 0
        #: The lowest and the highest cap.
        self.caps: tuple[float, float] | None = None
        if cap is not None:
            if np.shape(cap) not in ((), (2,)):
                raise ValueError(f"cap must be a number, or a pair (low, high), not {cap!r}")
            low, high = cap if self.observes_cap else (cap, cap)
            check_number("cap", low, self.costs.min() * self.n_bridges, high=1e30)
            check_number("cap", high, low, high=1e30)
            self.caps = float(low), float(high)

    def with_cap(self, cap: float | None) -> "Fleet":
        """The same fleet under one cap, which is observed if this one's is; or under none."""
        fleet = copy.copy(self)
        fleet._set_cap((cap, cap) if self.observes_cap and cap is not None else cap)
        return fleet

    @property
    def budget(self) -> dict[str, Any] | None:
        """The ``budget`` that keeps a model within the cap."""
        return self.caps and {"costs": self.costs.tolist(), "limit": "cap" if self.observes_cap else self.caps[0]}

    def draw_cap(self, rng: np.random.Generator, *batch: int) -> np.ndarray:
        """An episode's cap, or infinity."""
        if self.caps is None or not self.observes_cap:
            return np.full(batch, self.caps[0] if self.caps else np.inf)
        return np.asarray(rng.uniform(*self.caps, batch), np.float32)

    def start(self, rng: np.random.Generator, *batch: int) -> np.ndarray:
        """Draw the first year's conditions."""
        return rng.choice(len(CONDITIONS), size=(*batch, self.n_bridges), p=START)

    def advance(
        self, condition: np.ndarray, work: np.ndarray, rng: np.random.Generator, cap: ArrayLike = np.inf
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Draw one year: each bridge's next condition, the fleet's reward and its cost in k$."""
        cost = self.costs[work].sum(-1)
        if np.any(excess := (cost - np.asarray(cap, float) * (1 + 1e-12)).clip(0)):
            raise ValueError(
                f"the year's works cost {np.max(excess):,.2f} k$ more than the cap; give the model "
                "budget=fleet.budget, or in a config a budget with the cap as its limit"
            )
        draw = rng.random(condition.shape)
        to_good, to_good_or_fair = self._cumulative[work, condition, 0], self._cumulative[work, condition, 1]
        following = (draw >= to_good).astype(np.int64) + (draw >= to_good_or_fair)
        return following, HEALTH[condition, following] @ self.weights - self.cost_weight * cost, cost

    def observe(self, condition: np.ndarray, year: int, cap: ArrayLike | None = None) -> Observation:
        """What a policy sees after ``year`` years. ``cap`` is each episode's, and by default the highest."""
        shape, seen = (*condition.shape[:-1], 1), {"condition": condition.copy()}
        if self.observe_year:
            seen["year"] = np.full(shape, year / self.horizon, dtype=np.float32)
        if self.caps and self.observes_cap:
            seen["cap"] = np.full(shape, np.expand_dims(self.caps[1] if cap is None else cap, -1), dtype=np.float32)
        return seen if len(seen) > 1 else seen["condition"]

    def checked_works(self, action: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
        """``action`` as an array, refusing all but one known work for each bridge."""
        work = np.asarray(action)
        if work.shape != shape:
            raise ValueError(f"an action needs one work for each bridge: shape {shape}, not {work.shape}")
        if work.dtype.kind not in "iu" or work.min() < 0 or work.max() >= self.n_works:
            raise ValueError(f"works are integers from 0 to {self.n_works - 1}, not {np.unique(work)}")
        return work


def _table(name: str, value: ArrayLike) -> np.ndarray:
    try:
        table = np.array(value, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a table of numbers with rows of one length: {error}") from None
    if not np.all(np.isfinite(table) & (table >= 0)):
        raise ValueError(f"{name} must hold finite numbers of at least 0")
    return table


def _checked_transitions(transitions: ArrayLike) -> np.ndarray:
    table = _table("transitions", transitions)
    if table.shape[1:] != HEALTH.shape:
        raise ValueError(f"transitions must have the shape (works, 3, 3), not {table.shape}")
    sums = table.sum(-1, keepdims=True)
    wrong = np.argwhere(abs(sums - 1) > 1e-6)
    if len(wrong):
        work, condition, _ = wrong[0]
        raise ValueError(f"transitions[{work}][{condition}] sums to {sums[work, condition, 0]:g}; scale it to sum to 1")
    return table / sums
