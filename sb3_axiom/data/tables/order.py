"""The order of each episode's rows, and the gaps between them."""

from datetime import timedelta
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from sb3_axiom.data.account import Account
from sb3_axiom.data.fields import loose
from sb3_axiom.data.tables.columns import COUNTERS
from sb3_axiom.data.tables.values import Table

#: A step that takes this many times the usual one has a row missing.
_GAP = 1.5
#: One reading of the columns that order the rows, the most significant first.
Times = list[np.ndarray]


class Order:
    """Puts the rows of a table in order.

    :param episodes: The number of each row's episode.
    :param ends: Whether a flag on each row ends an episode.
    """

    def __init__(self, table: Table, episodes: np.ndarray, ends: np.ndarray, date_format: str | None) -> None:
        self.table, self.episodes, self.ends = table, episodes, ends
        self.names = table.layout.names(table.layout.order)
        self.is_named = "order" in table.layout.named
        self.grouped = np.argsort(episodes, kind="stable")
        columns = [table.times(at, None if index else date_format) for index, at in enumerate(table.layout.order)]
        picks = (0, -1) if any(len(readings) > 1 for readings in columns) else (0,)
        self.readings = [_joined([readings[pick] for readings in columns]) for pick in picks]
        if not self.is_named and columns:
            self.readings = [times for times in self.readings if not len(self._falls(times))] or self.readings
        self.rows = self._agreed("the order of the rows", [self._sorted(times) for times in self.readings])

    def _goes_on(self, rows: np.ndarray) -> np.ndarray:
        return (np.diff(self.episodes[rows]) == 0) & ~self.ends[rows[:-1]]

    def _falls(self, times: Times) -> np.ndarray:
        """The rows that do not come after the one before them in their episode."""
        follows = self._goes_on(self.grouped)
        # A clock may start again after a flagged end, unless the flags only come first because the table is upside down.
        if not follows.any() and not self.ends.all():
            follows = np.diff(self.episodes[self.grouped]) == 0
        return self.grouped[1:][follows & ~_rises(times, self.grouped)]

    def _sorted(self, times: Times) -> np.ndarray:
        if not times or not len(self._falls(times)):
            return self.grouped
        rows = np.lexsort((*reversed(times), self.episodes))
        column = self.table.layout.order[-1]
        tied = (np.diff(self.episodes[rows]) == 0) & ~_rises(times, rows)
        # A step's number and a whole date say where a row belongs. Other clocks start again, as at midnight.
        may_sort = self.is_named or times[0].dtype.kind == "M" or loose(self.names[0]) in COUNTERS
        if tied.any():
            first, second = (self.table.at(column, row) for row in rows[tied.argmax() :][:2])
            raise ValueError(
                f"{first} and {second} are the same, in one episode; name the column that tells machines or episodes "
                "apart with episode=, flag each episode's end, remove a repeated row, or keep the table's order with order=[]"
            )
        if not may_sort:
            raise ValueError(
                f"{self.table.at(column, self._falls(times).min())} goes back, in one episode; if a new one starts "
                f"there, flag the row before as truncated; or keep the table's order with order=[], sort by this column "
                f"with order={self.names}, or say how it writes dates with date_format="
            )
        return rows

    def _agreed(self, what: str, results: list[np.ndarray]) -> np.ndarray:
        if (results[0] != results[-1]).any():
            raise ValueError(
                f"column {self.names[0]!r}: {what} depends on whether dates are day or month first; say which with "
                "date_format, such as '%d/%m/%Y %H:%M'"
            )
        return results[0]

    def note_moves(self, account: Account) -> None:
        moved = self.rows[self.rows != self.grouped]
        if len(moved):
            advice, times = None, self.readings[0][0]
            if not self.is_named:
                advice = f"confirm that with order={self.names}, or keep the table's order with order=[]"
            elif times.dtype.kind == "m" and times.max() < np.timedelta64(1, "D"):
                advice = "these times have no date, so if they pass midnight, name the date too, or pass order=[]"
            elif times.dtype.kind in "iuf" and "date" in loose(self.names[0]).split("_"):
                advice = "it was read as numbers; say how it writes dates with date_format, such as '%Y%m%d'"
            account.note(
                "moved", f"sorted the rows by {' and '.join(self.names)}", self.table.origin.take(moved), advice
            )

    def _spans(self) -> list[np.ndarray]:
        """In each reading, how long each step but the last takes: 0 at an episode's end. Empty without one clock."""
        goes_on = self._goes_on(self.rows)
        return [np.diff(times[0][self.rows]) * goes_on for times in self.readings if len(times) == 1]

    def cuts(self, max_gap: Any) -> np.ndarray:
        """Whether each row, in order, is followed by a gap of more than ``max_gap``."""
        spans = self._spans()
        if isinstance(max_gap, str) and max_gap == "auto":
            return min(map(_outages, spans), key=np.sum, default=np.zeros(len(self.rows), bool))
        if not spans:
            raise ValueError("max_gap needs one column of numbers or dates, or a date and a time; name it with order=")
        limit = _limit(max_gap, spans[0].dtype.kind == "m", self.names[0])
        return np.append(self._agreed("where max_gap cuts", [span > limit for span in spans]), False)

    def note_gaps(self, account: Account) -> None:
        """Warn of steps that take much longer than most, in whichever reading has the fewest."""
        found = []
        for spans in self._spans():
            taken = np.sort(spans[spans.astype(bool)])
            if len(taken):
                usual = taken[(len(taken) - 1) // 2]
                found.append((np.flatnonzero(spans > usual * _GAP), usual, taken[-1]))
        if found:
            gaps, usual, longest = min(found, key=lambda each: len(each[0]))
            what = f"{self.names[0]} moves on by {_span(usual)} in most steps, but by up to {_span(longest)} in some"
            example = repr(_span(usual * _GAP)) if usual.dtype.kind == "m" else _span(usual * _GAP)
            advice = f"if rows are missing after those, cut there with max_gap={example}; if not, give a larger one"
            account.note("gap", what, self.table.origin.take(self.rows[gaps]), advice)


def _outages(spans: np.ndarray) -> np.ndarray:
    """Going by nine steps in ten, and not by the median, leaves weekends and an irregular clock uncut."""
    taken = np.sort(spans[spans.astype(bool)])
    if not len(taken):
        return np.zeros(len(spans) + 1, bool)
    return np.append(spans > taken[(len(taken) - 1) * 9 // 10] * _GAP, False)


def _joined(times: Times) -> Times:
    """A date and a time of day are one clock."""
    return [times[0] + times[1]] if [values.dtype.kind for values in times] == ["M", "m"] else times


def _rises(times: Times, rows: np.ndarray) -> np.ndarray:
    """Whether each row but the first comes strictly after the one before it."""
    rises = np.zeros(len(rows) - 1, bool)
    for values in reversed(times):
        earlier, later = values[rows[:-1]], values[rows[1:]]
        rises = (later > earlier) | ((later == earlier) & rises)
    return rises


def _span(span: Any) -> str:
    if span.dtype.kind != "m":
        return f"{span:g}"
    seconds = span / np.timedelta64(1, "s")
    unit, size = next((unit for unit in (("D", 86400), ("h", 3600), ("min", 60)) if seconds >= unit[1]), ("s", 1))
    return f"{seconds / size:g}{unit}"


def _limit(max_gap: Any, is_time: bool, name: str) -> Any:
    if not is_time and isinstance(max_gap, Real) and not isinstance(max_gap, bool) and float(max_gap) > 0:
        return max_gap
    # pandas takes a number with no unit for nanoseconds.
    if is_time and isinstance(max_gap, str | timedelta | np.timedelta64) and not str(max_gap).strip().isdigit():
        limit = pd.to_timedelta(max_gap, errors="coerce")
        if limit > pd.Timedelta(0):
            return limit.to_timedelta64()
    wanted = "a duration such as '2h' or '3 days'" if is_time else "a number above 0"
    raise ValueError(
        f"max_gap must be {wanted}, as column {name!r} holds {'times' if is_time else 'numbers'}, not {max_gap!r}"
    )
