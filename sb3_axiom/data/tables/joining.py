"""Several tables as one, although each may have its own order of columns, decimal mark and form of dates."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pandas as pd

from sb3_axiom.data.account import Account
from sb3_axiom.data.fields import Origin, joined_context, loose
from sb3_axiom.data.tables.categories import are_words
from sb3_axiom.data.tables.values import Table, units_in
from sb3_axiom.runtime.spaces.cells import NUMERIC, VECTOR, is_readable


def join(tables: dict[str, Table]) -> Table:
    """One table with the rows of all, by their files' names. Episodes run on from file to file if dates order them."""
    (first_name, first), account = next(iter(tables.items())), Account()
    for name, table in tables.items():
        wanted, given = (sorted(map(loose, x.layout.names(x.layout.used))) for x in (first, table))
        if wanted != given:
            raise ValueError(f"the columns differ: {first_name} has {wanted!s:.400}, {name} {given!s:.400}")
        table.origin = replace(table.origin, files=np.full(table.n_rows, Origin(name, None, table.origin.in_lines)))
        account.passed_over = list(dict.fromkeys(account.passed_over + table.account.passed_over))
        account.format |= {f"{key} of {name}": value for key, value in table.account.format.items()}
        account.notes += [replace(note, text=f"in {name}, {note.text}") for note in table.account.notes]

    places = [{loose(x.layout.header[at]): (x, at) for at in x.columns} for x in tables.values()]
    columns = {places[0][key][1]: _joined([x[key] for x in places]) for key in set(places[0]).intersection(*places)}
    rows, files = (np.concatenate([getattr(x.origin, name) for x in tables.values()]) for name in ("rows", "files"))
    context = joined_context([x.origin for x in tables.values()], [x.n_rows for x in tables.values()])
    joined = Table(columns, first.layout, Origin(rows=rows, files=files, context=context), account, first.options)
    joined.decimal, numbers = first.decimal, np.repeat(np.arange(len(tables)), [x.n_rows for x in tables.values()])
    if _run_on(joined, numbers):
        account.note("joined", "joined each episode across the files, by its dates")
    else:
        account.note("joined", "kept the episodes of each file apart from the others'")
        joined.files = numbers
    return joined


def _joined(parts: list[tuple[Table, int]]) -> pd.Series:
    """One column of each table, in a form that no longer depends on the file."""
    table, at = parts[0]
    if at in table.layout.values:
        firsts = [cell for x, own in parts for cell in x.columns[own].dropna()[:1] if NUMERIC.match(str(cell))]
        units_in([*filter(is_readable, map(str, firsts))], f"across the files, column {table.layout.header[at]!r}")
        return pd.concat([_plain(*part) for part in parts], ignore_index=True)
    readings = [x.times(own) for x, own in parts] if at in table.layout.order else []
    if readings and all(len(each) == 1 and each[0].dtype.kind == readings[0][0].dtype.kind for each in readings):
        return pd.Series(np.concatenate([each[0] for each in readings]))
    # As text, 7 in one file is "7" in another, and one file's dates may settle the form of the others'.
    return pd.concat([x.columns[own].astype("string").str.removesuffix(".0") for x, own in parts], ignore_index=True)


def _plain(table: Table, at: int) -> pd.Series:
    known = table.columns[at].dropna()
    is_number = any(isinstance(cell, str) and NUMERIC.match(cell) and not VECTOR.match(cell) for cell in known[:1])
    is_label = at in table.layout.positions(table.options.categories) or (table.labels and at in table.layout.actions)
    return pd.Series(table.read(at)) if is_number and not is_label and not are_words(known) else table.columns[at]


def _run_on(table: Table, files: np.ndarray) -> bool:
    """Step numbers start again in each file. With no name for a machine, files of the same days are two machines."""
    if not table.layout.order or (times := table.times(table.layout.order[0])[0]).dtype.kind != "M":
        return False
    spans = sorted(pd.Series(times).groupby(files).agg(["min", "max"]).itertuples(index=False))
    return bool(table.layout.episode) or all(earlier[1] < later[0] for earlier, later in pairwise(spans))
