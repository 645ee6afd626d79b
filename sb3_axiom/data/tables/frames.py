"""A DataFrame with one row a step."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from sb3_axiom.data.account import Account
from sb3_axiom.data.fields import Origin
from sb3_axiom.data.tables.cells import NUMERIC
from sb3_axiom.data.tables.columns import find_layout
from sb3_axiom.data.tables.rows import read_table
from sb3_axiom.data.tables.sieve import TAIL, find_steps


def read_frame(
    frame: pd.DataFrame, columns: Mapping[str, Any] | None, episode: Any, order: Any, **options: Any
) -> dict[str, Any]:
    """The arguments of ``Transitions.from_arrays``, from those of ``Transitions.from_dataframe``."""
    if levels := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(levels)
    layout, account = find_layout(list(frame.columns), columns, episode, order), Account()
    if not levels and not frame.index.equals(pd.RangeIndex(len(frame))):
        account.passed_over.append("(the index)")

    rewards = frame.iloc[:, layout.reward]
    is_odd = rewards.isna().to_numpy(bool, copy=True)
    if not is_numeric_dtype(rewards):
        is_odd |= np.array([not NUMERIC.match(str(cell)) for cell in rewards], bool)
    is_odd[-TAIL:] = True
    rows = np.flatnonzero(is_odd).tolist()
    cells = frame.iloc[rows].astype(object).to_numpy()
    odd = {row: list(map(str, texts)) for row, texts in zip(rows, np.where(pd.isna(cells), "", cells), strict=True)}
    steps = find_steps(odd, len(frame), layout, Origin(), account)
    return read_table(frame.iloc[steps], layout, Origin(rows=steps), **options, account=account)
