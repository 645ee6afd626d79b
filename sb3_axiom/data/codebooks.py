"""One codebook for logs that were read apart, and so have numbered their categories and labels each in its own way."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from sb3_axiom.data import decisions
from sb3_axiom.data.filling import SIDES, Fields, as_read
from sb3_axiom.runtime.spaces.cells import label_key
from sb3_axiom.runtime.spaces.codebook import ActionColumn, InputColumn
from sb3_axiom.spaces import Codebook


def in_common_terms(
    parts: list[Fields], codebooks: list[Codebook | None], names: list[str]
) -> tuple[list[Fields], Codebook]:
    """The logs' fields as a reader of all of them together would give them before filling any blank, and their codebook."""
    known = [(name, own) for name, own in zip(names, codebooks, strict=True) if own]
    known.sort(key=lambda x: not x[1].roles)  # A table has names for its columns, so it leads.
    _check_columns(known, [name for name, own in zip(names, codebooks, strict=True) if not (own and own.roles)])
    first, decimals = known[0][1], {own.decimal for _, own in known} - {None}
    inputs = [_input(column, [own for _, own in known]) for column in first.inputs]
    actions = [_action(column.name, known) for column in first.actions]
    decimal = decimals.pop() if len(decimals) == 1 else None
    common = replace(first, inputs=inputs, actions=actions, decimal=decimal, stage="named")
    return [_rewritten(part, own, common) if own else part for part, own in zip(parts, codebooks, strict=True)], common


def _check_columns(known: list[tuple[str, Codebook]], recordings: list[str]) -> None:
    """:param recordings: The names of the logs that are no tables."""
    first_name, first = known[0]
    for name, own in known:
        if own.roles and (kinds := _kinds(own)) != (wanted := _kinds(first)):
            raise ValueError(
                f"cannot join {first_name} and {name}: only one has {sorted(wanted - kinds)!s:.300}, and only the other "
                f"{sorted(kinds - wanted)!s:.300}; read them with the same options, or in one call of Transitions.load"
            )
        if len(own.inputs) != len(first.inputs):
            raise ValueError(
                f"cannot join {first_name} and {name}: an observation has {len(first.inputs)} numbers in one, and "
                f"{len(own.inputs)} in the other; are they from the same environment?"
            )
        if recordings and (coded := _coded_columns(own)):
            raise ValueError(
                f"cannot join {name} and {recordings[0]}: one has categories or labels in its column {coded[0]!r}, and the "
                "other has only numbers; number an action's labels with action_labels=, or set log.codebook = None if the "
                "table's arrays already mean what the recording's do"
            )


def _rewritten(fields: Fields, own: Codebook, common: Codebook) -> Fields:
    fields = fields | {side: as_read(fields[side], own, common) for side in SIDES}
    if not own.actions:
        return fields
    cells = decisions.to_cells(fields["actions"], own.actions) if own.stage == "prepared" else fields["actions"]
    cells = decisions.translated(cells.reshape(len(cells), -1), own.actions, common.actions)
    return fields | {"actions": cells if len(common.actions) > 1 else cells[:, 0]}


def _kinds(codebook: Codebook) -> set[str]:
    """A table's columns, each with what it was read as."""
    inputs = [x.name + " (categories)" * (x.categories is not None) for x in codebook.inputs]
    actions = [f"{x.name} ({'labels' if _has_own_codes(x, codebook) else 'action'})" for x in codebook.actions]
    return {str(label_key(kind)) for kind in (*inputs, *actions)}


def _has_own_codes(column: ActionColumn, codebook: Codebook) -> bool:
    return codebook.invented_codes and column.labels is not None


def _has_text(column: ActionColumn) -> bool:
    return any(isinstance(label, str) for label in column.labels or ())


def _coded_columns(codebook: Codebook) -> list[str]:
    """The columns whose numbers in the log are not the user's own."""
    actions = [
        x.name for x in codebook.actions if _has_own_codes(x, codebook) or (x.labels != x.codes and not _has_text(x))
    ]
    return [x.name for x in codebook.inputs if x.categories is not None] + actions


def _words(words: Iterable[Any]) -> list[Any]:
    """Each word once, in its first spelling, and in the order that a reader gives them."""
    spellings = {str(label_key(word)): word for word in reversed([*words])}
    return [spellings[key] for key in sorted(spellings)]


def _input(column: InputColumn, tables: Sequence[Codebook]) -> InputColumn:
    if column.categories is None:
        return InputColumn(column.name, column.leaf)
    twins = [x for table in tables for x in table.inputs if label_key(x.name) == label_key(column.name)]
    return InputColumn(column.name, column.leaf, _words(word for x in twins for word in x.categories or ()))


def _action(name: str, known: list[tuple[str, Codebook]]) -> ActionColumn:
    twins = [(log, x) for log, own in known for x in own.actions if label_key(x.name) == label_key(name)]
    if _has_own_codes(twins[0][1], known[0][1]):
        words = _words(label for _, x in twins for label in x.labels or ())
        return ActionColumn(name, words, [*map(float, range(len(words)))])
    if not all(_has_text(x) for _, x in twins):
        return ActionColumn(name)
    labels: dict[float, Any] = {}
    codes: dict[str | None, tuple[str, float]] = {}
    for log, column in twins:
        for label, code in zip(column.labels or (), column.codes or (), strict=True):
            other, its_code = codes.setdefault(label_key(label), (log, code))
            if its_code != code:
                raise ValueError(
                    f"cannot join {other} and {log}: the action {label!r} is {its_code:g} in one, and {code:g} in the other; "
                    "read them with the same action_labels="
                )
            labels.setdefault(code, label)
    return ActionColumn(name, [labels[code] for code in sorted(labels)], sorted(labels))
