"""A limit on an expected cost, kept by a price that moves: the Lagrange multiplier of a constrained MDP."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from sb3_axiom import RewardTerm, checks

#: For a limit on each step, so many steps count as an episode.
PIECE = 100
#: The n-th episode moves the logarithm of the price by ``GAIN / n`` of its relative excess. That ``n`` starts at so many
#: episodes, or those in so many steps, and stops at so many steps, so that the price can follow a plant that drifts.
GAIN, FIRST_EPISODES, FIRST_STEPS, MOST_STEPS = 4.0, 10, 1000, 30_000
#: In rewards for each unit of cost, as their spreads give it: the price below which it moves by sums, and so can reach 0,
#: and the highest, at which a limit that cannot be met leaves it.
SMALL_PRICE, HIGHEST_PRICE = 0.2, 50.0
#: A cost within this share of its limit may need a price, though it has none.
NEAR = 0.2


@dataclass(slots=True)
class _State:
    #: ``log(1 + price / small price)``.
    level: float = 0.0
    #: The mean cost of recent episodes.
    recent: float = 0.0
    n_episodes: int = 0
    n_steps: int = 0
    #: The cost in the piece under way.
    piece: float = 0.0
    #: Of all steps that were measured, by Welford's method: their number, means, and sums of squared deviations.
    n_measured: int = 0
    reward_mean: float = 0.0
    reward_squares: float = 0.0
    cost_mean: float = 0.0
    cost_squares: float = 0.0


class Limit(RewardTerm):
    """The reward term behind ``limits``. Its price rises while the cost is over the limit, and falls while it is under.

    :param key: The cost of a step is ``info[key]``.
    :param limit: The most that an episode should cost on average, or ``{"per_step": x}``.
    """

    observation_keys, hears_exploration = (), False
    limit: float

    def __init__(self, key: str, limit: Any) -> None:
        if not isinstance(key, str) or key in ("", "reward"):
            raise ValueError(f'a key of limits names a cost in the env\'s info, other than "reward", and not {key!r}')
        self.name, self.per_step = key, isinstance(limit, Mapping) and list(limit) == ["per_step"]
        limit = limit["per_step"] if self.per_step else limit
        try:
            checks.check_number(key, limit, -1e30, 1e30)
        except (TypeError, ValueError):
            raise ValueError(
                f'limits[{key!r}] must be a finite number for each episode, or {{"per_step": number}}, not {limit!r}'
            ) from None
        self.limit, self.state = float(limit), _State()

    def __call__(self, obs: Any, action: Any, reward: float, next_obs: Any, info: dict[str, Any]) -> float:
        cost, state = self.read(info), self.state
        state.n_measured += 1
        reward_gap, cost_gap = reward - state.reward_mean, cost - state.cost_mean
        state.reward_mean += reward_gap / state.n_measured
        state.cost_mean += cost_gap / state.n_measured
        state.reward_squares += reward_gap * (reward - state.reward_mean)
        state.cost_squares += cost_gap * (cost - state.cost_mean)
        return cost

    def read(self, info: dict[str, Any]) -> float:
        """A step's cost."""
        if self.name not in info:
            raise ValueError(
                f"limits reads info[{self.name!r}], but a step's info has only {list(info)}; give the cost on every step "
                "of the env, and of any demonstrations or logs, with 0 where there is none"
            )
        try:
            cost = math.nan if isinstance(value := info[self.name], str | bytes) else float(value)
        except (TypeError, ValueError):
            cost = math.nan
        if not math.isfinite(cost):
            raise ValueError(f"limits reads info[{self.name!r}], which must be one finite number, not {value!r:.80}")
        return cost

    def on_step(self, amount: float, total: float, done: bool) -> None:
        state = self.state
        state.n_steps += 1
        if self.per_step:
            state.piece += amount
            if not state.n_steps % PIECE:
                self._follow(state.piece / PIECE)
                state.piece = 0.0
        elif done:
            self._follow(total)

    def _follow(self, cost: float) -> None:
        state = self.state
        state.n_episodes += 1
        length = state.n_steps / state.n_episodes
        n = min(state.n_steps, MOST_STEPS) / length + max(FIRST_EPISODES, FIRST_STEPS / length)
        state.recent += (cost - state.recent) * max(GAIN / n, 1 / state.n_episodes)
        excess = (cost - self.limit) / (max(abs(self.limit), abs(state.recent) / 2) or 1)
        state.level = _bounded(state.level + GAIN / n * excess)
        self.price = self._price(state.level)

    def price_at(self, doublings: float) -> float | None:
        is_slack = not self.state.level and self.state.recent < self.limit - NEAR * abs(self.limit)
        return None if is_slack else self._price(_bounded(self.state.level + doublings * math.log(2)))

    def _price(self, level: float) -> float:
        state = self.state
        reward, cost = (
            math.sqrt(squares / max(state.n_measured, 1) + (0.1 * mean) ** 2)  # What never varies has a size too.
            for mean, squares in ((state.reward_mean, state.reward_squares), (state.cost_mean, state.cost_squares))
        )
        return SMALL_PRICE * (reward or 1) / cost * math.expm1(level) if cost else 0.0

    def state_dict(self) -> dict[str, Any]:
        return asdict(self.state) | {"price": self.price, "limit": self.limit}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.state, self.price = _State(**{name: state[name] for name in _State.__slots__}), state["price"]
        if state["limit"] != self.limit:  # The price has far to go, and so moves as quickly as at first.
            self.state.n_episodes = self.state.n_steps = 0


def _bounded(level: float) -> float:
    return min(max(level, 0.0), math.log1p(HIGHEST_PRICE / SMALL_PRICE))
