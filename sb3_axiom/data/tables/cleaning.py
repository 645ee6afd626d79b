"""Keeping the rows that hold steps, and not blanks, comments, repeated headers, units or totals."""

import re
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from itertools import filterfalse

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from sb3_axiom.data.fields import Context, loose
from sb3_axiom.data.tables.columns import Layout, flattened
from sb3_axiom.data.tables.dates import DATED
from sb3_axiom.data.tables.options import TableOptions
from sb3_axiom.data.tables.rows import Rows
from sb3_axiom.data.tables.values import Table
from sb3_axiom.runtime.spaces.cells import NUMERIC, is_value

#: How many of a table's last rows may be a footer.
_TAIL = 15
#: How many subtotals, or steps, above a row it is held against.
_NEAR = 200
_SUMMARY = (
    r"(?i)\W*((.*\W)?((sub)?totals?|average)|totale|sum|summe|somme|suma|gesamt\S*|ergebnis|avg|mean|median|mittelwert|"
    r"durchschnitt|moyenne|promedio|(min|max)(imum)?|count|std\W*(dev)?|合计|合計|平均|итого)(\W*| \(.*| of .*)$"
)
_STEP, _EMPTY, _BLANK, _COMMENT, _HEADER, _TEXT, _TOTAL = range(7)
_SKIPPED = {
    _EMPTY: "empty lines",
    _BLANK: "rows of blank cells",
    _COMMENT: "comments",
    _HEADER: "repeated headers",
    _TEXT: "units, or other text before or after the steps",
    _TOTAL: "totals and averages",
}
#: The cells of some rows as text, by the row's position.
Cells = dict[int, list[str]]


def keep_steps(rows: Rows, options: TableOptions) -> Table:
    """The other rows go into the account, or are refused where skipping them would join two steps."""
    frame, origin, account, _ = rows
    layout = Layout(list(frame.columns), options)
    odd, kinds = _suspects(rows, layout), np.full(len(frame), _STEP)
    kinds[list(odd)] = [_kind(cells, layout, origin.at("the row", row)) for row, cells in odd.items()]
    labels = _settle_totals(kinds, odd, layout, frame.iloc[:, (*layout.episode, 0)[0]])
    _settle_text(kinds, odd, layout, rows, options.fill_blanks)
    if not len(steps := np.flatnonzero(kinds == _STEP)):
        raise ValueError("the log is empty: it has no steps")
    if rows.widths is not None:
        _check_widths(rows, steps, layout)
    others = sorted({*range(len(layout.header))} - {*layout.used})
    account.passed_over += layout.names([at for at in others if str(layout.header[at]).strip()])
    spare = {
        loose(layout.header[at]): at for at in others if at not in layout.outcomes and str(layout.header[at]).strip()
    }
    cells = frame.iloc[:, list(spare.values())].set_axis(layout.names(list(spare.values())), axis=1)
    origin = replace(origin, context=Context(cells, np.arange(len(frame))))
    dated = [at for at in others if options.order is None and DATED.search(f"{frame.iat[steps[0], at]!s:.50}")]

    def table_of(steps: np.ndarray) -> Table:
        kept = [x for _, x in (frame if len(steps) == len(frame) else frame.iloc[steps]).reset_index(drop=True).items()]
        return Table({at: kept[at] for at in (*layout.used, *dated)}, layout, origin.take(steps), account, options)

    labels = {int(steps.searchsorted(row)): label for row, label in labels.items() if kinds[row] == _STEP}
    if sums := _find_sums(table := table_of(steps), labels):
        kinds[steps[sums]], table = _TOTAL, table_of(np.delete(steps, sums))
    for kind, name in _SKIPPED.items():
        skipped = np.flatnonzero(kinds == kind)
        inner = skipped[(skipped > steps[0]) & (skipped < steps[-1])].tolist()
        may_be_steps = any(kind == _BLANK or (kind == _COMMENT and is_value(odd[x][layout.reward])) for x in inner)
        advice = "if a step is missing there, flag the row before as truncated; if not, delete them"
        is_doubtful = may_be_steps and not layout.order and not options.one_step  # A clock would show the gap.
        account.note("skipped", f"skipped {name}", origin.take(skipped), advice if is_doubtful else None)
    return table


