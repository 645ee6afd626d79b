"""A table with one row a step, as the arrays of a log."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np

from sb3_axiom.data.account import Account, listed
from sb3_axiom.data.episodes import boundaries, breaks, count_ends, note_unclear_flags, with_flags, with_successors
from sb3_axiom.data.fields import CLOCK, END_MARKS, FLAGS, MACHINE, PROBABILITY_KEY, Context, Origin, apply, named, take
from sb3_axiom.data.filling import fill_in
from sb3_axiom.data.tables.categories import describe_columns, find_words
from sb3_axiom.data.tables.columns import flattened, follows
from sb3_axiom.data.tables.grouping import find_episodes
from sb3_axiom.data.tables.order import Order
from sb3_axiom.data.tables.values import Table
from sb3_axiom.spaces import MASK_KEY, by_name

_SAY_ENDS = (
    "name a column that flags the ends with columns={'terminations': ...}, or say what an unflagged end is with "
    "ends='terminated' or ends='truncated'"
)
_SAY_LAST = "where the episode did terminate, flag it or pass ends='terminated'; where not, pass ends='truncated'"


def to_steps(table: Table) -> dict[str, Any]:
    """The arguments of ``Transitions.from_arrays``, with each episode's rows adjacent and in order."""
    layout, account, options = table.layout, table.account, table.options
    if options.date_format is not None and not layout.order:
        raise ValueError("date_format is given, but no column orders the rows; name one with order=")
    if table.labels and len(layout.actions) > 1 and not any(map(table.is_text, layout.actions)):
        warnings.warn("action_labels has no effect on several action columns that all hold numbers", stacklevel=2)
    table.words = find_words(table)
    fields = {name: table.read(columns) for name, columns in layout.fields.items()}
    for name in (name for name in (*END_MARKS, "infos") if name in fields):
        account.note("blank", f"read blank {name} as 0", table.origin.take(_blank_rows(fields[name])))
        fields[name] = apply(lambda values: np.where(np.isnan(values), 0.0, values), fields[name])
    if "probabilities" in fields:
        fields["infos"] = fields.get("infos", {}) | {
            PROBABILITY_KEY: _probabilities(fields.pop("probabilities"), table)
        }
    fields = with_flags(fields, table.origin)
    fields["terminations"] |= options.one_step
    codebook = describe_columns(table, fields)

    flagged = fields["terminations"] | fields["truncations"] | boundaries(fields) * (not layout.episode)
    episodes = find_episodes(table, flagged)
    order = Order(table, episodes, flagged)
    _note_columns(table, order.columns)
    fields, origin = (
        {name: take(x, order.rows) for name, x in fields.items()},
        _with_context(table, order).take(order.rows),
    )
    _end_episodes(fields, (np.diff(episodes[order.rows], append=-1) != 0) | boundaries(fields), order, table)
    if options.keep_last and "next_observations" not in fields:
        fields["truncations"][:-1] |= _is_outage(fields["observations"])[1:] & ~fields["terminations"][:-1]
    fields = with_successors(fields, origin, account, None if options.ends else _SAY_LAST, options.keep_last)
    if codebook is not None and (options.fill_blanks or table.words):
        return {**fill_in(fields, codebook, account), "account": account}
    _note_blanks(fields, account, can_fill=codebook is not None)
    return {**fields, "account": account, "codebook": codebook}


def _probabilities(values: np.ndarray, table: Table) -> np.ndarray:
    if np.size(values) != table.n_rows:
        raise ValueError("probabilities takes one column: the chance of the action that was taken")
    values, column = np.ravel(values), next(flattened(table.layout.fields["probabilities"]))
    advice = "give the chance that the row's own action had, as a fraction"
    table.refuse((values <= 0) | (values > 1), column, f"is no probability above 0; {advice}")
    table.account.note("blank", "some probabilities are blank", table.origin.take(np.flatnonzero(np.isnan(values))))
    return np.nan_to_num(values)


def _with_context(table: Table, order: Order) -> Origin:
    """The table's origin, with each row's time and machine among its cells."""
    assert table.origin.context is not None
    cells = table.origin.context.frame().drop(columns=order.names, errors="ignore")
    if order.columns:
        cells[CLOCK] = order.readings[0][0]
    if table.layout.episode:
        first, *others = (table.columns[at] for at in table.layout.episode)
        cells[MACHINE] = first.astype(str).str.cat([x.astype(str) for x in others], sep=", ") if others else first
    return replace(table.origin, context=Context(cells, np.arange(table.n_rows)))


def _is_outage(observations: Any) -> np.ndarray:
    leaves = [values.reshape(len(values), -1) for key, values in by_name(observations).items() if key != MASK_KEY]
    return np.isnan(readings := np.hstack(leaves)).all(axis=1) & (readings.shape[1] > 1)


def _note_columns(table: Table, order: list[int]) -> None:
    layout, account = table.layout, table.account
    roles = {**layout.fields, "episode": layout.episode, "order": order}
    account.columns = {role: names for role, columns in roles.items() if (names := layout.names(columns))}
    account.passed_over = [name for name in account.passed_over if name not in layout.names(order)]
    if "terminations" not in layout.named:
        note_unclear_flags(account)
    if table.decimal:
        account.format["decimal"] = table.decimal
    unused = [name for name in account.passed_over if follows(name)]
    if unused and "next_observations" not in {*layout.fields, *layout.named}:
        what = f"passed over {listed(unused)}, and took each next observation from the following row"
        account.note("columns", what, advice="list its columns, or none, with columns={'next_observations': [...]}")


def _end_episodes(fields: dict[str, Any], last: np.ndarray, order: Order, table: Table) -> None:
    """Flag the ends that the table does not: each episode's ``last`` row, and the rows before gaps."""
    account, options, gaps = table.account, table.options, order.cuts(table.options.max_gap)
    account.ends = count_ends(fields, episode=last & (bool(table.layout.episode) or last[:-1].any()), gap=gaps)
    if options.ends == "terminated":
        if "next_observations" in fields:
            last = last | breaks(fields["observations"], fields["next_observations"])
        fields["terminations"] |= last & ~gaps & ~fields["truncations"]
    fields["truncations"] |= (last | gaps) & ~fields["terminations"]
    if options.ends is None and not options.one_step and not table.layout.fields.keys() & {*FLAGS, "not_dones"}:
        what, advice = "no column says how an episode ends, so each end is read as a time limit", _SAY_ENDS
        if sum(account.ends.values()) == 1:
            what = "no column marks an episode's end, so the whole table is read as one episode"
            advice = f"name the machine's column with episode=, {_SAY_ENDS}"
        account.note("ends", what, advice=advice)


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
