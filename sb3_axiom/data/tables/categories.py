"""Columns of words: the categories of an observation, and the labels of an action."""

import re
from typing import Any

import numpy as np
import pandas as pd

from sb3_axiom.data.fields import FLAGS
from sb3_axiom.data.tables.columns import flattened
from sb3_axiom.data.tables.values import Table
from sb3_axiom.files.archive import check_unpacked
from sb3_axiom.runtime.spaces.cells import FLAG_WORDS, NUMERIC, VECTOR, is_readable, label_key
from sb3_axiom.runtime.spaces.codebook import ActionColumn, InputColumn
from sb3_axiom.spaces import MASK_KEY, Codebook, by_name

#: A column of more words than this holds names or remarks, unless the user says that they are categories.
MOST_CATEGORIES = 100
#: A number with its unit, a date or a time. None of them is a category.
_QUANTITY = re.compile(r"\W*\d[\d.,]*(\s.*|[^\d+]*)$|\d+[-/.]\d+[-/.]\d|\d+:\d\d")
#: So many different cells show what a column holds.
_ENOUGH = 2000
_HASH = re.compile(r"-?\d{16,20}")
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|code|sku|key|item|arm))$|[a-z](Id|ID)$")


def find_words(table: Table) -> dict[int, list[str]]:
    """The words of each column that holds categories or labels, in alphabetical order."""
    layout, options = table.layout, table.options
    found: dict[int, list[str]] = {}
    inputs = [at for leaf, at in _leaves(layout.fields["observations"]) if leaf != MASK_KEY]
    twins = dict(zip(*(flattened(layout.fields.get(x)) for x in ("observations", "next_observations")), strict=False))
    actions = [] if options.action_labels is not None or isinstance(layout.fields["actions"], dict) else layout.actions
    declared = layout.positions(options.categories)
    if strays := [at for at in declared if at not in (*inputs, *actions)]:
        raise ValueError(f"categories names {layout.names(strays)[0]!r}, which is not among the observations")
    if "actions" in layout.named:  # Item 16.3 is no item.
        ids = [at for at in actions if _ID_NAME.search(layout.names(at)[0]) and not table.is_text(at)]
        declared += [at for at in ids if table.columns[at].nunique() > 32 and not (table.columns[at] % 1).any()]
    for field, columns in (("observations", inputs), ("actions", actions)):
        for at in (at for at in columns if at in declared or table.is_text(at)):
            group = [at, twins[at]] if at in twins else [at]
            cells = pd.concat([table.columns[each].astype(object) for each in group]).dropna()
            if at not in declared and not are_words(cells):
                continue
            # Columns that are found by names such as "obs" hold an environment's numbers, so a word is an error there.
            if at in declared or options.fill_blanks or field in layout.named or all(map(is_readable, cells.unique())):
                n_words, name = cells.nunique(), layout.header[at]
                what = f"column {name!r}, with an entry for each of its {n_words:,} categories,"
                check_unpacked(what, 8 * len(cells), 16 * table.n_rows * n_words)
                found |= dict.fromkeys(group, _spellings(cells))
                if at not in declared and len(found[at]) > MOST_CATEGORIES:
                    raise ValueError(
                        f"column {name!r} holds {len(found[at]):,} different texts, so it looks like names or remarks; "
                        f"leave it out, or confirm it with categories={layout.names(at)}"
                    )
    return found


