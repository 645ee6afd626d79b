"""``Codebook``: how the columns of a table stand for observations and actions. ``docs/formats.md`` describes its JSON."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from difflib import get_close_matches
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np

from ..checks import check_format_version
from .cells import label_key, parse_number
from .observations import MASK_KEY, PLAIN_KEY, Arrays

#: The roles that may have several columns, or none.
LISTED_ROLES = ("episode", "order", "next_observations", "outcomes")
CODEBOOK_FORMAT = 2


@dataclass(frozen=True)
class InputColumn:
    """A column of the observation. Its *reading* is its number, or the position of its category, and NaN for a blank.

    :param leaf: The part of the observation that it goes into.
    :param categories: For text: each category takes one entry, which is 1 on its rows. A blank leaves them all 0.
    :param low: The least number that the log had.
    :param high: The greatest.
    :param fill: The number that stands in for a blank: the log's median.
    :param had_blanks: Whether the log had any. One more entry, after all the leaf's others, is then 1 for a blank.
    :param offset: Subtracted from a number that varies too little beside its size for float32, such as 1.7e9 ± 10.
    """

    name: str
    leaf: str = PLAIN_KEY
    categories: list[str] | None = None
    low: float | None = None
    high: float | None = None
    fill: float | None = None
    had_blanks: bool = False
    offset: float = 0.0

    @cached_property
    def positions(self) -> dict[str | None, float]:
        return {None: math.nan} | {label_key(name): at for at, name in enumerate(self.categories or ())}

    def read(self, cell: Any, decimal: str | None) -> float:
        """The reading of one cell. An unknown category is infinite."""
        if self.categories is not None:
            return self.positions.get(label_key(cell), math.inf)
        try:
            if label_key(cell) is None:
                return math.nan
            decimal = decimal or ("." if "," not in str(cell) else None)
            number = float(cell) if isinstance(cell, Real) else parse_number(str(cell), decimal)
        except ValueError as error:
            raise ValueError(f"column {self.name!r}: {cell!r:.80} {str(error).partition(';')[0]}") from None
        if math.isinf(number):
            raise ValueError(f"column {self.name!r}: {cell!r:.80} is not finite")
        return number

    def unknown(self, cell: Any) -> ValueError:
        return ValueError(
            f"column {self.name!r} has the category {cell!r:.80}, which the policy's log did not have; "
            f"it had {', '.join(map(repr, self.categories or ())):.400}"
        )


@dataclass(frozen=True)
class ActionColumn:
    """A column of the action: a choice, or a number in its own units.

    :param labels: For a choice, each one's text or number in the table.
    :param codes: For a choice, each one's number in the action.
    :param ranges: For a number, its least and greatest value. Beside one choice there is a pair for each label, or None
        where that leaves the cell blank. A number that does not vary is no part of the action.
    :param step: For a whole number, the distance between its levels, to which a decision is rounded.
    """

    name: str
    labels: list[Any] | None = None
    codes: list[float] | None = None
    ranges: list[list[float] | None] = field(default_factory=list)
    step: int = 0


def varies(bounds: list[float] | None) -> bool:
    return bounds is not None and bounds[0] < bounds[1]


def n_owners(columns: Sequence[ActionColumn]) -> int:
    """How many sets of parameters the action has: one for each label of its choice, or one for all."""
    return max(1, *(len(column.ranges) for column in columns))


@dataclass(frozen=True)
class Codebook:
    """What was learned about a log's columns. It goes from the log to the model, and into each file of the model.

    :param actions: Empty where the action is not made of plain columns.
    :param decimal: The table's decimal mark, for numbers that come as text.
    :param roles: The table's columns for ``rewards``, ``episode``, ``order`` and its flags. Empty for a log that is no table.
    :param stage: ``"named"`` as read, ``"filled"`` once the inputs are measured and no blank is left, and ``"prepared"``
        once the actions are those of a space.
    :param invented_codes: Whether the reader numbered the action's labels, so that no environment means the same by them.
    """

    inputs: list[InputColumn]
    actions: list[ActionColumn] = field(default_factory=list)
    decimal: str | None = None
    roles: dict[str, list[str]] = field(default_factory=dict)
    stage: str = "named"
    invented_codes: bool = False

    def to_dict(self) -> dict[str, Any]:
        """In format 1 unless it needs more, so that an earlier release opens what it can serve."""
        data = asdict(
            self, dict_factory=lambda items: {key: x for key, x in items if x or key not in ("offset", "step")}
        )
        is_plain = not self._offsets and not any(column.step for column in self.actions)
        is_plain = is_plain and not self.roles.keys() & {"probabilities", "outcomes"}
        return {"format_version": 1 if is_plain else CODEBOOK_FORMAT, **data}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Codebook":
        fields = dict(data)
        check_format_version("the file", "codebook", fields.pop("format_version"), CODEBOOK_FORMAT)
        fields["inputs"] = [InputColumn(**column) for column in data["inputs"]]
        fields["actions"] = [ActionColumn(**column) for column in data["actions"]]
        return cls(**fields)

    # Observations

    @cached_property
    def _entries(self) -> dict[str, list[tuple[int, int | None]]]:
        """For each entry of each leaf: its column, and a category's position, None for the number or -1 for the flag."""
        entries: dict[str, list[tuple[int, int | None]]] = {}
        for at, column in enumerate(self.inputs):
            parts: Sequence[int | None] = [None] if column.categories is None else range(len(column.categories))
            entries.setdefault(column.leaf, []).extend((at, part) for part in parts)
        for at, column in enumerate(self.inputs):
            if column.had_blanks:
                entries[column.leaf].append((at, -1))
        return entries

    @cached_property
    def _offsets(self) -> dict[str, np.ndarray]:
        """The offset of each entry, for the leaves that have any."""
        leaves = {
            leaf: [self.inputs[at].offset * (x is None) for at, x in each] for leaf, each in self._entries.items()
        }
        return {leaf: np.array(offsets) for leaf, offsets in leaves.items() if any(offsets)}

    def centred(self, observation: Any) -> Any:
        """An observation or a batch without the offsets. A number that lies nearer to 0 has lost its offset already."""

        def leaf(name: str, given: Any) -> Any:
            if (offsets := self._offsets.get(name)) is None or np.size(given) % len(offsets):
                return given
            values = np.reshape(given, (-1, len(offsets))).astype(np.float64)
            return np.where(np.abs(values - offsets) < np.abs(values), values - offsets, values).reshape(
                np.shape(given)
            )

        if self._offsets and isinstance(observation, Mapping):
            return {name: leaf(name, values) for name, values in observation.items()}
        return leaf(PLAIN_KEY, observation)

    def names(self, leaf: str = PLAIN_KEY) -> list[str]:
        """A name for each entry of the observation, such as ``Stock``, ``Weather = rain`` and ``Stock is blank``."""

        def name(column: InputColumn, part: int | None) -> str:
            if part is None:
                return column.name
            return f"{column.name} is blank" if part < 0 else f"{column.name} = {(column.categories or [])[part]}"

        return [name(self.inputs[at], part) for at, part in self._entries[leaf]]

    def read(self, record: Mapping[str, Any], strict: bool = True) -> np.ndarray:
        """One row of readings, from a mapping by column name. Other keys are passed over.

        :param strict: Refuse an unknown category.
        """
        cells = {str(name).strip(): cell for name, cell in record.items()}
        readings = np.empty(len(self.inputs))
        for at, column in enumerate(self.inputs):
            if column.name not in cells:
                close = get_close_matches(column.name, cells.keys() - {x.name for x in self.inputs}, n=1)
                hint = f"; did you mean {close[0]!r}?" if close else f", only {list(cells)!s:.400}"
                raise ValueError(f"the record has no column {column.name!r} (give None for a blank){hint}")
            if np.ndim(cells[column.name]):
                raise ValueError(f"the record has several values for {column.name!r}; give one row at a time")
            readings[at] = column.read(cells[column.name], self.decimal)
            if strict and np.isinf(readings[at]):
                raise column.unknown(cells[column.name])
        return readings

    def expand(self, readings: np.ndarray) -> Arrays:
        """Observations by leaf, each ``[rows, entries]``, from ``[rows, columns]`` of readings."""

        def entry(at: int, part: int | None) -> np.ndarray:
            values, fill = readings[:, at], self.inputs[at].fill
            if part is None:
                return (values if fill is None else np.where(np.isnan(values), fill, values)) - self.inputs[at].offset
            return np.isnan(values) if part < 0 else values == part

        return {
            leaf: np.stack([entry(*each) for each in entries], axis=1, dtype=np.float64)
            for leaf, entries in self._entries.items()
        }

    def contract(self, observations: Any) -> np.ndarray:
        """The inverse of ``expand``, from a batch of observations: an array, or arrays by leaf."""
        leaves = self.centred(observations if isinstance(observations, Mapping) else {PLAIN_KEY: observations})
        n_rows = len(next(iter(leaves.values())))
        # A category with no entry set is one that the log lacked, unless its flag says that it was blank.
        readings = np.tile([np.inf if x.categories is not None else np.nan for x in self.inputs], (n_rows, 1))
        for leaf, entries in self._entries.items():
            if leaf == MASK_KEY and leaf not in leaves:
                continue
            if leaf not in leaves or np.size(leaves[leaf]) != n_rows * len(entries):
                raise ValueError(
                    f"the observations do not match the log's columns, {self.names(leaf)!s:.200}; if you have replaced "
                    "them, set log.codebook = None"
                )
            for values, (at, part) in zip(np.reshape(leaves[leaf], (n_rows, -1)).T, entries, strict=True):
                if part is None:
                    readings[:, at] = values.astype(np.float64) + self.inputs[at].offset
                else:
                    readings[values > 0.5, at] = np.nan if part < 0 else part
        return readings

    def unfamiliar(self, readings: np.ndarray) -> list[str]:
        """The columns in which any row has a number out of the log's range, a new category, or the first blank."""
        names = []
        for column, values in zip(self.inputs, readings.T, strict=True):
            is_new = np.isinf(values) | (np.isnan(values) & (not column.had_blanks))
            if column.low is not None and column.high is not None:
                with np.errstate(over="ignore"):  # The policy sees float32.
                    seen, low, high = (np.float32(x - column.offset) for x in (values, column.low, column.high))
                is_new |= (seen < low) | (seen > high)
            if is_new.any() and column.leaf != MASK_KEY:
                names.append(column.name)
        return names

    # Actions

    def decision(self, action: Any) -> Any:
        """One action as the table would hold it: a label or a number or, for several columns, a dict of them by name."""
        if not self.actions:
            return action
        values, cells, chosen = _numbers(action), {}, 0
        for column in self.actions:
            if column.labels is not None and column.codes is not None:
                chosen = column.codes.index(next(values))
                cells[column.name] = column.labels[chosen]
        owners = n_owners(self.actions)
        for owner in range(owners):
            for column in (column for column in self.actions if column.ranges):
                bounds = column.ranges[owner]
                value = bounds[0] if bounds else None
                if bounds and varies(bounds):  # float32 would turn a limit of 20.1 into 20.100000381.
                    value = min(max(next(values), bounds[0]), bounds[1])
                    if column.step:
                        value = round(bounds[0]) + round((value - bounds[0]) / column.step) * column.step
                if owners == 1 or owner == chosen:
                    cells[column.name] = value
        return {x.name: cells[x.name] for x in self.actions} if len(self.actions) > 1 else cells[self.actions[0].name]

    def numbers_of(self, decision: Any, unused: np.ndarray) -> np.ndarray:
        """The inverse of ``decision``, as one row in the env's units: the choices, and then the parameters.

        :param unused: A row that supplies the parameters of the labels that were not chosen.
        """
        names = [column.name for column in self.actions]
        cells = decision if isinstance(decision, Mapping) else {names[0]: decision}
        numbers, chosen = [], 0

        def cell(name: str) -> Any:
            if name not in cells:
                raise ValueError(f"the decision {decision!r:.80} lacks {name!r}; give a dict with the keys {names}")
            return cells[name]

        for column in self.actions:
            if column.labels is not None and column.codes is not None:
                keys, key = [label_key(label) for label in column.labels], label_key(cell(column.name))
                if key not in keys:
                    raise ValueError(f"{cell(column.name)!r} is no {column.name!r}; the log has {column.labels!s:.200}")
                chosen = keys.index(key)
                numbers.append(column.codes[chosen])
        owners = n_owners(self.actions)
        for owner in range(owners):
            for column in self.actions:
                if not (column.ranges and varies(column.ranges[owner])):
                    continue
                if owners == 1 or owner == chosen:
                    numbers.append(InputColumn(column.name).read(cell(column.name), self.decimal))
                else:
                    numbers.append(unused[len(numbers)])
        return np.array(numbers, np.float64)


def _numbers(action: Any) -> Iterator[Any]:
    if isinstance(action, Mapping | tuple):
        for part in action.values() if isinstance(action, Mapping) else action:
            yield from _numbers(part)
    else:
        yield from np.ravel(action).tolist()
