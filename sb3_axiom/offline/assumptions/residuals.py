"""What the observation leaves unexplained of the action, and both leave of what followed. Every check starts from these."""

import math
from typing import NamedTuple

import numpy as np
import torch as th

from sb3_axiom.offline.dataset import Dataset
from sb3_axiom.offline.refining import Refinement
from sb3_axiom.offline.ridge import OutcomeModel, least_squares_td

#: The columns of the outcomes: the reward, and the discounted value of the next state.
REWARD, NEXT_VALUE = 0, 1
#: How many of the action's terms are tested, and in how many blocks of adjacent rows errors are measured.
N_DIRECTIONS, N_BLOCKS = 6, 120


class Departure(NamedTuple):
    """How a policy differs from the operator, for the checks that depend on it.

    :param excess: Each row's importance ratio, less 1.
    :param weights: Each row's weight in the gain; 0 on the rows that may not judge the policy.
    :param all_weights: The same if every row might.
    """

    excess: np.ndarray
    weights: np.ndarray
    all_weights: np.ndarray


class Allowance(NamedTuple):
    """What a check does to a policy's gain.

    :param cause: Why, for the user. It is shown if the interval grows by much.
    :param shift: Is added to the gain.
    :param error: A standard error, which joins the others.
    :param stretch: Moves one end of the interval out: the lower if it is negative.
    :param counted: A standard error of this kind that the interval has already.
    :param is_hint: Whether it is only suspected. Then it counts if it speaks against the gain.
    """

    check: str
    cause: str
    shift: float = 0.0
    error: float = 0.0
    stretch: float = 0.0
    counted: float = 0.0
    is_hint: bool = False


class Residuals:
    def __init__(self, logged: Dataset, rng: np.random.Generator) -> None:
        self.logged, self.model, self.rng = logged, OutcomeModel(logged, rng), rng
        model, codec = self.model, logged.action_codec
        #: ``[rows, terms]``: what was not to be foreseen in the operator's action.
        self.surprises = model.given_state.residuals(model.taken)
        # The second of two choices says nothing new, and nor do a parameter's finer bumps.
        is_new = [at > 0 or n > 2 for n in codec.branches for at in range(n)]
        is_new += [at == 0 for _ in range(codec.n_parameters) for at in range(model.n_bumps)]
        spreads = model.taken.std(dim=0) * th.tensor(is_new)
        #: The terms that are tested.
        self.tested = spreads.argsort(descending=True, stable=True)[: min(N_DIRECTIONS, int((spreads > 0).sum()))]
        #: What has been taken out of each reward, since it arrives late in the next value.
        self.advanced = th.zeros(len(logged), dtype=th.float64)
        self.refit(logged.rewards)

    def refit(self, rewards: np.ndarray) -> None:
        """Take other rewards for the same steps."""
        self.logged = logged = self.logged.with_rewards(rewards)
        outcomes = [th.from_numpy(rewards) + self.advanced]
        if logged.gamma and not logged.is_one_step:
            outcomes.append(self._next_values() - self.advanced)
        errors, weights = zip(*map(self.model.fit, outcomes), strict=True)
        #: ``[rows, outcomes]``.
        self.errors = th.stack(errors, dim=1)
        self.effect_weights, self._reward_weights = sum(weights[1:], weights[0]), weights[REWARD]
        #: ``[rows, terms]``: what each of an action's terms adds to the reward and the next value together.
        self.effects = self.model.effects(self.effect_weights)
        self.size = rms((self.effects * self.surprises).sum(dim=1))
        self._refined: dict[int, Refinement] = {}

    def refined(self, outcome: int) -> Refinement:
        if outcome not in self._refined:
            self._refined[outcome] = Refinement(self.model, self.surprises, self.errors[:, outcome], self.rng)
        return self._refined[outcome]

    def _next_values(self) -> th.Tensor:
        """By the operator's own values."""
        logged, here, there = self.logged, self.model.given_state.design, self.model.basis(self.logged.next_features)
        weights = least_squares_td(here, there, np.arange(len(logged)), logged, min(logged.gamma, 0.99))
        return (there @ weights).double()

    def immediate_gains(self, actions: np.ndarray) -> np.ndarray:
        """How much more each of these actions earns at once than the logged one."""
        return self.model.advantages(self.model.effects(self._reward_weights), actions)

    def directions(self, is_surprise: bool = True) -> th.Tensor:
        """``[rows, directions]``: the ways in which an action may differ. The last is its own estimated effect."""
        terms = self.surprises if is_surprise else self.model.taken - self.model.taken.mean(dim=0)
        return th.cat([terms[:, self.tested], (self.effects * terms).sum(dim=1, keepdim=True)], dim=1)

    @property
    def inputs(self) -> th.Tensor:
        """``[rows, features]``, standardised."""
        return self.model.given_state.design[:, 1 : 1 + self.model.basis.n_linear]


def rms(values: th.Tensor) -> float:
    return math.sqrt(values.double().square().mean())


def in_blocks(values: th.Tensor, n_blocks: int = N_BLOCKS) -> th.Tensor:
    """``[blocks, rows, ...]``, with zeros after the last row."""
    length = -(-len(values) // n_blocks)
    return th.cat([values, values.new_zeros(-len(values) % length, *values.shape[1:])]).unflatten(0, (-1, length))


def total_and_error(sums: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
    """The total of the blocks' sums, and its standard error. Where noise lasts, longer blocks show more of it."""
    errors = [x.std(dim=0) * math.sqrt(len(x)) for x in (sums, in_blocks(sums, len(sums) // 3).sum(dim=1))]
    return sums.sum(dim=0), th.maximum(*errors).clamp_min(1e-30)


def z_of_sum(values: th.Tensor) -> th.Tensor:
    """How many standard errors a sum over the rows lies from 0."""
    return th.div(*total_and_error(in_blocks(values).sum(dim=1)))


def hint(total: float, error: float) -> float:
    """How far to stretch an interval for an effect that is suspected, and not shown."""
    return total + math.copysign(error, total) if abs(total) > 2.5 * error else 0.0