def _suspects(rows: Rows, layout: Layout) -> Cells:
    """The rows that need a closer look: with no number for a reward, with a remark or a total in front, or last."""

    def matches(cells: pd.Series, pattern: str) -> np.ndarray:
        return cells.astype("string[pyarrow]").str.contains(pattern).to_numpy(bool, na_value=False)

    rewards, first = rows.frame.iloc[:, layout.reward], rows.frame.iloc[:, 0]
    is_odd = rewards.isna().to_numpy(bool, copy=True) if is_numeric_dtype(rewards) else ~matches(rewards, r"^\W*\d")
    is_odd[-_TAIL:] = True
    if any(isinstance(cell, str) for cell in first[:_TAIL]):
        is_odd |= matches(first, r"(?i)^#|total|\bsum\b|summe|average|ergebnis")
    cells = rows.frame[is_odd].to_numpy(object)
    texts = ([str(cell).strip() for cell in row] for row in np.where(pd.isna(cells), "", cells))
    return dict(zip(np.flatnonzero(is_odd).tolist(), texts, strict=True))


def _kind(cells: list[str], layout: Layout, where: str) -> int:
    if not any(cells):
        return _BLANK
    # A machine or an order may be named "#1", and a spreadsheet writes a fault as "#N/A".
    is_name = cells[0][1:].isdigit() or is_value(cells[layout.reward])
    if (cells[0].startswith("# ") and 0 not in layout.episode) or (cells[0].startswith("#") and not is_name):
        return _COMMENT
    if re.match(_SUMMARY, next(filter(None, cells))):
        return _TOTAL
    if any(is_value(cells[at]) for at in layout.values):
        return _STEP
    if all(loose(cells[at]) == loose(layout.header[at]) for at in layout.used):
        return _HEADER
    if len({loose(layout.header[at]) for at in layout.values} & {*map(loose, cells)}) > 1:
        raise ValueError(
            f"{where} is a second header, with other columns or another order than the first; give all parts of the "
            "table the same columns, or load each by itself"
        )
    return _TEXT


def _settle_totals(kinds: np.ndarray, odd: Cells, layout: Layout, groups: pd.Series) -> dict[int, str]:
    """An operator may be called Max, and demand may be "average". Such a word recurs, or stands among steps or categories."""
    labels = {row: next(filter(None, odd[row])) for row in np.flatnonzero(kinds == _TOTAL).tolist()}
    counts, last = Counter(labels.values()), np.flatnonzero(kinds == _STEP).max(initial=-1)
    acting = {row for row, cells in odd.items() if any(cells[at] for at in layout.actions)}
    words = [at for at in layout.values if last in odd and odd[last][at].isalpha()]
    doubted = {row for row, x in labels.items() if row < last or counts[x] > 1 or odd[row].index(x) in words}
    names = {labels[row] for row in doubted & acting}
    kinds[[row for row, label in labels.items() if label in names]] = _STEP
    # In any language, a subtotal's label is the name of the group above it and one more word.
    texts = groups[: 0 if is_numeric_dtype(groups) else None].astype("string[pyarrow]").fillna("")
    longer = np.flatnonzero(np.diff(texts.str.len().to_numpy(int)) > 1) + 1
    pairs = zip(longer.tolist(), texts.iloc[longer].tolist(), texts.iloc[longer - 1].tolist(), strict=True)
    return labels | {
        row: x for row, x, group in pairs if f" {group} " in f" {x} " and x.replace(group, "").strip().isalpha()
    }


