"""Whether the log comes from one world: the same habits, levels and effects at every time, in every file and machine."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch as th
from scipy import stats

from sb3_axiom.offline.assumptions.residuals import (
    REWARD,
    Allowance,
    Departure,
    Residuals,
    hint,
    in_blocks,
    rms,
    total_and_error,
)
from sb3_axiom.offline.circumstances import Grouping

#: The z that the strongest of all possible change points needs, and the fewest rows on either side of one.
CHANGE, FEWEST_ROWS = 4.3, 30
MOST_GROUPS = 32
#: A difference counts from this share of the actions' own effect.
MATERIAL = 0.2


class Change(NamedTuple):
    z: float
    #: How many rows come before it.
    at: int
    #: The difference between the means, on either side.
    size: float


def change_point(values: th.Tensor, scales: th.Tensor) -> Change | None:
    """Where the mean of a column changes most surely, by more than its scale. The rows are in order of time."""
    n_rows, margin = len(values), max(FEWEST_ROWS, len(values) // 50)
    if n_rows < 4 * FEWEST_ROWS:
        return None
    values = (values - values.mean(dim=0)).double()
    # Differences between neighbouring blocks measure the noise, and hardly see a change.
    variance = th.zeros(values.shape[1], dtype=th.float64) + 1e-60
    for length in (max(n_rows // 120, 1), max(n_rows // 30, 1)):
        sums = values[: n_rows - n_rows % length].unflatten(0, (-1, length)).sum(dim=1)
        variance = variance.maximum(sums.diff(dim=0).square().mean(dim=0) / (2 * length))
    before = th.arange(1, n_rows)[margin:-margin, None]
    after, squares = n_rows - before, values.square().cumsum(dim=0)[:-1][margin:-margin]
    sizes = values.cumsum(dim=0)[:-1][margin:-margin] * n_rows / (before * after)
    # A side may be noisier than the whole.
    sides = [squares / before, (values.square().sum(dim=0) - squares) / after]
    errors = sum(x.maximum(variance) / n for x, n in zip(sides, (before, after), strict=True)) ** 0.5
    z = (sizes / errors).abs() * (sizes.abs() > scales)
    if z.max() < CHANGE:
        return None
    column = z.amax(dim=0).argmax()
    row = (sizes[:, column].abs() * (before * after)[:, 0].sqrt()).argmax()
    return Change(float(z.max()), int(before[row]), float(sizes[row, column]))


def group_means(values: np.ndarray, codes: np.ndarray, blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each group's mean and its standard error. The rows of a block may err together."""
    counts = np.bincount(codes)
    means = np.bincount(codes, values) / np.maximum(counts, 1)
    cells, index = np.unique(codes * (blocks.max() + 1) + blocks, return_inverse=True)
    squares = np.bincount(cells // (blocks.max() + 1), np.bincount(index, values - means[codes]) ** 2)
    pooled = squares.sum() / len(values) * len(cells) / max(len(cells) - len(counts), 1)
    return means, np.sqrt(np.maximum(squares, pooled * counts)) / np.maximum(counts, 1)


class Levels:
    """The periods, files and machines between which the operator's habit or the level of the outcomes differs.

    If both do, an action gets credit for the level of the group in which it was common. So the levels are estimated
    from the actions that vary within each group, and taken out of the rewards.
    """

    def __init__(self, residuals: Residuals) -> None:
        self.residuals, circumstances = residuals, residuals.logged.circumstances
        #: ``[rows, n]``: a flag for each group that counts, and for a period also the time within it.
        self.flags, self.slopes = th.zeros(2, len(residuals.errors), 0)
        #: The names of the groupings that confound, and the columns and covariance of the levels' regression.
        self.confounding: list[str] = []
        self.columns, self.covariance = th.zeros(len(residuals.errors), 0), th.zeros(0, 0)
        for grouping in filter(None, (circumstances.files, circumstances.machines)):
            self._consider(grouping)
        for grouping in circumstances.cycles():
            angles = th.from_numpy(grouping.codes * 2 * math.pi / len(grouping.labels))
            if rms(residuals.model.given_state.residuals(th.stack([angles.sin(), angles.cos()], dim=1))) > 0.2:
                self._consider(grouping)  # It is not among the observations.
        if circumstances.times is not None and (periods := self._periods(circumstances.times)):
            self._consider(periods, circumstances.times)

    def _habits_and_levels(self) -> tuple[th.Tensor, th.Tensor]:
        """Columns whose means are the same in every group of one world, and the difference that counts in each."""
        residuals = self.residuals
        habits = residuals.directions()[:, :-1]
        scales = [*(MATERIAL * habits.std(dim=0)), *[MATERIAL * residuals.size] * residuals.errors.shape[1]]
        return th.cat([habits, residuals.errors], dim=1), th.tensor(scales)

    def _periods(self, times: np.ndarray) -> Grouping | None:
        """By binary segmentation."""
        order, (values, scales) = np.argsort(times, kind="stable"), self._habits_and_levels()
        values, spans, starts = values[order], [(0, len(times))], [0]
        while spans and len(starts) < MOST_GROUPS:
            start, end = spans.pop(0)
            if change := change_point(values[start:end], scales):
                starts.append(start + change.at)
                spans += [(start, starts[-1]), (starts[-1], end)]
        return Grouping.of("period", np.searchsorted(times[order][sorted(starts)], times, "right"))

    def _consider(self, grouping: Grouping, times: np.ndarray | None = None) -> None:
        """:param times: For periods, within which a slow change goes on."""
        if len(grouping.labels) > MOST_GROUPS:
            return
        residuals, (values, scales) = self.residuals, self._habits_and_levels()
        needed, differs = stats.norm.isf(0.002 / len(grouping.labels) / len(scales)), []
        for column, scale in zip(values.T.double().numpy(), scales.tolist(), strict=True):
            means, errors = group_means(column - column.mean(), grouping.codes, residuals.logged.blocks)
            differs.append(
                bool(((np.abs(means) > needed * errors) & (np.abs(means - means[:, None]).max(axis=1) > scale)).any())
            )
        if not any(differs):
            return
        flags = th.eye(len(grouping.labels))[grouping.codes]
        self.flags = th.cat([self.flags, flags], dim=1)
        if times is not None:
            age = flags * th.from_numpy(stats.rankdata(times)).float()[:, None]
            self.slopes = (age - flags * age.sum(dim=0) / flags.sum(dim=0)) / flags.sum(dim=0)
        if any(differs[: len(residuals.tested)]):
            self.confounding.append(grouping.name)
        residuals.surprises, residuals.errors = self.within(residuals.surprises), self.within(residuals.errors)

    def within(self, values: th.Tensor) -> th.Tensor:
        """Columns less their levels in each group."""
        if not (groups := th.cat([self.flags, self.slopes], dim=1)).shape[1]:
            return values
        return values - groups @ (th.linalg.pinv((groups.T @ groups).double(), rtol=1e-6).float() @ (groups.T @ values))

    def take_out(self) -> None:
        """Refit the residuals, to rewards from which the levels are gone."""
        if not self.flags.shape[1]:
            return
        residuals = self.residuals
        residuals.refit(rewards := residuals.logged.rewards)
        groups = self.flags - self.flags.mean(dim=0)
        # A change of prices scales what the state earns, too.
        usual = th.from_numpy(rewards).float()[:, None]
        usual = usual - residuals.model.given_state.residuals(usual)
        usual = ((usual - usual.mean()) / usual.std().clamp_min(1e-30)).clamp(-3, 3)
        columns = th.cat([groups, self.slopes, *[groups * usual] * (groups.shape[1] <= MOST_GROUPS // 2)], dim=1)
        new, errors = residuals.model.given_action.residuals(columns).double(), residuals.errors.double()
        # Where an action and a group always go together, the prior alone bounds the level, and the error says so.
        prior = rms(errors[:, REWARD]) ** 2 / (9 * rewards.var() + 1e-60) + 1e-6
        inverse = th.linalg.inv(new.T @ new + prior * th.eye(new.shape[1]))
        is_shifted = th.tensor([True, *(_explained(new, x, inverse) > 0.02 for x in errors.T[1:])])
        errors = errors[:, is_shifted].sum(dim=1)
        levels = inverse @ (new.T @ errors)
        self.columns, self.covariance = columns, inverse * rms(errors - new @ levels) ** 2
        residuals.refit(rewards - (columns @ levels.float()).double().numpy())
        residuals.errors = self.within(residuals.errors)

    def allowance(self, policy: Departure) -> Allowance:
        imbalance = (th.from_numpy(policy.excess * policy.all_weights).float() @ self.columns).double()
        names = " and ".join(self.confounding) or "group"
        cause = (
            f"The operator's habit differs by {names}, and the log hardly tells the effect of an action from that of the "
            f"{names}. Log a period in which the actions vary."
        )
        return Allowance("one world", cause, error=math.sqrt(abs(imbalance @ self.covariance.double() @ imbalance)))


def _explained(columns: th.Tensor, errors: th.Tensor, inverse: th.Tensor) -> float:
    moment = columns.T @ errors
    return float((moment @ inverse @ moment - len(moment) * errors.var()) / (errors @ errors + 1e-60))


def drift(residuals: Residuals, late: list[th.Tensor], allows_trend: bool) -> np.ndarray | None:
    """The rows since the actions' effects last changed, if they have.

    :param late: What the late effects add to each row.
    :param allows_trend: Whether a steady change will be allowed for, and so is none.
    """
    if (times := residuals.logged.circumstances.times) is None:
        return None
    directions = th.column_stack([residuals.directions(), *late])
    directions = directions / directions.std(dim=0).clamp_min(1e-30)
    values, order = (residuals.errors[:, :, None] * directions[:, None]).flatten(1), np.argsort(times, kind="stable")
    scales = th.tensor([MATERIAL * residuals.size] * values.shape[1])
    values, age = values[order], th.linspace(-1, 1, len(order))[:, None]
    change = change_point(values - allows_trend * age * (age.T @ values) / (age.T @ age), scales)
    return change and times >= times[order[change.at]]


def drift_allowance(residuals: Residuals, has_drifted: bool, policy: Departure) -> Iterator[Allowance]:
    """The gain at the log's end less its mean, by a straight line. It counts after a change, which may not be over."""
    if (times := residuals.logged.circumstances.times) is None:
        return
    order, age = np.argsort(times, kind="stable"), stats.rankdata(times) / len(times) - 0.5
    outcomes = residuals.errors if has_drifted else residuals.errors[:, :1]
    terms = 6 * age * policy.excess * policy.all_weights * outcomes.sum(dim=1).numpy()
    total, error = map(float, total_and_error(in_blocks(th.from_numpy(terms[order])).sum(dim=1)))
    if has_drifted:
        yield Allowance(
            "drift", "The actions' effects may still be changing. A longer log would settle it.", total, error
        )
    else:
        cause = f"The gain seems to {'rise' if total > 0 else 'fall'} over time. A longer log would settle it."
        yield Allowance("drift", cause, stretch=hint(total, error), is_hint=True)
