"""A log's observations with no blank left: measuring its columns, or rewriting it in another codebook's terms."""

from dataclasses import replace
from typing import Any

import numpy as np

from sb3_axiom.checks import suggestion
from sb3_axiom.data.account import Account
from sb3_axiom.data.decisions import blank_actions
from sb3_axiom.data.episodes import count_ends, without
from sb3_axiom.data.fields import Field, Lost, take
from sb3_axiom.runtime.spaces.cells import label_key
from sb3_axiom.runtime.spaces.codebook import InputColumn
from sb3_axiom.spaces import MASK_KEY, PLAIN_KEY, Codebook, by_name

#: The arguments of ``Transitions``, but for the account.
Fields = dict[str, Any]
SIDES = ("observations", "next_observations")
#: An observation of more numbers than this, and with no names of its own, is a picture, and gets no codebook.
_MOST_ENTRIES = 1000


def numbered(observations: Field) -> Codebook | None:
    """A codebook for a log that is no table, with names such as ``obs[0]`` and ``arm.angle``."""
    sizes = {leaf: values[0].size for leaf, values in by_name(observations).items()}
    if sum(sizes.values()) > _MOST_ENTRIES:
        return None
    return Codebook([InputColumn(f"{x}[{at}]" if n > 1 else x, x) for x, n in sizes.items() for at in range(n)])


def fill_in(fields: Fields, own: Codebook, account: Account, target: Codebook | None = None) -> Fields:
    """``fields`` without the steps that an outage has emptied, with other blanks filled, and with their ``codebook``.

    :param own: The codebook of ``fields``.
    :param target: The one to fill by. By default ``own``, measured on these steps.
    """
    readings = {side: _layout(own).contract(fields[side]) for side in SIDES}
    lost = np.isnan(fields["rewards"])
    if own.stage == "named":
        acts = ~blank_actions(fields["actions"], own.actions)
        if n_blank := int((lost & acts).sum()):
            is_selective = _depends(lost[acts], take(fields["actions"], np.flatnonzero(acts)))
            fields = fields | {"origin": fields["origin"].losing(Lost(0, 0.0, n_blank, n_blank * is_selective))}
        lost |= ~acts
    is_input = [column.leaf != MASK_KEY for column in own.inputs]
    if sum(is_input) > 1:
        before, after = (np.isnan(readings[side][:, is_input]).all(axis=1) for side in SIDES)
        lost |= before | (after & ~fields["terminations"])
    if lost.all():
        raise ValueError("every step has a blank action, reward or observation; are those the right columns?")
    if lost.any():
        fields = drop_steps(lost, fields, account, "no action, no reward or no observation at all")
        readings = {side: values[~lost] for side, values in readings.items()}

    if target is None:
        target = _measured(own, *readings.values())
    else:
        readings = {side: _translated(values, own, target) for side, values in readings.items()}
        target = replace(own, inputs=target.inputs, stage=own.stage if own.stage != "named" else "filled")
    _note_fills(target, readings["observations"], fields, account)
    if not _are_alike(own, target) or any(np.isnan(values).any() for values in readings.values()):
        fields = fields | {side: _expanded(target, values) for side, values in readings.items()}
    return {**fields, "codebook": target}


def _depends(is_blank: np.ndarray, actions: Field) -> bool:
    """Whether a reward is blank more often after some actions, by a G-test on each column's choices or bands."""
    from scipy import stats

    for values in np.nan_to_num(np.hstack([x.reshape(len(x), -1) for x in by_name(actions).values()])).T:
        edges = levels if len(levels := np.unique(values)) <= 32 else np.quantile(values, [0.25, 0.5, 0.75])
        table = stats.contingency.crosstab(is_blank, edges.searchsorted(values)).count
        if stats.chi2_contingency(table, lambda_="log-likelihood", correction=False).pvalue < 0.003:
            return True
    return False


def as_read(observations: Field, own: Codebook, target: Codebook) -> Field:
    """Observations with their blanks again, in the terms of a ``target`` whose stage is ``"named"``."""
    if _are_alike(own, target):
        return observations
    return _expanded(_layout(target), _translated(_layout(own).contract(observations), own, target))


def _layout(codebook: Codebook) -> Codebook:
    """As read, an observation has one entry for each column."""
    return Codebook([InputColumn(x.name, x.leaf) for x in codebook.inputs]) if codebook.stage == "named" else codebook


def _are_alike(own: Codebook, target: Codebook) -> bool:
    """Whether both have the same columns in the same order, each a number that stands for itself."""
    is_plain = not any(x.categories is not None or x.had_blanks or x.offset for x in (*own.inputs, *target.inputs))
    return is_plain and [x.name for x in own.inputs] == [x.name for x in target.inputs]


