"""Dates written as text, as NumPy dates."""

import re
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

_TIME_OF_DAY = re.compile(r"\d\d?:\d\d(:\d\d([.,]\d+)?)?( ?[ap]m)?", re.IGNORECASE)
_ENDING_TIME = re.compile(r" \d\d?:\d\d(:\d\d)?$")
_STANDARD = re.compile(r"\d{4}-\d\d-\d\dT")


def parse_dates(cells: pd.Series, date_format: str | None, where: Callable[[int], str]) -> list[np.ndarray]:
    """Each reading that fits every cell: two where the dates may be day first or month first.

    Times with no date are given as the time since midnight.

    :param where: Names a row, for the error.
    """
    texts = pd.Index(cells).astype(str).str.strip()
    is_bare = ~texts.str.contains(":", regex=False)
    if is_bare.any() and (time := _ENDING_TIME.search(texts[is_bare.argmin()])):  # Spreadsheets leave midnight out.
        texts = texts.where(~is_bare, texts + re.sub(r"\d", "0", time[0]))
    attempts: list[dict[str, Any]] = [{"dayfirst": False}, {"dayfirst": True}]
    is_time = date_format is None and _TIME_OF_DAY.fullmatch(texts[0])
    if is_time:
        texts, attempts = "2000-01-01 " + texts, [{"format": "mixed"}]
    elif date_format is not None:
        # A workbook's own dates come in the standard form, whatever the format of a text file beside it.
        is_standard = _STANDARD.match(texts[0]) and pd.isna(
            pd.to_datetime(texts[0], format=date_format, errors="coerce")
        )
        attempts = [{"format": "ISO8601" if is_standard else date_format}]
    elif pd.notna(pd.to_datetime(texts[0], format="ISO8601", errors="coerce")):
        attempts = [{"format": "ISO8601"}]
    elif texts[0][:4].isdigit():
        attempts = [{"yearfirst": True}]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # pandas' advice to give a format.
        readings = [pd.to_datetime(texts, errors="coerce", utc=True, **attempt) for attempt in attempts]
    if whole := [dates.tz_localize(None).to_numpy() for dates in readings if not dates.hasnans]:
        return [whole[0] - np.datetime64("2000-01-01")] if is_time else whole
    failed = max(int(dates.isna().argmax()) for dates in readings)
    raise ValueError(
        f"{where(failed)}: {str(cells.iloc[failed])!r:.80} is neither a number nor a date in "
        f"{repr(date_format) if date_format else 'the form of the first'}; give date_format, or keep the table's "
        "order with order=[]"
    )
