"""When and where each step of a log was taken, and what else its table says of it."""

import os
from typing import NamedTuple

import numpy as np
import pandas as pd

from sb3_axiom.data import Transitions
from sb3_axiom.data.encoding import EncodedSteps
from sb3_axiom.data.fields import CLOCK, MACHINE


class Grouping(NamedTuple):
    """The steps in groups, such as files or machines.

    :param name: What the groups are, as in "the reward differs by file".
    :param codes: Each step's group, counted from 0.
    """

    name: str
    codes: np.ndarray
    labels: list[str]

    @classmethod
    def of(cls, name: str, values: "pd.Series | np.ndarray") -> "Grouping | None":
        """None if all steps are in one group."""
        codes, labels = pd.factorize(values, use_na_sentinel=False)
        return cls(name, codes, [str(label).strip() for label in labels]) if len(labels) > 1 else None


def _by_file(files: np.ndarray) -> Grouping | None:
    """A file goes by its name without its folder, where that is enough."""
    found, paths = Grouping.of("file", files), [str(file.source) for file in dict.fromkeys(files)]
    names = [os.path.basename(path) for path in paths]
    return found and found._replace(labels=names if len(set(names)) == len(names) else paths)


class Circumstances:
    def __init__(self, log: Transitions, steps: EncodedSteps) -> None:
        self.origin = origin = log.origin
        cells = origin.context.frame() if origin.context else pd.DataFrame(index=range(len(log)))
        clock = cells.pop(CLOCK) if CLOCK in cells else None
        #: The date or the number by which each row was ordered.
        self.clock: pd.Series | None = None if clock is None or clock.isna().any() or clock.dtype == object else clock
        self.clock_name = " and ".join(log.account.columns.get("order", ()))
        name = ", ".join(log.account.columns.get("episode", ()))
        self.machines = Grouping.of(name, cells.pop(MACHINE)) if MACHINE in cells else None
        self.files = None if origin.files is None else _by_file(origin.files)
        #: The columns that have no role.
        self.unused: pd.DataFrame = cells
        #: A number for each row that grows with time. None where the order of the rows may mean anything.
        self.times = self._times(steps)

    @property
    def has_dates(self) -> bool:
        return self.clock is not None and self.clock.dtype.kind == "M"

    def _times(self, steps: EncodedSteps) -> np.ndarray | None:
        starts = np.flatnonzero(np.append(True, steps.ends[:-1]))
        if self.clock is not None:
            ranks = self.clock.rank().to_numpy()
            # A counter that starts again with each episode or file says nothing of which is newer.
            restarts = (steps.terminated.any() and not steps.terminated.all()) or self.files
            if self.has_dates or not restarts or len(np.unique(ranks[starts])) > len(starts) / 2:
                return self._by_episode(ranks, starts, steps)
        if steps.terminated.all():
            return None
        is_parallel = self.machines and not steps.terminated.any()
        groups = self.machines if is_parallel else self.files  # Nothing says which of those came first.
        rows = pd.Series(np.arange(len(steps.ends)))
        return self._by_episode(
            (rows.groupby(groups.codes).rank(pct=True) if groups else rows).to_numpy(), starts, steps
        )

    def _by_episode(self, times: np.ndarray, starts: np.ndarray, steps: EncodedSteps) -> np.ndarray:
        """A short episode that ends lies in one period, that of its start."""
        if steps.terminated.sum() < 30:
            return times
        return np.repeat(times[starts], np.diff(starts, append=len(times)))

    def when(self, row: int) -> str:
        """A row's date or, with none, its place in the source."""
        if self.clock is not None and self.has_dates:
            return str(self.clock.iloc[row].floor("min")).removesuffix(":00").removesuffix(" 00:00")
        if self.clock is not None and self.clock.dtype.kind in "iuf":
            return f"{self.clock_name} {self.clock.iloc[row]:.10g}"
        return self.origin.at("row", row).replace("row on ", "").replace("[", " ").replace("]", "")

    def cycles(self) -> list[Grouping]:
        """The parts of the day and of the week, which shifts and customers follow."""
        if self.clock is None or not self.has_dates:
            return []
        dates, span = self.clock.dt, (self.clock.max() - self.clock.min()) / pd.Timedelta(days=1)
        found = [
            Grouping.of("hour of the day", dates.hour) if span > 3 else None,
            Grouping.of("day of the week", dates.day_of_week) if span > 21 else None,
        ]
        return [each for each in found if each]
