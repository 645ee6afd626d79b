"""Checking a log against a model's spaces, on the way from ``Transitions`` to ``EncodedSteps``."""

import math
from typing import Any, NamedTuple

import numpy as np

from sb3_axiom.data.episodes import breaks
from sb3_axiom.data.fields import Field, Origin, loose
from sb3_axiom.spaces import MASK_KEY, PLAIN_KEY, ActionCodec, Arrays, Leaf, ObservationCodec


class EncodedSteps(NamedTuple):
    """Rows in the form that the replay buffer stores. The steps of an episode are adjacent and in order."""

    #: By leaf name, each with the leaf's own shape and dtype.
    observations: Arrays
    #: ``[rows, width]``, from ``ActionCodec.encode``.
    actions: np.ndarray
    #: float32.
    rewards: np.ndarray
    next_observations: Arrays
    #: Whether the step reached a terminal state, so that nothing is bootstrapped.
    terminated: np.ndarray
    #: Whether the next row does not go on from this one, for whatever reason. True for the last row.
    ends: np.ndarray
    #: One number a row for each ``info`` field that was logged.
    infos: Arrays


def encode(log: Any, observation_codec: ObservationCodec, action_codec: ActionCodec) -> EncodedSteps:
    """:param log: A ``Transitions``."""
    origin = log.origin
    observations = _observations("observations", log.observations, observation_codec, origin)
    next_observations = _observations("next_observations", log.next_observations, observation_codec, origin)
    actions = _actions(log.actions, action_codec, origin)
    _refuse(~(np.abs(log.rewards) <= np.finfo(np.float32).max), "rewards", "is not a finite float32", origin)
    for key, values in log.infos.items():
        _refuse(np.isnan(values), f"infos/{key}", "is NaN or blank", origin)
    if action_codec.by_row:
        _check_rows(observation_codec.legal_rows(observations), actions, origin)
    elif observation_codec.mask is not None:
        _check_choices(observations[MASK_KEY], actions, action_codec, origin)
        legal = np.logical_or.reduceat(_rows(next_observations[MASK_KEY]) != 0, action_codec.offsets[:-1], axis=1)
        reason = "leaves no legal action, although the step does not terminate"
        _refuse(~legal.all(axis=1) & ~log.terminations, f"next_observations/{MASK_KEY}", reason, origin)

    ends = log.terminations | log.truncations | breaks(observations, next_observations)
    ends[-1] = True
    rewards, terminated = log.rewards.astype(np.float32), log.terminations.copy()
    return EncodedSteps(observations, actions, rewards, next_observations, terminated, ends, dict(log.infos))


def _rows(values: np.ndarray) -> np.ndarray:
    return values.reshape(len(values), -1)


def _refuse(failed: np.ndarray, label: str, reason: str, origin: Origin) -> None:
    if failed.any():
        raise ValueError(f"{origin.at(label, np.argwhere(failed)[0, 0])} {reason}")


def _label(name: str, leaf: Leaf) -> str:
    return f"{name}/{leaf.name}" if leaf.path else name


def _by_leaf(field: Field, leaves: list[Leaf]) -> Arrays:
    """The arrays of a field that the space has a leaf for."""
    inputs = [leaf for leaf in leaves if leaf.name != MASK_KEY]
    if not isinstance(field, dict):
        field = {PLAIN_KEY: field}
    # A table's header may have lost the case and the punctuation of a key.
    keys = {loose(key): key for key in field if all(key != leaf.name for leaf in leaves)}
    found = {leaf.name: field[key] for leaf in leaves if (key := keys.get(loose(leaf.name), leaf.name)) in field}
    if any(leaf.name in found for leaf in inputs):
        return found

    numbered = [str(index) for index in range(len(field) - (MASK_KEY in field))]
    if PLAIN_KEY in field:
        whole = field[PLAIN_KEY]
    elif numbered and all(key in field for key in numbered):
        whole = np.concatenate([_rows(field[key]) for key in numbered], axis=1)
    else:
        return found
    # A Tuple's parts may lie side by side in one matrix. A Dict's may not: Gymnasium sorts its keys.
    is_tuple = all(isinstance(step, int) for leaf in inputs for step in leaf.path)
    sizes = [leaf.size for leaf in inputs]
    if len(inputs) == 1:
        found[inputs[0].name] = whole
    elif is_tuple and _rows(whole).shape[1] == sum(sizes):
        parts = np.split(_rows(whole), np.cumsum(sizes)[:-1], axis=1)
        found.update({leaf.name: part for leaf, part in zip(inputs, parts, strict=True)})
    return found


def _missing(name: str, field: Field, leaf: Leaf) -> ValueError:
    given = f"the keys {list(field)}" if isinstance(field, dict) else f"one array of shape {field.shape}"
    if leaf.name == MASK_KEY:
        return ValueError(
            f"{name} has no {MASK_KEY!r}, and the model uses action masks; log each observation's mask under that key, "
            "as record_demos does"
        )
    if not leaf.path:
        return ValueError(
            f"{name} has {given}, and the space is one array of shape {leaf.shape}; stack them or, for a table, "
            f"list the columns in the space's order: columns={{{name!r}: [...]}}"
        )
    return ValueError(f"{name} has no {leaf.name!r}, which the space has; the log has {given}")


