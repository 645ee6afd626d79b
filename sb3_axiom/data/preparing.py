"""``prepare``: a log that a model can learn from with no environment, and its spaces."""

import copy
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_axiom.data import decisions
from sb3_axiom.data.account import Account
from sb3_axiom.data.fields import IfPresent, apply
from sb3_axiom.data.filling import SIDES, Fields, drop_steps, fill_in, numbered, with_offsets
from sb3_axiom.data.loaders import is_table_source, split_sources
from sb3_axiom.data.transitions import Transitions, errors_from, split_options
from sb3_axiom.runtime.spaces.codebook import LISTED_ROLES
from sb3_axiom.spaces import MASK_KEY, Codebook, by_name


class Prepared(NamedTuple):
    log: Transitions
    observation_space: spaces.Space
    action_space: spaces.Space


def prepare(
    source: Any,
    observation_space: spaces.Space | None = None,
    action_space: spaces.Space | None = None,
    codebook: Codebook | None = None,
) -> Prepared:
    """A log with no blank, whose actions are those of a space, with the spaces that it shows.

    A log that was prepared before comes back as it is. The source is never changed.

    :param source: Whatever ``Transitions.load`` takes. A table is read with ``fill_blanks=True`` and ``max_gap="auto"``.
    :param observation_space: Takes the place of the log's own.
    :param action_space: The same.
    :param codebook: A policy's. The log is rewritten with that policy's categories, labels and fill values, and a
        table's columns are those that the policy was fitted to, unless the source names others.
    """
    if (parts := split_sources(source)) is not None and codebook is not None:
        # A recording is in the policy's terms already, and a table is not.
        source = [prepare(part, observation_space, action_space, codebook).log for part in parts]
    log = Transitions.load(_with_defaults(source, codebook))
    own = log.codebook
    is_done = own is not None and own.stage == "prepared" and codebook in (None, own)
    if not is_done or (own and own.actions and action_space not in (None, decisions.space_of(own.actions))):
        with errors_from(log.origin.source or "the log"):
            log = _prepared(log, action_space, codebook, may_centre=observation_space is None)
    if action_space is None:
        columns = log.codebook.actions if log.codebook else []
        action_space = decisions.space_of(columns) if columns else _action_space(log)
    if observation_space is None:
        observation_space = _observation_space(log)
    return Prepared(log, observation_space, action_space)


def _with_defaults(source: Any, codebook: Codebook | None) -> Any:
    if (parts := split_sources(source)) is not None:
        return [_with_defaults(part, codebook) for part in parts]
    path, options = split_options(source)
    if not is_table_source(path):
        return source
    defaults: dict[str, Any] = {"fill_blanks": True, "max_gap": "auto"}
    if codebook is not None and codebook.roles:
        roles = codebook.roles
        columns: dict[str, Any] = {role: names[0] for role, names in roles.items() if role not in LISTED_ROLES}
        if "probabilities" in columns:
            columns["probabilities"] = IfPresent(columns["probabilities"])
        defaults["outcomes"] = [*map(IfPresent, roles.get("outcomes", ()))]
        columns["observations"] = _as_inputs([column.name for column in codebook.inputs], codebook)
        if codebook.actions:
            columns["actions"] = [column.name for column in codebook.actions]
        if "observations" not in (options.get("columns") or {}):
            defaults["categories"] = [column.name for column in codebook.inputs if column.categories is not None]
            if "next_observations" in roles:
                columns["next_observations"] = _as_inputs(roles["next_observations"], codebook)
        options["columns"] = columns | dict(options.get("columns") or {})
        defaults |= {role: roles[role] for role in ("episode", "order") if role in roles}
    return {"path": path, **defaults, **options}


def _as_inputs(names: list[str], codebook: Codebook) -> Any:
    """A column for each of the codebook's inputs, or none at all, in the form that ``columns`` takes."""
    leaves: dict[str, list[str]] = {}
    for name, column in zip(names, codebook.inputs, strict=False):
        leaves.setdefault(column.leaf, []).append(name)
    return leaves if len(leaves) > 1 else names


def _prepared(log: Transitions, space: spaces.Space | None, target: Codebook | None, may_centre: bool) -> Transitions:
    """:param may_centre: False where the observations must keep the units of an environment's space."""
    fields: Fields = log._fields() | {"origin": log.origin}
    account, own = copy.deepcopy(log.account), log.codebook
    if own is None and target is not None and target.roles:  # Steps that were recorded in the policy's own terms.
        return replace(log, **{side: target.centred(fields[side]) for side in SIDES}, codebook=target)
    if (own := own or numbered(log.observations)) is None:
        return log
    if shared := {column.name for column in own.inputs} & {column.name for column in own.actions}:
        raise ValueError(
            f"the observation holds the action's own column, {min(shared)!r}, which is not known before deciding; "
            "leave it out of the observations"
        )
    if own.stage == "named" or target is not None:
        fields = fill_in(fields, own, account, target)
        own = fields.pop("codebook")
    if target is None and own.stage != "prepared":
        fields, own = with_offsets(fields, own, account, may_centre)
    if own.roles:  # One column is a vector of one.
        fields |= {side: apply(lambda x: x.reshape(len(x), -1), fields[side]) for side in SIDES}
    if own.actions:
        fields, own = _settled(fields, own, space, target, account)
    own = replace(own, stage="prepared")
    replace(account, notes=account.notes[len(log.account.notes) :]).warn(log.origin.source)
    is_target = target is not None and (target.inputs, target.actions) == (own.inputs, own.actions)
    return Transitions(**fields, account=account, codebook=target if is_target else own)


