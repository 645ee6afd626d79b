"""A policy's gain in each period, file and machine of a log."""

from collections.abc import Iterator

import numpy as np

from sb3_axiom.offline.assumptions.periods import MOST_GROUPS, group_means
from sb3_axiom.offline.assumptions.residuals import Residuals
from sb3_axiom.offline.behaviour import Overlap
from sb3_axiom.offline.circumstances import Circumstances, Grouping
from sb3_axiom.offline.dataset import Dataset
from sb3_axiom.offline.estimates import Check, PartGain
from sb3_axiom.offline.sequential import Z_90

#: The log is shown in so many periods at most, each of at least so many rows.
N_PERIODS, FEWEST_ROWS = 8, 150


def gains(
    residuals: Residuals, actions: np.ndarray, overlap: Overlap, rows: np.ndarray, gain_per_step: float
) -> dict[str, list[PartGain]]:
    """Doubly robust scores by the ridge regression, moved so that their mean on ``rows`` is the estimate's own."""
    logged, circumstances = residuals.logged, residuals.logged.circumstances
    scores = residuals.model.advantages(residuals.effects, actions)
    scores += (overlap.ratios - 1) * residuals.errors.sum(dim=1).numpy()
    scores += gain_per_step - scores[rows].mean()
    parts = {}
    for grouping in filter(None, (_periods(circumstances), circumstances.files, circumstances.machines)):
        if len(grouping.labels) <= MOST_GROUPS:
            means, errors = group_means(scores, grouping.codes, logged.blocks)
            counts = np.bincount(grouping.codes)
            coverage = np.bincount(grouping.codes, overlap.is_covered) / counts
            figures = (counts, means, means - Z_90 * errors, means + Z_90 * errors, coverage)
            parts[grouping.name] = [*map(PartGain, grouping.labels, *(x.tolist() for x in figures))]
    return parts


def _periods(circumstances: Circumstances) -> Grouping | None:
    if (times := circumstances.times) is None or (n_periods := min(N_PERIODS, len(times) // FEWEST_ROWS)) < 2:
        return None
    order = np.argsort(times, kind="stable")
    starts, first = np.unique(times[order[np.arange(n_periods) * len(times) // n_periods]], return_index=True)
    labels = [f"from {circumstances.when(int(order[at * len(times) // n_periods]))}" for at in first]
    return Grouping("period", starts.searchsorted(times, "right") - 1, labels)


def disagreements(parts: dict[str, list[PartGain]], logged: Dataset, gain: float) -> Iterator[Check]:
    """With no dates to say which file is the newest, a mean over files that contradict each other means nothing."""
    files = [] if logged.circumstances.has_dates else parts.get("file", [])
    for each in (x for x in files if x.gain * gain < 0 and abs(x.gain) > 1.6 * (x.high - x.gain)):
        text = (
            f"The policy {'loses' if gain > 0 else 'gains'} in {each.name}, unlike in the log as a whole, and nothing says "
            "which file is the newest. Order the rows by their dates, or give the newest file alone."
        )
        yield Check("one world", "failed", text)
