"""A table with one row a step, as the arrays of a log."""

import warnings
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from sb3_axiom.checks import check_option, suggestion
from sb3_axiom.data.episodes import split_dones
from sb3_axiom.data.fields import Origin, as_field, as_flags, take
from sb3_axiom.data.tables.cells import decimal_mark, parse_number
from sb3_axiom.data.tables.columns import Columns, Layout, flattened
from sb3_axiom.data.tables.dates import parse_dates

_FLAGS = ("terminations", "truncations", "dones")
_SAMPLE = 1000


def read_table(
    frame: pd.DataFrame,
    layout: Layout,
    origin: Origin,
    action_labels: Mapping[Any, float] | None,
    decimal: str | None,
    date_format: str | None,
) -> dict[str, Any]:
    """The arguments of ``Transitions.from_arrays``, with each episode's rows adjacent and in order."""
    check_option("decimal", decimal, (".", ",", None))
    if date_format is not None and not layout.order:
        raise ValueError("date_format is given, but no column orders the rows; name one with order=")
    table = _Table(frame, layout, origin, decimal)
    labels = _checked_labels(action_labels)
    fields: dict[str, Any] = {}
    for name, columns in layout.fields.items():
        blank = 0.0 if name in (*_FLAGS, "infos") else np.nan
        fields[name] = table.field(columns, blank, labels if name == "actions" else None)
    if not (fields.keys() & {*_FLAGS, "next_observations"} or layout.episode):
        warnings.warn(
            "no column marks an episode's end, so the whole table is read as one episode; name one with "
            "columns={'terminations': ...}, or the episodes' with episode=",
            stacklevel=3,
        )
    fields = split_dones(fields, table.origin)
    n_rows = len(table.frame)
    for name in ("terminations", "truncations"):
        fields[name] = as_flags(name, fields.get(name, np.zeros(n_rows)), table.origin)

    episodes = table.episodes()
    rows = table.in_order(episodes, fields["terminations"] | fields["truncations"], date_format)
    fields = {name: take(values, rows) for name, values in fields.items()}
    fields["truncations"] |= (np.diff(episodes[rows], append=-1) != 0) & ~fields["terminations"]
    return {**fields, "origin": table.origin.take(rows)}


def _label(value: object) -> str:
    return f"{value:.17g}" if isinstance(value, float) else " ".join(str(value).casefold().split())


def _checked_labels(labels: Mapping[Any, float] | None) -> dict[str, float]:
    if labels is None:
        return {}
    if not isinstance(labels, Mapping) or not all(isinstance(number, Real) for number in labels.values()):
        raise ValueError(f"action_labels must map labels to numbers, as in {{'off': 0, 'on': 1}}, not {labels!r:.80}")
    # YAML reads the unquoted labels on, off, yes and no as booleans.
    words = {True: ("on", "yes", "true"), False: ("off", "no", "false")}
    return {
        _label(word): number
        for label, number in labels.items()
        for word in (words[label] if isinstance(label, bool) else (label,))
    }


