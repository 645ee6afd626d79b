"""A CSV log as people and spreadsheets save it: any usual encoding, separator and decimal mark."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sb3_axiom.checks import check_option
from sb3_axiom.data.fields import Origin, loose
from sb3_axiom.data.tables.cells import decimal_mark
from sb3_axiom.data.tables.columns import find_layout, flattened, parse_name
from sb3_axiom.data.tables.rows import read_table
from sb3_axiom.text import decode

_SEPARATORS = ",;\t| "
_HEADER_WITHIN = 50
_SAMPLE_LINES = 300
_NUMBER = re.compile(r"\W*\d")
_TOTALS = ("total", "totals", "grand_total", "sum", "summe")
#: As pandas' decimal mark, this leaves every number with a point or a comma as text.
_NO_MARK = "\x01"


def read_csv(
    path: Path,
    columns: Mapping[str, Any] | None = None,
    episode: str | Sequence[str] | None = None,
    order: str | Sequence[str] | None = None,
    action_labels: Mapping[Any, float] | None = None,
    decimal: str | None = None,
    date_format: str | None = None,
    separator: str | None = None,
    encoding: str | None = None,
) -> dict[str, Any]:
    """The arguments of ``Transitions.from_arrays``. The options are those of ``Transitions.from_dataframe``, and:

    :param separator: One character. By default, whichever of comma, semicolon, tab, bar and space fits the header.
    :param encoding: By default, what a byte-order mark says, else UTF-8, else Windows-1252.
    """
    check_option("decimal", decimal, (".", ",", None))
    if separator is not None and not (isinstance(separator, str) and len(separator) == 1):
        raise ValueError(f"separator must be one character, not {separator!r}")
    text = _decode(path.read_bytes(), encoding)
    if not text or text.isspace():
        raise ValueError("the file is empty")
    lines = text.split("\n", _SAMPLE_LINES)[:_SAMPLE_LINES]
    separator, start = _find_header(lines, separator or _SEPARATORS, {*map(loose, flattened(columns))})
    rows = _split(lines[start:], separator)
    header = next(rows)
    n_skipped = start + rows.line_num
    layout = find_layout(header, columns, episode, order)
    if n_skipped < len(lines) and not any(map(_NUMBER.match, _cells(lines[n_skipped], separator))):
        n_skipped += 1  # A row of units.
    sample = [_cells(line, separator) for line in lines[n_skipped:]]
    decimal = decimal or decimal_mark(row[at] for row in sample for at in layout.values if at < len(row))

    last = _cells(text[text.rfind("\n") + 1 :], separator)
    if any(last) and len(last) <= max(layout.values) and not last[0].startswith("#"):
        line = text.count("\n") + 1
        raise ValueError(f"line {line} stops after {len(last)} of {len(header)} cells; the file is cut short")
    try:
        frame = pd.read_csv(
            io.BytesIO("".join(text.split("\n", n_skipped)[n_skipped:]).encode()),
            sep=separator,
            # Spare columns catch the cells of a row that is longer than the header.
            names=range(max([len(header), *map(len, sample)]) + 1),
            header=None,
            dtype=dict.fromkeys(layout.episode, str),
            decimal=decimal or (_NO_MARK if separator == ";" else "."),
            # "None" and "NA" may be an action's label or a machine's name.
            keep_default_na=False,
            na_values=[""],
            skipinitialspace=True,
            skip_blank_lines=False,
            low_memory=False,
        )
    except pd.errors.ParserError as error:
        raise ValueError(f"a row is malformed; counting from below the header, {str(error).strip()}") from None
    origin = Origin(rows=np.arange(len(frame)) + n_skipped + 1, in_lines=True)
    is_step = _steps(frame, len(header), origin)
    return read_table(frame[is_step], layout, origin.take(np.flatnonzero(is_step)), action_labels, decimal, date_format)


def _decode(data: bytes, encoding: str | None) -> str:
    try:
        text = data.decode(encoding) if encoding else decode(data)
    except (UnicodeDecodeError, LookupError) as error:
        raise ValueError(f"the file cannot be read as {encoding}: {error}") from None
    if "\0" in text:
        raise ValueError("the file holds zero bytes, so it is damaged or is not text")
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


def _split(lines: list[str], separator: str) -> Any:
    return csv.reader((f"{line}\n" for line in lines), delimiter=separator, skipinitialspace=True)


def _cells(line: str, separator: str) -> list[str]:
    try:
        return next(_split([line], separator))
    except csv.Error:
        return []


def _find_header(lines: list[str], separators: str, mapped: set[str]) -> tuple[str, int]:
    """The separator and the line that give the most known names: a title or notes may stand above the header."""

    def fit(candidate: tuple[str, int]) -> tuple[int, int]:
        separator, index = candidate
        cells = _cells(lines[index], separator)
        known = sum(loose(cell) in mapped or parse_name(cell) is not None for cell in cells)
        below = next((line for line in lines[index + 1 :] if line.strip()), lines[index])
        # Spaces split a title into words too, so they count only where the next line has as many.
        if separator == " " and len(separators) > 1 and len(_cells(below.strip(), " ")) != sum(map(bool, cells)):
            return -1, 0
        return known, len(cells) * (separator != " ")

    indices = range(min(len(lines), _HEADER_WITHIN))
    return max(((separator, index) for separator in separators for index in indices), key=fit)


def _steps(frame: pd.DataFrame, width: int, origin: Origin) -> np.ndarray:
    """Which rows are neither comments nor a closing total. One with more cells than the header is refused."""
    is_step = np.ones(len(frame), bool)
    if frame[0].dtype.kind == "O":
        # A machine may be named "#1", but then its row has other cells.
        alone = np.flatnonzero(frame.iloc[:, 1:width].isna().all(axis=1))
        is_step[alone] = [not str(cell).startswith("#") for cell in frame[0].iloc[alone]]
        if (last := frame[0].last_valid_index()) is not None and loose(frame[0][last]) in _TOTALS:
            is_step[last] = False
    too_long = frame.iloc[:, width:].notna().any(axis=1).to_numpy()
    if too_long.any():
        raise ValueError(
            f"{origin.at('the row', int(too_long.argmax()))} has more cells than the header's {width}; "
            "a cell that holds the separator, as a decimal comma may, needs quotes"
        )
    return is_step
