"""The user's options for reading a table."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

from sb3_axiom.checks import check_flag, check_option


@dataclass(frozen=True)
class TableOptions:
    """``Transitions.from_dataframe`` describes these, and ``Transitions.load`` the last four."""

    columns: Mapping[str, Any] | None = None
    episode: Any = None
    order: Any = None
    action_labels: Mapping[Any, float] | None = None
    decimal: str | None = None
    date_format: str | None = None
    ends: str | None = None
    max_gap: Any = None
    categories: Any = None
    fill_blanks: bool = False
    one_step: bool = False
    outcomes: Any = None
    keep_last: bool = False
    separator: str | None = None
    encoding: str | None = None
    header: bool = True
    sheet: str | None = None

    def check(self, kinds: set[Any]) -> None:
        """:param kinds: The kinds of the sources, to which each option that was given must apply."""
        check_option("decimal", self.decimal, (".", ",", None))
        check_option("ends", self.ends, ("terminated", "truncated", None))
        for name in ("header", "fill_blanks", "one_step", "keep_last"):
            check_flag(name, getattr(self, name))
        if self.separator is not None and not (str(self.separator).isascii() and len(str(self.separator)) == 1):
            raise ValueError(f"separator must be one ASCII character, not {self.separator!r}")
        if not isinstance(self.columns, Mapping | None):
            raise ValueError(f"columns must be a mapping such as {{'rewards': 'profit'}}, not {self.columns!r:.80}")
        labels = self.action_labels or {}
        if not isinstance(labels, Mapping) or not all(isinstance(number, Real) for number in labels.values()):
            raise ValueError(f"action_labels must be a mapping such as {{'off': 0, 'on': 1}}, not {labels!r:.80}")
        if self.one_step and (self.ends == "truncated" or self.max_gap not in (None, "auto")):
            raise ValueError("with one_step=True every row ends its episode, so leave out ends= and max_gap=")
        applies = {"separator": {"text"}, "encoding": {"text"}, "sheet": {"excel"}, "header": {"text", "excel"}}
        for name, wanted in applies.items():
            if (value := getattr(self, name)) != getattr(TableOptions, name) and not kinds & wanted:
                raise ValueError(f"{name}={value!r} does not apply to this kind of file; leave it out")
