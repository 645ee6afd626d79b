"""Gymnasium's spaces to and from the plain JSON that the codecs read and our files store."""

import copy
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np
from gymnasium import spaces

from sb3_axiom.runtime.checks import suggestion
from sb3_axiom.runtime.spaces.leaves import Description, Path, leaves_of
from sb3_axiom.runtime.spaces.observations import MASK_KEY, PLAIN_KEY, ObservationCodec, by_name


class FlatDict(spaces.Dict):
    """A Dict of leaves that remembers where each lay in the environment's own observation."""

    paths: dict[str, Path]


class PaddedSequence(spaces.Box):
    """A ``Sequence(Box)`` as a VecEnv carries it: padded to ``max_rows``, with a last column that is 1 in the rows present."""

    def __init__(self, row: spaces.Box, max_rows: int) -> None:
        self.row = row
        (leaf,) = leaves_of({"type": "Sequence", "row": describe(row), "max_rows": max_rows}, PLAIN_KEY)
        super().__init__(*leaf.typed_bounds(), leaf.shape, leaf.dtype.type)

    def sample(self, *args: Any, **kwargs: Any) -> np.ndarray:
        """A set of a random size, in this form."""
        table = super().sample(*args, **kwargs)
        table[:, -1] = 1
        table[self.np_random.integers(len(table) + 1) :] = 0
        return table