class _Table:
    """The rows of a frame that hold steps, and the values in their columns."""

    def __init__(self, frame: pd.DataFrame, layout: Layout, origin: Origin, decimal: str | None) -> None:
        self.layout = layout
        values = frame.iloc[:, layout.values]
        # Logs that were joined end to end repeat their header.
        reward = next(flattened(layout.fields["rewards"]))
        is_header = frame.iloc[:, reward].isin([layout.header[reward]])
        rows = np.flatnonzero(values.notna().any(axis=1).to_numpy() & ~is_header.to_numpy())
        if not len(rows):
            raise ValueError("the log is empty: it has no steps")
        self.frame, self.origin = frame.iloc[rows], origin.take(rows)
        sample = values.iloc[rows[:: len(rows) // _SAMPLE + 1]].to_numpy(object).ravel()
        self.decimal = decimal or decimal_mark(cell for cell in sample if isinstance(cell, str))

    def _at(self, column: int, row: int) -> str:
        return self.origin.at(f"column {self.layout.header[column]!r}", row)

    def field(self, columns: Columns, blank: float, labels: dict[str, float] | None) -> Any:
        """:param labels: None for a field that is not the action."""
        if isinstance(columns, dict):
            return {key: self.field(part, blank, labels) for key, part in columns.items()}
        if isinstance(columns, list):
            return np.column_stack([self.field(part, blank, labels) for part in columns])
        cells = self.frame.iloc[:, columns]
        first = cells.iloc[cells.notna().to_numpy().argmax()]
        if isinstance(first, np.ndarray | list | tuple):
            rows = [cell if np.ndim(cell) else None for cell in cells]
            return as_field(f"column {self.layout.header[columns]!r}", rows)
        if isinstance(first, str) and first.lstrip().startswith("["):
            return self._vectors(cells, columns)
        # With several action columns, a column of numbers is a parameter and not a label.
        if is_numeric_dtype(cells) and len(list(flattened(self.layout.fields["actions"]))) > 1:
            labels = None
        values = self._numbers(cells, columns, self.decimal, labels)
        return np.where(np.isnan(values), blank, values)

    def _vectors(self, cells: pd.Series, column: int) -> np.ndarray:
        """Cells such as ``[0.1, 0.2]`` and ``[0.1 0.2]``, which is how pandas writes a list or an array."""
        entries = cells.str.replace(r"[][,]", " ", regex=True).str.split(expand=True)
        return np.column_stack([self._numbers(entries[index], column, ".") for index in entries])

    def _numbers(
        self, cells: pd.Series, column: int, decimal: str | None, labels: dict[str, float] | None = None
    ) -> np.ndarray:
        if is_numeric_dtype(cells) and not labels:
            return cells.to_numpy(np.float64, na_value=np.nan)
        codes, distinct = pd.factorize(cells)
        numbers = np.full(len(distinct) + 1, np.nan)  # A blank has the code -1.
        for code, cell in enumerate(distinct.tolist()):
            try:
                if labels and _label(cell) in labels:
                    numbers[code] = labels[_label(cell)]
                else:
                    numbers[code] = cell if isinstance(cell, Real) else parse_number(str(cell), decimal)
            except ValueError as error:
                hint = "" if labels is None else "; give each label's number with action_labels="
                hint = f" or one of action_labels; {suggestion(_label(cell), labels)}" if labels else hint
                where = self._at(column, int(np.argmax(codes == code)))
                raise ValueError(f"{where}: {cell!r:.80} {error}{hint if 'not a' in str(error) else ''}") from None
        return numbers[codes]

    def _refuse_blanks(self, blank: np.ndarray, column: int, role: str) -> None:
        if blank.any():
            where = self._at(column, int(blank.argmax()))
            raise ValueError(f"{where} is blank, and every row needs its {role}; fill it in, or change {role}=")

    def episodes(self) -> np.ndarray:
        """A number for each row's episode, counted in order of first appearance."""
        episodes = np.zeros(len(self.frame), np.int64)
        for column in self.layout.episode:
            codes, distinct = pd.factorize(self.frame.iloc[:, column])
            self._refuse_blanks(codes < 0, column, "episode")
            codes = pd.factorize(distinct.astype(str).str.strip())[0][codes]
            episodes = pd.factorize(episodes * len(distinct) + codes)[0]
        return episodes

    def _times(self, column: int, date_format: str | None) -> list[np.ndarray]:
        """Values that sort as the column does: two readings of them where a date may be day or month first."""
        cells = self.frame.iloc[:, column]
        self._refuse_blanks(cells.isna().to_numpy(), column, "order")
        if date_format is not None and cells.dtype.kind != "M":
            return parse_dates(cells, date_format, lambda row: self._at(column, row))
        if cells.dtype.kind in "iufmM":
            return [cells.to_numpy(np.int64 if cells.dtype.kind in "mM" else None)]
        try:
            self._numbers(cells.iloc[:1], column, self.decimal)
        except ValueError:
            return parse_dates(cells, date_format, lambda row: self._at(column, row))
        numbers = self._numbers(cells, column, self.decimal)
        self._refuse_blanks(np.isnan(numbers), column, "order")
        return [numbers]

    def in_order(self, episodes: np.ndarray, ends: np.ndarray, date_format: str | None) -> np.ndarray:
        """The rows, sorted by episode and then by time."""
        readings = [self._times(column, None if i else date_format) for i, column in enumerate(self.layout.order)]
        rows = self._sorted(episodes, ends, [times[0] for times in readings])
        if any(len(times) > 1 for times in readings):
            other = self._sorted(episodes, ends, [times[-1] for times in readings])
            if (rows != other).any():
                where = self._at(self.layout.order[0], int(rows[(rows != other).argmax()]))
                raise ValueError(
                    f"{where}: the order of the rows depends on whether dates are day or month first; say which with "
                    "date_format, such as '%d/%m/%Y %H:%M'"
                )
        return rows

    def _sorted(self, episodes: np.ndarray, ends: np.ndarray, times: list[np.ndarray]) -> np.ndarray:
        rows = np.argsort(episodes, kind="stable")
        if not times:
            return rows
        # A counter that starts again only after a flagged end is already in order.
        goes_on = (np.diff(episodes[rows]) == 0) & ~ends[rows[:-1]]
        if not (goes_on & ~_rises(times, rows)).any() and goes_on.any():
            return rows
        rows = np.lexsort((*reversed(times), episodes))
        tied = (np.diff(episodes[rows]) == 0) & ~_rises(times, rows)
        if tied.any():
            first, second = (self._at(self.layout.order[-1], row) for row in rows[tied.argmax() :][:2])
            raise ValueError(
                f"{first} and {second} are the same, in one episode; name the column that tells machines or episodes "
                "apart with episode=, remove a repeated row, or keep the table's order with order=[]"
            )
        return rows


def _rises(times: list[np.ndarray], rows: np.ndarray) -> np.ndarray:
    """Whether each row but the first comes strictly after the one before it."""
    rises = np.zeros(len(rows) - 1, bool)
    for values in reversed(times):
        earlier, later = values[rows[:-1]], values[rows[1:]]
        rises = (later > earlier) | ((later == earlier) & rises)
    return rises