def drop_steps(lost: np.ndarray, fields: Fields, account: Account, cause: str, advice: str | None = None) -> Fields:
    what = f"dropped steps with {cause}, and cut their episodes there"
    account.note("dropped", what, fields["origin"].take(np.flatnonzero(lost)), advice)
    fields = without(lost, fields)
    if (n_cuts := sum(count_ends(fields).values()) - sum(account.ends.values())) > 0 and account.ends:
        account.ends["blank"] = account.ends.get("blank", 0) + n_cuts
    account.steps = account.steps and len(fields["rewards"])
    return fields


def _expanded(codebook: Codebook, readings: np.ndarray) -> Field:
    leaves = codebook.expand(readings)
    return leaves[PLAIN_KEY] if list(leaves) == [PLAIN_KEY] else leaves


def with_offsets(fields: Fields, codebook: Codebook, account: Account, may_centre: bool) -> tuple[Fields, Codebook]:
    """Take the median out of each column whose usual values have only a few hundred of float32's between them."""
    given, inputs = by_name(fields["observations"]), list(codebook.inputs)
    sample = codebook.contract(take(given, np.arange(0, len(fields["rewards"]), len(fields["rewards"]) // 10_000 + 1)))
    for at, column in enumerate(inputs):
        if column.fill and given[column.leaf].dtype.itemsize == 8:
            distances = np.abs(sample[:, at] / column.fill - 1)
            if (distances > 1e-14).any() and np.quantile(distances[distances > 1e-14], 0.75) < 2**-15:
                inputs[at] = replace(column, offset=column.fill)
    if (names := [column.name for column in inputs if column.offset]) and not may_centre:
        advice = "subtract a typical value from them, or give no observation space"
        account.note("columns", f"{names} vary too little beside their size for float32", advice=advice)
    if not (names and may_centre):
        return fields, codebook
    centred = replace(codebook, inputs=inputs)
    return fields | {side: _expanded(centred, codebook.contract(fields[side])) for side in SIDES}, centred


def _measured(codebook: Codebook, before: np.ndarray, after: np.ndarray) -> Codebook:
    def measured(column: InputColumn, own: np.ndarray, following: np.ndarray) -> InputColumn:
        values = np.concatenate([own, following])
        known = values[np.isfinite(values)]
        if column.leaf == MASK_KEY:
            return column
        if not len(known):
            raise ValueError(f"column {column.name!r} is blank on every row; leave it out of the observations")
        column = replace(column, had_blanks=bool(np.isnan(values).any()))
        if column.categories is not None:
            return column
        median = np.median(own[np.isfinite(own)] if np.isfinite(own).any() else known)
        return replace(column, low=float(known.min()), high=float(known.max()), fill=float(median))

    inputs = [measured(*each) for each in zip(codebook.inputs, before.T, after.T, strict=True)]
    return replace(codebook, inputs=inputs, stage="filled")


def _translated(readings: np.ndarray, own: Codebook, target: Codebook) -> np.ndarray:
    """The readings of ``target``'s columns."""
    positions = {label_key(column.name): at for at, column in enumerate(own.inputs)}
    if not (own.roles and target.roles) and len(own.inputs) == len(target.inputs):  # One of the two has no names.
        positions = {label_key(column.name): at for at, column in enumerate(target.inputs)}
    result = np.empty((len(readings), len(target.inputs)))
    for at, column in enumerate(target.inputs):
        if (source := positions.get(label_key(column.name))) is None:
            raise ValueError(
                f"the policy needs the column {column.name!r}, which is not among the log's observations; "
                f"{suggestion(column.name, (x.name for x in own.inputs)):.400}"
            )
        result[:, at], words = readings[:, source], own.inputs[source].categories
        if words is not None or column.categories is not None:
            distinct, index = np.unique(readings[:, source], return_inverse=True)
            cells = [x if words is None or not np.isfinite(x) else words[int(x)] for x in distinct.tolist()]
            result[:, at] = np.array([column.read(cell, own.decimal) for cell in cells])[index]
    return result


def _note_fills(codebook: Codebook, readings: np.ndarray, fields: Fields, account: Account) -> None:
    for column, values in zip(codebook.inputs, readings.T, strict=True):
        if column.categories is not None:
            what = f"column {column.name!r} has categories that the policy's log lacked, which count as none of its own"
            advice = "no estimate covers those rows, so fit the policy again on a log that has them"
            account.note("columns", what, fields["origin"].take(np.flatnonzero(np.isinf(values))), advice)
        if column.leaf != MASK_KEY and (blank := np.isnan(values)).any():
            how = "no category" if column.fill is None else f"its median, {column.fill:g}"
            flag = "with an input that says it was blank" if column.had_blanks else "which the policy takes for real"
            what = f"read a blank {column.name} as {how}, {flag}"
            if not any(note.text.startswith(what) for note in account.notes):
                account.note("blank", what, fields["origin"].take(np.flatnonzero(blank)))