def describe(space: spaces.Space, role: str = "observation", path: Path = ()) -> Description:
    """A space as JSON, in which null stands for an infinite bound.

    :param role: "observation" or "action", for the error about a part that is not supported.
    """
    if isinstance(space, spaces.Dict):
        parts = [[key, describe(part, role, (*path, key))] for key, part in space.spaces.items()]
        origins = {"paths": {key: list(at) for key, at in space.paths.items()}} if isinstance(space, FlatDict) else {}
        return {"type": "Dict", "spaces": parts, **origins}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "spaces": [describe(part, role, (*path, i)) for i, part in enumerate(space.spaces)]}
    fields: Description
    by_row = {"by_row": True} if getattr(space, "by_row", False) else {}
    if isinstance(space, PaddedSequence):
        return {"type": "Sequence", "row": describe(space.row), "max_rows": space.shape[0], **by_row}
    if role == "observation" and _is_set(space):  # It has no rows until ``flatten`` gives it some.
        return {"type": "Sequence", "row": describe(space.feature_space), "max_rows": 0}  # type: ignore[attr-defined]
    if isinstance(space, spaces.Box):
        fields = {
            "type": "Box",
            "low": _bound(space.low, space.bounded_below),
            "high": _bound(space.high, space.bounded_above),
        }
    elif isinstance(space, spaces.Discrete):
        fields = {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
    elif isinstance(space, spaces.MultiDiscrete):
        fields = {"type": "MultiDiscrete", "n": space.nvec.tolist(), "start": space.start.tolist()}
    elif isinstance(space, spaces.MultiBinary):
        fields = {"type": "MultiBinary"}
    else:
        raise ValueError(_unsupported(space, role, path))
    return {**fields, "shape": [int(n) for n in space.shape or ()], "dtype": np.dtype(space.dtype).name, **by_row}


def _is_set(space: spaces.Space) -> bool:
    row = space.feature_space if isinstance(space, spaces.Sequence) else None
    return isinstance(row, spaces.Box) and bool(row.shape) and row.low.size > 0


def _bound(bound: np.ndarray, is_bounded: np.ndarray) -> Any:
    if not bound.size:
        return 0.0
    # An integer Box holds its type's widest value for an infinite bound.
    is_finite = np.isfinite(bound) if bound.dtype.kind == "f" else is_bounded
    values = np.where(is_finite, bound.astype(np.float64), None)  # type: ignore[call-overload]
    return values.flat[0] if (bound == bound.flat[0]).all() else values.tolist()


def _unsupported(space: spaces.Space, role: str, path: Path) -> str:
    where = f"{role} key {'.'.join(map(str, path))!r}" if path else f"the {role} space"
    if role == "action":
        fix = "convert it with gymnasium.wrappers.TransformAction"
    elif isinstance(space, spaces.Sequence):
        return (
            f"{where} is a Sequence of {space.feature_space}, which is not supported; make each of its rows one Box with a "
            "shape such as (3,), for instance with gymnasium.wrappers.TransformObservation"
        )
    elif len(path) == 1:
        fix = "drop it with gymnasium.wrappers.FilterObservation(env, [the keys to keep])"
    else:
        fix = "drop or encode it with gymnasium.wrappers.FilterObservation or TransformObservation"
    return (
        f"{where} is a {type(space).__name__}, which is not supported (Box, Discrete, MultiDiscrete, MultiBinary, "
        f"{'Sequence of Box, ' * (role == 'observation')}and Dict or Tuple of these are); {fix}"
    )


def build(description: Description) -> spaces.Space:
    """The inverse of ``describe``."""
    kind = description["type"]
    if description.get("by_row"):
        return _by_row(build({**description, "by_row": False}))
    if kind == "Sequence":
        return PaddedSequence(build(description["row"]), description["max_rows"])  # type: ignore[arg-type]
    if kind == "Dict":
        parts = [(key, build(part)) for key, part in description["spaces"]]  # A list keeps its order; a dict is sorted.
        if "paths" not in description:
            return spaces.Dict(parts)
        flat = FlatDict(parts)
        flat.paths = {key: tuple(path) for key, path in description["paths"].items()}
        return flat
    if kind == "Tuple":
        return spaces.Tuple([build(part) for part in description["spaces"]])
    (leaf,) = leaves_of(description, PLAIN_KEY)
    if kind == "Box":
        box = spaces.Box(*leaf.typed_bounds(), leaf.shape, leaf.dtype.type)
        box.bounded_below, box.bounded_above = np.isfinite(leaf.low), np.isfinite(leaf.high)
        return box
    if kind == "MultiBinary":
        return spaces.MultiBinary(leaf.shape[0] if len(leaf.shape) == 1 else leaf.shape)
    if kind == "MultiDiscrete":
        return spaces.MultiDiscrete(description["n"], leaf.dtype.type, start=description["start"])
    space: spaces.Discrete = spaces.Discrete(description["n"], start=description["start"])
    space.dtype = leaf.dtype
    return space


def is_flat(space: spaces.Space) -> bool:
    """Whether observations are one array, or arrays under text keys: the forms that a model takes from a VecEnv."""
    if isinstance(space, spaces.Dict):
        nested = (spaces.Dict, spaces.Tuple, spaces.Sequence)
        return all(isinstance(key, str) and not isinstance(part, nested) for key, part in space.spaces.items())
    return not isinstance(space, spaces.Tuple | spaces.Sequence)


def flatten(space: spaces.Space, n_actions: int | None = None, n_rows: Mapping[str, int] = {}) -> spaces.Space:
    """An observation space with no nesting and, given ``n_actions``, with a mask of that length beside the rest.

    :param n_rows: To how many rows each Sequence is padded, by its name.
    """
    description = describe(space)
    if is_flat(space) and n_actions is None:
        return space
    leaves = leaves_of(description, PLAIN_KEY)
    parts = [(leaf.name, _part(space, leaf.path)) for leaf in leaves]
    parts = [(name, _padded(name, part, n_rows)) for name, part in parts]
    paths = {leaf.name: leaf.path for leaf in leaves}
    if n_actions is None and not leaves[0].path:
        return parts[0][1]
    if n_actions is not None:
        parts.append((MASK_KEY, spaces.MultiBinary(n_actions)))
        paths[MASK_KEY] = (MASK_KEY,)
    flat = FlatDict(parts)
    flat.paths = paths
    return flat


def _padded(name: str, space: Any, n_rows: Mapping[str, int]) -> spaces.Space:
    if not isinstance(space, spaces.Sequence):
        return space
    if name not in n_rows:
        refuse_unsized(name)
    return PaddedSequence(space.feature_space, n_rows[name])  # type: ignore[arg-type]


def refuse_unsized(name: str) -> NoReturn:
    raise ValueError(
        f"observation {name!r} is a Sequence; give choose_from={name!r} if the action is one of its rows, or else max_rows, "
        "the most rows that it has in training"
    )


def row_counts(
    space: spaces.Space, action_space: spaces.Space, choose_from: str | None = None, max_rows: int | None = None
) -> dict[str, int]:
    """The ``n_rows`` of ``flatten``, for a model's arguments of these names."""
    leaves = ObservationCodec(describe(space)).inputs
    counts = {x.name: max_rows for x in leaves if x.row and max_rows is not None}
    if choose_from is None:
        return counts
    if isinstance(action_space, spaces.Discrete) and action_space.start == 0:
        tables = [x.name for x in leaves if x.kind == "box" and x.shape]
        if choose_from not in tables:
            raise ValueError(
                f"choose_from={choose_from!r} names no Sequence or Box of the observation; {suggestion(choose_from, tables)}"
            )
        return counts | {choose_from: int(action_space.n)}
    raise ValueError(
        f"choose_from needs a Discrete action space that starts at 0, for the rows, and not {action_space}"
    )


def choosing_from(name: str, space: Any, action_space: spaces.Space) -> tuple[spaces.Space, spaces.Space]:
    """Copies of a flat observation space and of the action space, which say that the action is a row of that leaf."""
    n_rows = row_counts(space, action_space, name)[name]
    table: Any = space[name] if isinstance(space, spaces.Dict) else space
    if table.shape[0] != n_rows:
        fix = f"give wrap_env choose_from={name!r} too" if isinstance(table, PaddedSequence) else "make the two equal"
        raise ValueError(
            f"observation {name!r} has {table.shape[0]} rows, and the action space is {action_space}; {fix}"
        )
    if not isinstance(space, spaces.Dict):
        return _by_row(space), _by_row(action_space)
    marked = copy.copy(space)
    marked.spaces = {key: _by_row(part) if key in (name, MASK_KEY) else part for key, part in space.spaces.items()}
    return marked, _by_row(action_space)


def has_other_rows(space: Any, other: Any) -> bool:
    """Whether ``other`` is a model's flat observation space, but for the number of rows in its sets."""
    ours, theirs = (ObservationCodec(describe(x)).leaves for x in (space, other))
    parts = [by_name(getattr(x, "spaces", x)) for x in (space, other)]
    if parts[0].keys() != parts[1].keys():
        return False
    shapes = {leaf.name: leaf.shape for leaf in theirs}
    resized = {x.name for x in ours if x.has_rows and x.shape != shapes[x.name] and x.shape[1:] == shapes[x.name][1:]}
    return bool(resized) and all(parts[0][name] == parts[1][name] for name in parts[0].keys() - resized)


def _by_row(space: Any) -> spaces.Space:
    marked = copy.copy(space)
    marked.by_row = True
    return marked


def _part(space: Any, path: Path) -> spaces.Space:
    return _part(space[path[0]], path[1:]) if path else space
