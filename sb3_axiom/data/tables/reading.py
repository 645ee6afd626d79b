"""The way in for tables: files of any kind and DataFrames, one or several."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from sb3_axiom.checks import check_flag, check_option
from sb3_axiom.data.account import Account
from sb3_axiom.data.fields import loose
from sb3_axiom.data.tables.columns import Layout, find_layout, flattened
from sb3_axiom.data.tables.containers import parquet_frame, sheet_texts, unpacked
from sb3_axiom.data.tables.csv_file import read_csv, text_of
from sb3_axiom.data.tables.frames import read_frame
from sb3_axiom.data.tables.header import find_header, split
from sb3_axiom.data.tables.joining import join
from sb3_axiom.data.tables.kinds import kind_of
from sb3_axiom.data.tables.rows import read_table
from sb3_axiom.data.tables.values import Table


def read_tables(
    sources: Sequence[Any],
    columns: Mapping[str, Any] | None = None,
    episode: str | Sequence[str] | None = None,
    order: str | Sequence[str] | None = None,
    action_labels: Mapping[Any, float] | None = None,
    decimal: str | None = None,
    date_format: str | None = None,
    separator: str | None = None,
    encoding: str | None = None,
    header: bool = True,
    ends: str | None = None,
    max_gap: Any = None,
    categories: str | Sequence[str] | None = None,
    fill_blanks: bool = False,
    sheet: str | None = None,
) -> dict[str, Any]:
    """The arguments of ``Transitions.from_arrays``. The options are those of ``Transitions.from_dataframe``, and:

    :param separator: One character. By default, whichever of comma, semicolon, tab, bar and space fits the header.
    :param encoding: By default UTF-8, UTF-16 or UTF-32, else Windows-1252.
    :param header: If False, the columns are named by their positions, from 0.
    :param sheet: The name of a workbook's sheet. By default, the only one that has the columns.
    """
    check_option("decimal", decimal, (".", ",", None))
    check_option("ends", ends, ("terminated", "truncated", None))
    check_flag("header", header)
    check_flag("fill_blanks", fill_blanks)
    if separator is not None and not (isinstance(separator, str) and len(separator) == 1):
        raise ValueError(f"separator must be one character, not {separator!r}")
    kinds = ["frame" if isinstance(x, pd.DataFrame) else kind_of(Path(x).expanduser()) for x in sources]
    _refuse_unused(set(kinds), separator=separator, encoding=encoding, sheet=sheet, header=None if header else False)
    mapped = {*map(loose, flattened([columns, episode, order]))} if header else set()

    def find(names: list[Any]) -> Layout:
        return replace(find_layout(names, columns, episode, order), has_outages=fill_blanks)

    def read(source: Any, kind: Any) -> tuple[Table, Account]:
        if kind == "frame":
            return read_frame(source, find, decimal)
        path = Path(source).expanduser()
        if kind == "parquet":
            return read_frame(parquet_frame(path), find, decimal)
        if kind == "excel":
            texts = sheet_texts(path, sheet)
            name = _sheet_with_columns(texts, find, mapped)
            table, account = read_csv(texts.pop(name), find, mapped, ",", header, decimal, date_format)
            if texts:
                account.note("skipped", f"skipped the sheets that lack the columns: {', '.join(texts)}")
            return table, replace(account, format={"sheet": name})
        text = text_of(path.read_bytes() if kind == "text" else unpacked(path, kind), encoding)
        return read_csv(text, find, mapped, separator, header, decimal, date_format)

    if len(sources) == 1:
        table, account = read(sources[0], kinds[0])
    else:
        parts = {}
        for at, (source, kind) in enumerate(zip(sources, kinds, strict=True)):
            name = f"table {at}" if kind == "frame" else os.fspath(source)
            if name in parts:
                raise ValueError(f"{name} is given twice")
            try:
                parts[name] = read(source, kind)
            except ValueError as error:
                raise ValueError(f"in {name}, {error}") from error.__cause__
        table, account = join(parts, date_format)
    return read_table(table, account, action_labels, date_format, ends, max_gap, categories, fill_blanks)


def _sheet_with_columns(texts: dict[str, str], find: Callable[[list[Any]], Layout], mapped: set[str]) -> str:
    names = []
    for name, text in texts.items():
        lines = text.removesuffix("\n").split("\n")
        with suppress(ValueError):
            find(next(split([lines[find_header(lines, ",", mapped)[1]]], ",")))
            names.append(name)
    if len(names or texts) > 1:
        which = f"the sheets {names} all have" if names else f"none of the sheets {list(texts)} has"
        raise ValueError(f"{which} the columns; choose one with sheet=")
    return next(iter(names or texts))


def _refuse_unused(kinds: set[Any], **options: Any) -> None:
    has_text, has_sheet = bool(kinds - {"frame", "parquet", "excel"}), "excel" in kinds
    applies = {"separator": has_text, "encoding": has_text, "sheet": has_sheet, "header": has_text or has_sheet}
    for name, value in options.items():
        if value is not None and not applies[name]:
            raise ValueError(f"{name}={value!r} does not apply to this kind of file; leave it out")
