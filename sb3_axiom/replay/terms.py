"""Reward terms: numbers that are stored with each step, and priced when a batch is drawn."""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from sb3_axiom.data import EncodedSteps
from sb3_axiom.spaces import ActionCodec, ObservationCodec

#: The logged mean of a limited amount is over about a tenth of the run so far, and so many episodes or steps at most.
RECENT_EPISODES, RECENT_STEPS = 20, 1000


class RewardTerm:
    """An amount for each step, such as a cost. Training learns from ``reward - price * amount``.

    The amount is measured once, when the step is stored. The price is read whenever a batch is drawn, so a new price
    also holds for the steps already stored.
    """

    #: What one unit of the amount costs, in the reward's own units. A negative price is a bonus.
    price: float = 0.0
    #: The most that an episode's amounts should come to, on average. ``keep_best`` prefers a policy that keeps it.
    limit: float | None = None
    #: If true, the limit is on a step's amount. Training then learns from ``reward - price * (amount - limit)``, so that
    #: ending an episode early does not pass for a way to keep it.
    per_step: bool = False
    #: If false, ``learn`` plays a third of its steps greedily, and ``on_step`` hears only of those.
    hears_exploration: bool = True
    #: What saved buffers and the logger know it by (default: the name of its class).
    name: str = ""
    #: The keys of a Dict observation that it reads. ``obs`` and ``next_obs`` are then dicts of those alone, which is
    #: quicker. With None they are whole, and nested as the env gave them.
    observation_keys: Sequence[str] | None = None
    #: If false, the amount is 0 on every step of a demonstration.
    applies_to_demos: bool = True
    #: If true, a step whose amount is not 0 counts as a trap, for ``trap_aware`` and the buffer's ``stats()``.
    marks_traps: bool = False

    def __call__(self, obs: Any, action: Any, reward: float, next_obs: Any, info: dict[str, Any]) -> float:
        """The amount of one step, which is given in the env's units. It may come from the env or from a log."""
        raise NotImplementedError

    def on_step(self, amount: float, total: float, done: bool) -> None:
        """Hear of a step that the agent has just made in an env, for instance to move the price.

        :param total: The sum of the amounts in that env's episode so far.
        :param done: Whether the episode has ended.
        """

    def price_at(self, doublings: float) -> float | None:
        """The price about so many doublings above today's, or None to leave it alone, as where the limit does not bind.

        The trial then ends on a blend of policies that were trained at such prices, chosen to keep the ``limit``.
        """
        return None

    def logged(self) -> dict[str, float]:
        """Figures for the logger, which shows each as ``replay/<name>_<key>``."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint must keep, such as a price that moves: arrays, numbers, text, and lists and dicts of these."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what ``state_dict`` gave."""


class SavedTerm(RewardTerm):
    """Stands for a term in a buffer that was unpickled. A pickle holds a term's amounts and state, but not its code."""

    observation_keys = ()

    def __init__(self, name: str, price: float, marks_traps: bool, state: dict[str, Any]) -> None:
        self.name, self.price, self.marks_traps, self.state = name, price, marks_traps, state

    def __call__(self, obs: Any, action: Any, reward: float, next_obs: Any, info: dict[str, Any]) -> float:
        if self.price:
            raise ValueError(
                f"an unpickled replay buffer cannot measure {self.name!r} on new steps; give its file to the model's "
                "load_replay_buffer()"
            )
        return 0.0

    def state_dict(self) -> dict[str, Any]:
        return self.state


