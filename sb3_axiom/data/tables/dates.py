"""Dates written as text, as numbers that sort in their order."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd


def parse_dates(cells: pd.Series, date_format: str | None, where: Callable[[int], str]) -> list[np.ndarray]:
    """Each reading that fits every cell: two where the dates may be day first or month first.

    :param where: Names a row, for the error.
    """
    texts = pd.Index(cells).astype(str).str.strip()
    attempts: list[dict[str, Any]] = [{"dayfirst": False}, {"dayfirst": True}]
    if date_format is not None:
        attempts = [{"format": date_format}]
    elif pd.notna(pd.to_datetime(texts[0], format="ISO8601", errors="coerce")):
        attempts = [{"format": "ISO8601"}]
    elif texts[0][:4].isdigit():
        attempts = [{"yearfirst": True}]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # pandas' advice to give a format.
        readings = [pd.to_datetime(texts, errors="coerce", utc=True, **attempt) for attempt in attempts]
    if whole := [dates.to_numpy(np.int64) for dates in readings if not dates.hasnans]:
        return whole
    failed = max(int(dates.isna().argmax()) for dates in readings)
    raise ValueError(
        f"{where(failed)}: {texts[failed]!r:.80} is neither a number nor a date in "
        f"{repr(date_format) if date_format else 'the form of the first'}; give date_format, or change order="
    )
