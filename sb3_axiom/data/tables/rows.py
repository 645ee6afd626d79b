"""A table with one row a step, as the arrays of a log."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from sb3_axiom.data.account import Account, listed
from sb3_axiom.data.episodes import breaks, count_ends, split_dones, with_successors
from sb3_axiom.data.fields import Origin, apply, as_flags, named, take
from sb3_axiom.data.filling import fill_in
from sb3_axiom.data.tables.columns import FLAGS, Layout, follows
from sb3_axiom.data.tables.grouping import find_episodes
from sb3_axiom.data.tables.order import Order
from sb3_axiom.data.tables.values import Table
from sb3_axiom.data.tables.words import describe_columns, find_words

_SAY_ENDS = (
    "name a column that flags the ends with columns={'terminations': ...}, or say what an unflagged end is with "
    "ends='terminated' or ends='truncated'"
)
_SAY_LAST = "where the episode did terminate, flag it or pass ends='terminated'; where not, pass ends='truncated'"


def read_table(
    table: Table,
    account: Account,
    action_labels: Mapping[Any, float] | None,
    date_format: str | None,
    ends: str | None,
    max_gap: Any,
    categories: Any,
    fill_blanks: bool,
) -> dict[str, Any]:
    """The arguments of ``Transitions.from_arrays``, with each episode's rows adjacent and in order."""
    layout, origin = table.layout, table.origin
    if date_format is not None and not layout.order:
        raise ValueError("date_format is given, but no column orders the rows; name one with order=")
    _note_columns(table, account)
    table.words = find_words(table, layout.positions(categories), action_labels is not None, fill_blanks)
    fields = _with_flags(table.fields(action_labels), origin, account)
    codebook = describe_columns(table, fields, action_labels)

    flagged = fields["terminations"] | fields["truncations"]
    episodes = find_episodes(table, flagged, account)
    order = Order(table, episodes, flagged, date_format)
    order.note_moves(account)
    fields = {name: take(values, order.rows) for name, values in fields.items()}
    origin = origin.take(order.rows)
    gaps = np.zeros(len(episodes), bool) if max_gap is None else order.cuts(max_gap)
    if max_gap is None and "next_observations" not in fields:
        order.note_gaps(account)
    if isinstance(max_gap, str) and max_gap == "auto":
        account.note("gap", "cut episodes at gaps in the clock", origin.take(np.flatnonzero(gaps)))
    _end_episodes(fields, np.diff(episodes[order.rows], append=-1) != 0, gaps, ends, layout, account)

    if "next_observations" in fields:
        fields["origin"] = origin
    else:
        fields = with_successors(fields, origin, account, None if ends else _SAY_LAST)
    if codebook is not None and (fill_blanks or table.words):
        return {**fill_in(fields, codebook, account), "account": account}
    _note_blanks(fields, account, can_fill=codebook is not None)
    return {**fields, "account": account, "codebook": codebook}


def _note_columns(table: Table, account: Account) -> None:
    layout = table.layout
    roles = {**layout.fields, "episode": layout.episode, "order": layout.order}
    account.columns = {role: names for role, columns in roles.items() if (names := layout.names(columns))}
    others = sorted({*range(len(layout.header))} - {*layout.used})
    # A separator at the end of each line makes a column with no name and no cells.
    account.passed_over += layout.names(
        [at for at in others if str(layout.header[at]).strip() or table.frame.iloc[:, at].notna().any()]
    )
    if table.decimal:
        account.format["decimal"] = table.decimal
    unused = [name for name in account.passed_over if follows(name)]
    if unused and "next_observations" not in {*layout.fields, *layout.named}:
        what = f"passed over {listed(unused)}, and took each next observation from the following row"
        account.note("columns", what, advice="list its columns, or none, with columns={'next_observations': [...]}")


def _with_flags(fields: dict[str, Any], origin: Origin, account: Account) -> dict[str, Any]:
    """``fields`` with both flags as booleans, and with 0 for a blank flag or ``info`` value."""
    for name in (*FLAGS, "infos"):
        if name in fields:
            account.note("blank", f"read blank {name} as 0", origin.take(_blank_rows(fields[name])))
            fields[name] = apply(lambda values: np.where(np.isnan(values), 0.0, values), fields[name])
    fields = split_dones(fields, origin)
    for name in ("terminations", "truncations"):
        fields[name] = as_flags(name, fields.get(name, np.zeros(len(fields["rewards"]))), origin)
    return fields


def _end_episodes(
    fields: dict[str, Any], last: np.ndarray, gaps: np.ndarray, ends: str | None, layout: Layout, account: Account
) -> None:
    """Flag the ends that the table does not: each episode's ``last`` row, and the rows before ``gaps``."""
    account.ends = count_ends(fields, episode=last & bool(layout.episode or layout.file), gap=gaps)
    if ends == "terminated":
        if "next_observations" in fields:
            last = last | breaks(fields["observations"], fields["next_observations"])
        fields["terminations"] |= last & ~gaps & ~fields["truncations"]
    fields["truncations"] |= (last | gaps) & ~fields["terminations"]
    if ends is None and not layout.fields.keys() & {*FLAGS}:
        if sum(account.ends.values()) == 1:
            what = "no column marks an episode's end, so the whole table is read as one episode"
            account.note("ends", what, advice=f"name the machine's column with episode=, {_SAY_ENDS}")
        else:
            account.note(
                "ends", "no column says how an episode ends, so each end is read as a time limit", advice=_SAY_ENDS
            )


def _blank_rows(field: Any) -> np.ndarray:
    blank = [np.isnan(values).reshape(len(values), -1).any(axis=1) for values in named("", field).values()]
    return np.flatnonzero(np.any(blank, axis=0))


def _note_blanks(fields: dict[str, Any], account: Account, can_fill: bool) -> None:
    # In a hybrid action, the parameters of the choices not taken may be blank.
    is_one_action = not isinstance(fields["actions"], dict) and fields["actions"].ndim == 1
    fix = "pass fill_blanks=True" if can_fill else "give each number a column of its own, as fill_blanks=True needs"
    for name in ("observations", "actions", "rewards", "next_observations"):
        advice = f"a model refuses them, so fill them in, or {fix}" if name != "actions" or is_one_action else None
        account.note("blank", f"some {name} are blank", fields["origin"].take(_blank_rows(fields[name])), advice)