def _find_sums(table: Table, labels: dict[int, str]) -> list[int]:
    """The rows that add up or average the steps above them. The last row may, and those with a total's label."""
    layout, last, columns = table.layout, table.n_rows - 1, [np.ones(table.n_rows)]  # These count the rows.
    for at in (layout.reward, *flattened(layout.fields["observations"]), *filterfalse(table.is_text, layout.actions)):
        with suppress(ValueError):  # Words and vectors have no sum.
            columns.append(table.read(at).reshape(table.n_rows))
        rewards = np.nan_to_num(columns[:2][-1], posinf=0, neginf=0)
        if len(columns) < 2 or not (labels or np.isclose(rewards[-1] * np.r_[1, last], rewards[:-1].sum(), 1e-3).any()):
            return []
    filled = np.nan_to_num(numbers := np.column_stack(columns), posinf=0, neginf=0)
    above, starts, skipped, found, names = filled.cumsum(0) - filled, [0 * filled[0]], 0 * filled[0], {}, set()
    for row in (row for row in sorted({*labels, last}) if labels.get(row, row) not in names):
        own, acts = numbers[row, 1:], any(table.columns[at][row : row + 1].notna().any() for at in layout.actions)
        sums = above[row] - skipped - np.array([starts[0], *starts[-_NEAR:]])  # Of the steps since each earlier total.
        is_mean = np.isclose(own * sums[:, :1], sums[:, 1:], 1e-9 if acts else 1e-3)
        fits, counts = np.vstack([np.isclose(own, sums[:, 1:], 1e-3), is_mean]), np.tile(sums[:, 0], 2)
        # A value that steps have too proves nothing, as in a column that is constant or nearly all 0.
        proofs = fits & (own != numbers[max(0, row - _NEAR) : row, 1:]).all(0)
        is_whole = (fits | np.isnan(own)).all(1) & (fits & (own != 0)).any(1) & (counts > 0)
        is_likely, is_sure = proofs[:, 0] & (counts > 3), is_whole & (counts > 2) & ((proofs.sum(1) > 1) | (not acts))
        is_sure |= (is_whole | is_likely) & ("total" in labels.get(row, "").lower()) | (is_likely & (not acts))
        if (is_sure | is_likely | (is_whole & (proofs[:, 0] | (row in labels)))).any():
            starts.append(above[row] - skipped)
            skipped, found[row] = skipped + filled[row], is_sure.any()
        else:
            names.add(labels.get(row, row))  # One row that does not add up shows that its label is a name.
    found = {row: is_sure for row, is_sure in found.items() if labels.get(row, row) not in names}
    doubted = [row for row, is_sure in found.items() if not is_sure and len(found) < 3]  # Three are no chance.
    what, where = (
        "kept rows whose reward is the sum or the mean of those above",
        table.origin.take(np.array(doubted, int)),
    )
    table.account.note("skipped", what, where, "if they are totals, delete them")
    return [row for row in found if row not in doubted]


def _settle_text(kinds: np.ndarray, odd: Cells, layout: Layout, rows: Rows, has_outages: bool) -> None:
    """A row with no values is skipped below a header and at the end. Elsewhere it stands where a step should."""
    widths = np.full(len(kinds), len(layout.header)) if rows.widths is None else rows.widths
    kinds[(kinds == _BLANK) & (widths <= 1)] = _EMPTY
    lines, steps = np.flatnonzero(np.isin(kinds, (_STEP, _TEXT, _HEADER))), np.flatnonzero(kinds == _STEP)
    first, last = steps[[0, -1]] if len(steps) else (0, len(kinds))
    for index in np.flatnonzero(kinds[lines] == _TEXT):
        row = lines[index]
        filled, is_bare = list(filter(None, odd[row])), not any(odd[row][at] for at in layout.values)
        is_units = (index == 0 or kinds[lines[index - 1]] == _HEADER) and not NUMERIC.match(filled[0])
        is_remark = (len(filled) == 1 and not filled[0][0].isdigit()) or (is_bare and widths[row] > max(layout.values))
        if is_units or (is_remark and not first < row < last):
            continue
        if is_bare and row < last and not has_outages:
            raise ValueError(
                f"{rows.origin.at('the row', row)} has no observation, action or reward, and skipping it would join the "
                "rows around it; fill it in, or delete it and flag the row before as truncated, or start a remark with #"
            )
        kinds[row] = _STEP  # Reading its cells will say what is wrong with them.


def _check_widths(rows: Rows, steps: np.ndarray, layout: Layout) -> None:
    """A row with too many cells or too few may have its values under the wrong names."""
    widths, width, origin = np.take(np.asarray(rows.widths), steps), len(layout.header) - 1, rows.origin.take(steps)
    for row in np.flatnonzero(rows.frame.iloc[:, -1].notna().to_numpy()[steps]):
        raise ValueError(
            f"{origin.at('the row', row)} has more cells than the header's {width}; a cell that holds the separator, as a "
            "decimal comma may, needs quotes"
        )
    for row in np.flatnonzero(widths <= layout.used[-1]):
        raise ValueError(
            f"{origin.at('the row', row)} stops after {widths[row]} of {width} cells; complete it, or delete it if the "
            "file was cut short there"
        )
    # A separator at the end of every row is a style. At the end of some, it may be a stray one further left.
    last_named = max(at for at, name in enumerate(layout.header) if str(name).strip())
    uneven = np.flatnonzero((widths <= last_named) | (widths > max(width, widths.min())))
    what = "took the cells that some rows lack, or have to spare, to be their last"
    rows.account.note("columns", what, origin.take(uneven), "give every row one cell for each column")
