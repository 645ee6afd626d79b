"""Which rows of a table belong to one episode or machine."""

import re

import numpy as np
import pandas as pd

from sb3_axiom.data.account import Account
from sb3_axiom.data.tables.values import Table

# "NA" and "None" may be names.
_NO_NAME = ("", "nan", "n/a", "#n/a", "null")


def find_episodes(table: Table, ends: np.ndarray, account: Account) -> np.ndarray:
    """A number for each row's episode, counted in order of first appearance.

    :param ends: Whether a flag on each row ends an episode.
    """
    layout = table.layout
    episodes = np.zeros(len(table.frame), np.int64)
    if layout.file is not None:
        episodes = table.frame.iloc[:, layout.file].to_numpy(np.int64)
    for column in layout.episode:
        codes, distinct = pd.factorize(table.frame.iloc[:, column])
        names = distinct.astype(str).str.normalize("NFKC").str.strip()
        table.refuse_blanks((codes < 0) | np.append(names.str.lower().isin(_NO_NAME), False)[codes], column, "episode")
        stripped, names = pd.factorize(names)
        codes = stripped[codes]
        _check_spelling(table, column, names.tolist(), codes, account)
        episodes = pd.factorize(episodes * len(names) + codes)[0]

    rows = np.argsort(episodes, kind="stable")
    returns = rows[1:][(np.diff(episodes[rows]) == 0) & (np.diff(rows) > 1) & ~ends[rows[:-1]]]
    # Machines that take turns are plainly interleaved. A name that comes back after a block of others may be a new run.
    if len(returns) and not layout.order and "order" not in layout.named and (np.diff(episodes) == 0).mean() >= 0.5:
        what = f"{table.at(layout.episode[0], returns.min())} comes back to an episode that no flag has ended"
        advice = (
            "if that is a new run, give it its own name or flag the end of the old one; if it goes on, pass order=[]"
        )
        _doubt(table, account, what, advice)
    account.note("moved", "put interleaved rows with the others of their episode", table.origin.take(returns))
    return episodes


def _doubt(table: Table, account: Account, what: str, advice: str) -> None:
    """A warning where the user has named the episode's columns, and a refusal where only their names chose them."""
    if "episode" not in table.layout.named:
        raise ValueError(f"{what}; {advice}")
    account.note("joined", what, advice=advice)


def _check_spelling(table: Table, column: int, names: list[str], codes: np.ndarray, account: Account) -> None:
    """North and north, or 7, 07 and 7.0, may be one machine or two."""
    seen: dict[str, str] = {}
    for code, name in enumerate(names):
        plain = "".join(name.casefold().split()).rstrip(".")
        other = seen.setdefault(re.sub(r"^0+(?=\d)|\.0+$", "", plain), name)
        if other != name:
            what = f"{table.at(column, int(np.argmax(codes == code)))} has {name!r}, and an earlier row has {other!r}"
            apart = f"to read them as two, pass episode={table.layout.names(table.layout.episode)}"
            if "episode" in table.layout.named:
                apart = "they are read as two"
            _doubt(table, account, what, f"spell them alike if they are one; {apart}")
            return