def _shaped(label: str, values: np.ndarray, leaf: Leaf) -> np.ndarray:
    shape = values.shape[1:]
    if len(shape) == 3:  # A model behind VecTransposeImage has the channels on the other side.
        values = leaf.turned(values)
    if not has_shape(values, leaf.shape):
        raise ValueError(f"each row of {label} has shape {shape}; the space's is {leaf.shape}")
    return values.reshape(len(values), *leaf.shape)


def has_shape(values: np.ndarray, shape: tuple[int, ...]) -> bool:
    """Whether each row has this shape, or is flat, or differs only by axes of length 1."""
    return values.shape[1:] == (math.prod(shape),) or _long_axes(values.shape[1:]) == _long_axes(shape)


def _long_axes(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]


def _check(label: str, values: np.ndarray, leaf: Leaf, origin: Origin, *, bounded: bool = False) -> None:
    if fault := leaf.first_fault(values, bounded=bounded):
        row, reason = fault
        hint = "; are they in the environment's units?" if leaf.kind == "box" and "outside" in reason else ""
        raise ValueError(f"{origin.at(label, row)} = {reason}{hint}")


def _observations(name: str, field: Field, codec: ObservationCodec, origin: Origin) -> Arrays:
    found, arrays = _by_leaf(field, codec.leaves), {}
    for leaf in (leaf for leaf in codec.leaves if leaf.name not in found):
        raise _missing(name, field, leaf)
    found = codec.for_training(found)
    for leaf in codec.leaves:
        label = _label(name, leaf)
        values = _shaped(label, found[leaf.name], leaf)
        _check(label, values, leaf, origin)
        with np.errstate(invalid="ignore", over="ignore"):
            stored = np.ascontiguousarray(values, leaf.dtype)
        if values.dtype != leaf.dtype:
            lost = np.isinf(stored) if leaf.dtype.kind == "f" else stored != values
            _refuse(lost, label, f"has a value that the space's {leaf.dtype} cannot hold", origin)
        arrays[leaf.name] = stored
    return arrays


def _actions(field: Field, codec: ActionCodec, origin: Origin) -> np.ndarray:
    found = _by_leaf(field, codec.leaves)
    n_rows = len(next(iter(field.values())) if isinstance(field, dict) else field)

    def checked(leaf: Leaf, used: np.ndarray) -> np.ndarray:
        """The leaf's values, with the middle of its range on the rows that do not use it."""
        label = _label("actions", leaf)
        middle = (leaf.low + leaf.high) / 2 if leaf.dtype.kind == "f" else leaf.low  # Whole numbers need a whole one.
        if not leaf.size or not used.any():
            return np.broadcast_to(middle, (n_rows, *leaf.shape))
        if leaf.name not in found:
            raise _missing("actions", field, leaf)
        values = _shaped(label, found[leaf.name], leaf)
        if not used.all():
            values = np.where(used.reshape(n_rows, *(1,) * len(leaf.shape)), values, middle)
        _check(label, values, leaf, origin, bounded=True)
        return values

    always = np.ones(n_rows, bool)
    parts = {leaf.name: checked(leaf, always) for leaf in codec.leaves if leaf.kind != "box"}
    choice = None if codec.ownership is None else next(iter(parts.values())).ravel() - codec.starts[0]
    for owner, leaf in enumerate(leaf for leaf in codec.leaves if leaf.kind == "box"):
        parts[leaf.name] = checked(leaf, always if choice is None else choice == owner)
    return codec.encode(parts)


def _check_rows(legal: np.ndarray, actions: np.ndarray, origin: Origin) -> None:
    """Under ``choose_from``. Where no row was legal, whatever was logged becomes the choice of none."""
    has_choice, choices = legal.any(axis=1), actions[:, 0].astype(np.int64)
    actions[~has_choice] = -1
    is_legal = (choices >= 0) & legal[np.arange(len(legal)), choices]
    _refuse(has_choice & ~is_legal, "actions", "is not one of the legal rows of that step's observation", origin)


def _check_choices(mask: np.ndarray, actions: np.ndarray, codec: ActionCodec, origin: Origin) -> None:
    choices, forbidden = actions[:, : codec.n_branches].astype(np.int64), codec.is_forbidden(_rows(mask), actions)
    if forbidden.any():
        row, branch = np.argwhere(forbidden)[0]
        where = f" in branch {branch}" if codec.n_branches > 1 else ""
        raise ValueError(
            f"{origin.at('actions', row)} = {choices[row, branch] + codec.starts[branch]}{where} is forbidden by that "
            f"row's {MASK_KEY!r}; is the mask the one from before the step, with 1 for legal?"
        )
