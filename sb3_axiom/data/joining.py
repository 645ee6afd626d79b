"""Several logs as one. No episode runs on from one of them into the next."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sb3_axiom.data.account import Account, listed
from sb3_axiom.data.codebooks import in_common_terms
from sb3_axiom.data.encoding import has_shape
from sb3_axiom.data.fields import Lost, Origin, joined_context
from sb3_axiom.data.filling import SIDES, Fields, fill_in


def join(logs: Sequence[Any]) -> Fields:
    """The arguments of ``Transitions``.

    :param logs: Each a ``Transitions``.
    """
    names, origin = _origin(logs)
    parts, codebook, must_fill = [log._fields() for log in logs], logs[0].codebook, False
    if any(log.codebook != codebook for log in logs):
        parts, codebook = in_common_terms(parts, [log.codebook for log in logs], names)
        must_fill = any(log.codebook and log.codebook.stage != "named" for log in logs)
    fields: Fields = {name: _stacked(name, [x[name] for x in parts], names) for name in (*SIDES, "actions")}
    fields |= {name: np.concatenate([x[name] for x in parts]) for name in ("rewards", "terminations", "truncations")}
    last = np.cumsum([len(log) for log in logs[:-1]], dtype=int) - 1
    fields["truncations"][last] |= ~fields["terminations"][last]

    account = _account(logs, names)
    n_earlier = len(account.notes)
    fields |= {"infos": _infos(logs, names, account), "origin": origin}
    fields = fill_in(fields, codebook, account) if must_fill else {**fields, "codebook": codebook}
    replace(account, notes=account.notes[n_earlier:]).warn(None)
    return {**fields, "account": account}


def _origin(logs: Sequence[Any]) -> tuple[list[str], Origin]:
    """What errors call each log, and where each step came from. A log from no file is known by its place among them."""
    names, rows, files, n_before = [], [], [], 0
    for log in logs:
        origin = log.origin
        if origin.files is None:
            file = Origin(origin.source or f"recording {n_before}", None, origin.in_lines)
            origin = replace(origin, files=np.full(len(log), file))
        sources = [file.source for file in dict.fromkeys(origin.files)]
        names.append(listed(sources, 3))
        rows.append(np.arange(len(log)) if origin.rows is None else origin.rows)
        files.append(origin.files)
        n_before += len(sources)
    every = np.concatenate(files)
    source = listed([*dict.fromkeys(file.source for file in dict.fromkeys(every))], 3)
    origins = [log.origin for log in logs]
    return names, Origin(
        source,
        np.concatenate(rows),
        files=every,
        context=joined_context(origins, [len(log) for log in logs]),
        lost=Lost().plus(*(origin.lost for origin in origins)),
    )


def _stacked(label: str, fields: list[Any], names: list[str]) -> Any:
    """One field of every log, end to end."""
    keys = [sorted(field) if isinstance(field, dict) else None for field in fields]
    for name, own in zip(names, keys, strict=True):
        if own != keys[0]:
            first, other = (f"the keys {x!s:.300}" if x else "one array" for x in (keys[0], own))
            raise ValueError(f"cannot join {names[0]} and {name}: {label} has {first} in one, and {other} in the other")
    if keys[0]:
        return {key: _stacked(f"{label}/{key}", [field[key] for field in fields], names) for key in fields[0]}

    fullest, shape = max(zip(names, (x.shape[1:] for x in fields), strict=True), key=lambda x: len(x[1]))
    whole = next((name for name, x in zip(names, fields, strict=True) if x.dtype.kind != "f"), None)
    for name, values in zip(names, fields, strict=True):
        if not has_shape(values, shape):
            raise ValueError(
                f"cannot join {fullest} and {name}: a row of {label} has shape {shape} in one, and {values.shape[1:]} in "
                "the other; are they from the same environment?"
            )
        if whole and values.dtype.kind == "f" and (values % 1 > 0).any():
            raise ValueError(
                f"cannot join {whole} and {name}: {label} holds integers in one, and fractions in the other; if both are "
                "the same quantity in the same units, convert the integers to floats"
            )
    return np.concatenate([values.reshape(len(values), *shape) for values in fields])


def _infos(logs: Sequence[Any], names: list[str], account: Account) -> dict[str, np.ndarray]:
    """A field that a log lacks is 0 there, as it is within a recording on a step whose ``info`` lacks it."""
    keys = dict.fromkeys(key for log in logs for key in log.infos)
    for key in keys:
        if lacking := [name for name, log in zip(names, logs, strict=True) if key not in log.infos]:
            what = f"read the info field {key!r} as 0 in {listed(lacking)}, where it was not logged"
            account.note("blank", what, advice=f"set log.infos[{key!r}] there, or delete it from the others")
    return {key: np.concatenate([log.infos.get(key, np.zeros(len(log), bool)) for log in logs]) for key in keys}


def _account(logs: Sequence[Any], names: list[str]) -> Account:
    account, ends = Account(), Counter[str]()
    for log, name in zip(logs, names, strict=True):
        own, place = log.account, f"in {name}, " * (log.origin.files is None)
        account.rows, account.steps = account.rows + own.rows, account.steps + len(log)
        ends.update(own.ends)
        account.format |= {key + f" of {name}" * bool(place): value for key, value in own.format.items()}
        for role, columns in own.columns.items():
            account.columns[role] = [*dict.fromkeys(account.columns.get(role, []) + columns)]
        account.passed_over = [*dict.fromkeys(account.passed_over + own.passed_over)]
        account.notes += [replace(note, text=place + note.text) for note in own.notes]
    return replace(account, ends=dict(ends), notes=[*{note.text: note for note in account.notes}.values()])
