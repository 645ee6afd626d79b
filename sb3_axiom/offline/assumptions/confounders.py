"""Whether something that the log records, and that is no observation, drove both the action and its outcome."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import torch as th
from scipy import stats

from sb3_axiom.data.tables.columns import follows
from sb3_axiom.offline.assumptions.lags import Past
from sb3_axiom.offline.assumptions.residuals import REWARD, Allowance, Departure, Residuals, rms, z_of_sum
from sb3_axiom.runtime.spaces.cells import decimal_mark, is_readable, parse_number

MOST_CATEGORIES, N_BANDS = 24, 5
ALARM_RATE = 0.004
#: A column may be a rough measure of the true cause, so its bias is taken to be this many times what it shows.
ROUGHNESS = 1.25


class Confounder(NamedTuple):
    """:param bias: What it adds to each row's outcome, as far as the observation does not foretell that."""

    name: str
    advice: str
    bias: np.ndarray

    def allowance(self, policy: Departure) -> Allowance:
        """The log cannot say whether the column is a cause or a result, so the interval holds the gain for both."""
        cause = f"{self.name} predicts both the action and its outcome, and may be the true cause. {self.advice}"
        return Allowance("unused columns", cause, stretch=-float((policy.excess + 1) * self.bias @ policy.all_weights))


def confounders(residuals: Residuals) -> list[Confounder]:
    unused = residuals.logged.circumstances.unused
    numbers = {name: _numbers(unused[name]) for name in unused.columns if not follows(name)}
    parts = _parts_of(residuals.logged.steps.rewards, {name: x for name, x in numbers.items() if x is not None})
    found = []
    for name in (name for name in numbers if name not in parts):
        if (bias := _bias(residuals, _encoded(unused[name], numbers[name]), len(numbers))) is not None:
            advice = (
                "If it is known before the decision, add it to the observations. If it is a result of the decision, say so "
                f"with outcomes={[name]}."
            )
            found.append(Confounder(f"The unused column {name!r}", advice, ROUGHNESS * bias))
    past, errors = Past(residuals.logged), residuals.errors[:, REWARD]
    if len(past.discounts) and residuals.logged.circumstances.times is not None:
        earlier = th.stack([past.summed(errors, 1, last) / last**0.5 for last in (1, 4, 16, 64)], dim=1)
        if (bias := _bias(residuals, earlier / max(rms(errors), 1e-30), 1)) is not None:
            advice = "The operator seems to go by something that lasts and is no observation: find it, and log it."
            found.append(Confounder(f"The {residuals.logged.reward_name} of the rows before", advice, 2 * bias))
    return found


def _numbers(cells: pd.Series) -> np.ndarray | None:
    """A column's numbers or dates, with NaN for any other cell. None if it has mostly words."""
    if cells.dtype.kind in "Mm":
        return cells.rank().to_numpy()
    if cells.dtype.kind in "biuf":
        return cells.to_numpy(float, na_value=np.nan)
    codes, texts = pd.factorize(cells.astype("string"))
    if 2 * sum(map(is_readable, texts[:200])) <= len(texts[:200]):
        return None
    numbers, mark = np.array(pd.to_numeric(texts, errors="coerce"), float), decimal_mark(texts[:200]) or "."
    others = np.flatnonzero(np.isnan(numbers) | (mark != "."))
    numbers[others] = [_number(text, mark) for text in texts[others]]
    return np.append(numbers, np.nan)[codes]


def _number(text: str, mark: str) -> float:
    try:
        return parse_number(text, mark)
    except ValueError:
        return np.nan


def _encoded(cells: pd.Series, numbers: np.ndarray | None) -> th.Tensor:
    """A number with its bands, or a flag for each of the commonest values."""
    if numbers is not None and len(np.unique(known := numbers[np.isfinite(numbers)])) > N_BANDS:
        filled = np.where(np.isfinite(numbers), numbers, np.median(known))
        columns = [filled[:, None] > np.quantile(known, np.arange(1, N_BANDS) / N_BANDS), np.isnan(numbers)]
        return th.from_numpy(np.column_stack([(filled - filled.mean()) / (filled.std() or 1), *columns])).float()
    codes, _ = pd.factorize(cells.astype("string"), use_na_sentinel=False)
    counts = np.bincount(codes)
    return th.from_numpy(
        codes[:, None] == np.argsort(-counts, kind="stable")[: min((counts >= 10).sum(), MOST_CATEGORIES)]
    ).float()


def _parts_of(rewards: np.ndarray, columns: dict[str, np.ndarray]) -> set[str]:
    """The columns that add up to the reward, as revenue and cost do. They are results."""
    rows = np.linspace(0, len(rewards) - 1, min(len(rewards), 5000)).astype(int)
    if not 0 < len(columns) < len(rows) / 4:
        return set()
    table = np.nan_to_num(np.column_stack([x[rows] for x in columns.values()]), posinf=0, neginf=0)
    table, target = (table - table.mean(axis=0)) / (table.std(axis=0) + 1e-300), rewards[rows] - rewards[rows].mean()
    weights = np.linalg.lstsq(table, target, rcond=1e-8)[0]
    if (target - table @ weights).std() > 0.01 * target.std():
        return set()
    return {name for name, weight in zip(columns, weights, strict=True) if abs(weight) > 0.01 * target.std()}


def _bias(residuals: Residuals, columns: th.Tensor, n_tests: int) -> np.ndarray | None:
    """What the columns add to each row's outcome, if they predict both that and the action."""
    model, actions, errors = residuals.model, residuals.directions(), residuals.errors

    def predict(signals: th.Tensor, targets: th.Tensor, n_tests: int) -> th.Tensor:
        """``[targets]``."""
        needed = stats.t.isf(ALARM_RATE / n_tests / signals.shape[1] / targets.shape[1], 100)
        return th.stack([(z_of_sum(signals * x[:, None]).abs() > needed).any() for x in targets.T])

    if (
        not (columns := columns[:, (columns != columns[0]).any(dim=0)]).numel()
        or not predict(columns - columns.mean(dim=0), actions, 1).any()
    ):
        return None
    new = model.given_state.residuals(columns)
    terms = residuals.directions(is_surprise=False)[:, : min(len(residuals.tested), 3)]
    both = th.cat([new, (new[:, :, None] * terms[:, None]).flatten(1)], dim=1)
    beside_action = model.given_action.residuals(both)
    if rms(beside_action[:, : new.shape[1]]) < 0.03 * rms(new) or not predict(new, actions, n_tests).any():
        return None  # It is the action under another name, or only tells of the state.
    if not (is_predicted := predict(beside_action, errors, 1)).any():
        return None
    beside_action, outcomes = beside_action.double(), errors[:, is_predicted].sum(dim=1).double()
    weights = th.linalg.solve(
        beside_action.T @ beside_action + th.eye(both.shape[1]) * len(both) * 1e-4, beside_action.T @ outcomes
    )
    return (both @ weights.float()).double().numpy()