class RewardTerms:
    """The terms of one buffer, in the order of the columns of its amounts."""

    def __init__(self, terms: Iterable[RewardTerm], observations: ObservationCodec, actions: ActionCodec) -> None:
        self.observation_codec, self.action_codec = observations, actions
        self.by_name: dict[str, RewardTerm] = {}
        known = [] if observations.is_plain else [leaf.name for leaf in observations.inputs]
        for term in terms:
            if not isinstance(term, RewardTerm):
                raise TypeError(f"a reward term must be an instance of a subclass of RewardTerm, not {term!r}")
            name = term.name or type(term).__name__
            if missing := [key for key in term.observation_keys or () if key not in known]:
                raise ValueError(f"{name} reads {missing[0]!r}, but the observation has the keys {known}")
            self.by_name[f"{name}_{len(self.by_name) + 1}" if name in self.by_name else name] = term
        #: As ``read_prices`` last found them, and then what every step is charged. The kernels that draw know this array by
        #: its address.
        self.prices = np.zeros(len(self.by_name) + 1)
        #: The terms that have an ``on_step`` or a limit, with their columns.
        self.listeners = [
            (n, x)
            for n, x in enumerate(self.by_name.values())
            if type(x).on_step is not RewardTerm.on_step or x.limit is not None
        ]
        #: For the next step: the envs that are told of to the terms that hear of no exploration; None for all.
        self.greedy_envs: Collection[int] | None = None
        #: For a limit, by column: the mean amount of recent episodes or steps, and how many there have been.
        self.means: dict[int, tuple[float, int]] = {}
        #: The sum of the amounts in the episode under way, by column and env.
        self.totals: dict[tuple[int, int], float] = {}

    def read_prices(self) -> None:
        charge = 0.0
        for column, (name, term) in enumerate(self.by_name.items()):
            self.prices[column] = price = _finite(term.price, "price", name)
            charge -= price * term.limit if term.per_step and term.limit else 0
        self.prices[-1] = charge

    def charges(self, amounts: np.ndarray) -> np.ndarray:
        """What comes off the rewards of steps with these ``[steps, terms]``."""
        return amounts @ self.prices[:-1] + self.prices[-1]

    def measure(
        self, steps: EncodedSteps, infos: Iterable[dict[str, Any]], amounts: np.ndarray, is_trap: np.ndarray | None
    ) -> None:
        """Fill ``amounts``, which is ``[steps, terms]``, and ``is_trap``. For demonstrations, that is None."""
        actions, rewards = self.action_codec.decode(steps.actions), steps.rewards.tolist()
        terms = [(n, *x) for n, x in enumerate(self.by_name.items()) if is_trap is not None or x[1].applies_to_demos]
        amounts.fill(0)
        if is_trap is not None:
            is_trap.fill(False)
        for row, info in enumerate(infos):
            for column, name, term in terms:
                obs, next_obs = ({}, {}) if term.observation_keys == () else self._observations(steps, row, term)
                try:
                    amount = term(obs, actions[row], rewards[row], next_obs, info)
                except KeyError as error:
                    step = "a demonstration's step" if is_trap is None else "a step"
                    raise ValueError(f"{name} found no {error} in {step}, whose info has {list(info)}") from error
                if type(amount) is not float or amount:  # Most steps cost nothing.
                    amounts[row, column] = amount = _finite(amount, "amount", name)
                    if amount and term.marks_traps and is_trap is not None:
                        is_trap[row] = True

    def _observations(self, steps: EncodedSteps, row: int, term: RewardTerm) -> list[Any]:
        """Where a step starts and where it leads, as the term wants them."""
        keys = steps.observations if term.observation_keys is None else term.observation_keys
        both = [{key: x[key][row].copy() for key in keys} for x in (steps.observations, steps.next_observations)]
        return [self.observation_codec.nested(x) for x in both] if term.observation_keys is None else both

    def announce(self, amounts: np.ndarray, envs: np.ndarray, dones: np.ndarray) -> None:
        """Call ``on_step`` for a step of each of these envs."""
        greedy_envs, self.greedy_envs = self.greedy_envs, None
        for env, row, done in zip(envs.tolist(), amounts.tolist(), dones.tolist(), strict=True):
            for column, term in self.listeners:
                total = self.totals.get((column, env), 0.0) + row[column]
                self.totals[column, env] = 0.0 if done else total
                if term.hears_exploration or greedy_envs is None or env in greedy_envs:
                    term.on_step(row[column], total, done)
                if term.limit is not None and (done or term.per_step):
                    mean, count = self.means.get(column, (0.0, 0))
                    amount, window = (row[column], RECENT_STEPS) if term.per_step else (total, RECENT_EPISODES)
                    self.means[column] = mean + (amount - mean) / min(1 + count / 10, window), count + 1

    def logged(self) -> dict[str, float]:
        figures: dict[str, float] = {}
        for column, (name, term) in enumerate(self.by_name.items()):
            own = {} if term.limit is None else {"limit": term.limit, "price": term.price}
            own |= {"mean": self.means[column][0]} if column in self.means else {}
            figures |= {f"{name}_{key}": value for key, value in (own | term.logged()).items()}
        return figures

    def state_dict(self) -> dict[str, dict[str, Any]]:
        """By name, the other arguments of a ``SavedTerm``."""
        return {
            name: {"price": float(term.price), "marks_traps": term.marks_traps, "state": term.state_dict()}
            for name, term in self.by_name.items()
        }

    def load_state_dict(self, state: dict[str, dict[str, Any]]) -> None:
        self.totals.clear()
        for name in self.by_name.keys() & state.keys():
            self.by_name[name].load_state_dict(state[name]["state"])


#: Amounts are stored as float32.
_LARGEST = float(np.finfo(np.float32).max)


def _finite(value: Any, kind: str, name: str) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not -_LARGEST <= number <= _LARGEST:
        raise ValueError(f"the {kind} of the reward term {name} must be one finite number, not {value!r:.80}")
    return number