def are_words(cells: pd.Series) -> bool:
    """Whether cells are words or codes, and neither flags nor numbers with a slip of the pen or a unit."""
    if not len(cells) or not isinstance(cells.iloc[0], str) or VECTOR.match(cells.iloc[0]):
        return False
    keys = {key for key in map(label_key, cells.unique()[:_ENOUGH]) if key is not None}
    has_numbers = any(is_readable(key) and any(map(str.isdigit, key)) for key in keys)
    if not has_numbers and not any(map(NUMERIC.match, keys)):
        letters = {key for key in keys if len(key) == 1}
        are_flags = keys <= FLAG_WORDS.keys() and (letters <= {"y", "n"} or letters <= {"t", "f"})
        return not are_flags and (len(keys) > 1 or not all(map(is_readable, keys)))
    if len(keys) <= MOST_CATEGORIES and 2 * sum(map(bool, map(_HASH.fullmatch, keys))) > len(keys):
        return True
    words = [key for key in keys if not is_readable(key) and not _QUANTITY.match(key)]
    if has_numbers:
        words = [word for word in words if any(map(str.isdigit, word))]  # Only such as 68fd1e64 stand beside numbers.
    return 2 * len(words) > len(keys)


def _spellings(cells: pd.Series) -> list[Any]:
    """The commonest spelling of each word."""
    spellings: dict[str, str] = {}
    for cell in cells.value_counts().index:
        if (key := label_key(cell)) is not None:
            spellings.setdefault(key, cell.strip() if isinstance(cell, str) else key)
    return [spellings[key] for key in sorted(spellings)]


def _leaves(columns: Any) -> list[tuple[str, int]]:
    return [(leaf, at) for leaf, part in by_name(columns).items() for at in flattened(part)]


def describe_columns(table: Table, fields: dict[str, Any]) -> Codebook | None:
    """The codebook of a table as it was read into ``fields``. None if a cell of the observation holds a vector."""
    layout, leaves = table.layout, _leaves(table.layout.fields["observations"])
    if sum(values[0].size for values in by_name(fields["observations"]).values()) != len(leaves):
        if table.words:
            raise ValueError("a table with categories or labels needs a column for each number, not vectors in cells")
        return None
    inputs, actions = [InputColumn(layout.names(at)[0], leaf, table.words.get(at)) for leaf, at in leaves], []
    if not isinstance(fields["actions"], dict) and fields["actions"][0].size == len(layout.actions):
        numbers = fields["actions"].reshape(table.n_rows, -1).T
        actions = [_action(table, at, x) for at, x in zip(layout.actions, numbers, strict=True)]
    roles: dict[str, Any] = {x: layout.fields[x] for x in ("rewards", "probabilities", *FLAGS) if x in layout.fields}
    # An empty list says that there is none, so it is kept only where the user said so.
    roles |= {x: at for x, at in (("episode", layout.episode), ("order", layout.order)) if at or x in layout.named}
    roles |= {"outcomes": layout.outcomes} if layout.outcomes else {}
    if "next_observations" in layout.named:
        roles["next_observations"] = layout.fields.get("next_observations", [])
    names = {role: layout.names(at) for role, at in roles.items()}
    return Codebook(inputs, actions, table.decimal, names, invented_codes=bool(table.words.keys() & {*layout.actions}))


def _action(table: Table, at: int, numbers: np.ndarray) -> ActionColumn:
    (name,), given = table.layout.names(at), (table.options.action_labels or {}) if table.layout.actions == [at] else {}
    if not table.is_text(at) and at not in table.words and not given:
        return ActionColumn(name)
    codes, rows = np.unique(numbers, return_index=True)
    labels = {x: cell for x, cell in zip(codes.tolist(), table.columns[at].iloc[rows].tolist(), strict=True) if x == x}
    if at in table.words and table.is_text(at):
        labels = dict(enumerate(table.words[at]))
    elif at not in table.words:
        unlabelled = [str(label_key(cell)) for cell in labels.values() if label_key(cell) not in table.labels]
        if any(key in ("true", "false") or any(map(str.isdigit, key)) for key in unlabelled):
            return ActionColumn(name)
        labels = dict(sorted(({float(code): label for label, code in given.items()} | labels).items()))
    return ActionColumn(name, [*map(_as_json, labels.values())], [*map(float, labels)])


def _as_json(label: Any) -> Any:
    label = label.item() if isinstance(label, np.generic) else label
    if isinstance(label, float) and label.is_integer():
        return int(label)
    return label if isinstance(label, int | float) else str(label).strip()