def _settled(
    fields: Fields, own: Codebook, space: spaces.Space | None, target: Codebook | None, account: Account
) -> tuple[Fields, Codebook]:
    cells, columns = fields["actions"], own.actions
    if own.stage == "prepared":
        cells, columns = decisions.unsettled(decisions.to_cells(cells, columns), columns)
    cells = cells.reshape(len(cells), -1)
    settled = target.actions if target and target.actions else decisions.settle(cells, columns, space)
    if not settled:
        return fields | {"actions": cells}, replace(own, actions=[])
    cells = decisions.translated(cells, columns, settled)
    if (is_new := np.isinf(cells[:, [x.labels is not None for x in settled]]).any(axis=1)).any():
        advice = "to count them, fit the policy again on a log that has them"
        fields, cells = drop_steps(is_new, fields, account, "an action that the policy lacks", advice), cells[~is_new]
    if target is not None:
        cells, rows = decisions.clipped(cells, settled)
        account.note("moved", "took actions beyond the policy's range to be at its edge", fields["origin"].take(rows))
    if not any(x.labels is not None or any(map(decisions.varies, x.ranges)) for x in settled):
        raise ValueError("the log has one action only, so it cannot show what another would have done")
    for column in (column for column in settled if column.step and target is None):
        what = f"read {column.name} as a quantity, which is decided in steps of {column.step}"
        account.note("columns", f"{what}; if its numbers name items, pass categories={[column.name]}")
    actions = decisions.to_actions(cells, settled, space or decisions.space_of(settled))
    return fields | {"actions": actions}, replace(own, actions=settled)


def _observation_space(log: Transitions) -> spaces.Space:
    def leaf(name: str, *sides: np.ndarray) -> spaces.Space:
        shape, dtype = sides[0].shape[1:], sides[0].dtype
        if name == MASK_KEY:
            return spaces.MultiBinary(sides[0][0].size)
        if dtype == np.uint8 and len(shape) == 3:
            return spaces.Box(0, 255, shape, np.uint8)
        if dtype.kind in "iub" and not shape:
            low, high = min(0, *(int(x.min()) for x in sides)), max(int(x.max()) for x in sides)
            return spaces.Discrete(high - low + 1, start=low)
        return spaces.Box(-np.inf, np.inf, shape, np.float32)

    after = by_name(log.next_observations)
    leaves = [(name, leaf(name, x, after.get(name, x))) for name, x in by_name(log.observations).items()]
    return spaces.Dict(leaves) if isinstance(log.observations, dict) else leaves[0][1]


def _action_space(log: Transitions) -> spaces.Space:
    """The space of actions that are no table's columns. Whole numbers are an environment's codes, and count from 0."""
    mask = log.observations.get(MASK_KEY) if isinstance(log.observations, dict) else None

    def leaf(values: np.ndarray) -> spaces.Space:
        known = values[~np.isnan(values).any(axis=tuple(range(1, values.ndim)))]
        if not known.size:
            return spaces.Box(-1, 1, (0,))
        low, high = known.min(axis=0), known.max(axis=0)
        if values.dtype.kind == "f" and not (values.ndim == 1 and (known == np.round(known)).all()):
            return spaces.Box(np.array(low, np.float32, ndmin=1), np.array(high, np.float32, ndmin=1))
        start = np.minimum(low, 0).astype(int)
        if start.size > 1:
            return spaces.MultiDiscrete(high - start + 1, start=start)
        n_actions = high.item() - start.item() + 1 if mask is None else mask[0].size
        return spaces.Discrete(int(n_actions), start=start.item())

    def nested(parts: dict[str, np.ndarray]) -> spaces.Space:
        if "" in parts:
            return leaf(parts[""])
        groups: dict[str, dict[str, np.ndarray]] = {}
        for name, values in parts.items():
            groups.setdefault(name.partition(".")[0], {})[name.partition(".")[2]] = values
        if not all(key.isdigit() for key in groups):
            return spaces.Dict({key: nested(group) for key, group in groups.items()})
        empty = {"": np.zeros((0, 0))}
        return spaces.Tuple([nested(groups.get(str(at), empty)) for at in range(max(map(int, groups)) + 1)])

    return nested(log.actions if isinstance(log.actions, dict) else {"": log.actions})
