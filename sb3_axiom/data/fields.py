"""The fields of a log: their spellings, and their values as arrays with one row a step."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from sb3_axiom.spaces import Arrays

#: One array, or one for each leaf of a Dict or Tuple.
Field = np.ndarray | Arrays

_SPELLINGS = {
    "observations": "observation obs states state",
    "next_observations": "next_observation next_obs next_states next_state obs_next new_obs",
    "actions": "action acts",
    "rewards": "reward rews",
    "terminations": "termination terminated terminateds terminals terminal",
    "truncations": "truncation truncated truncateds timeouts timeout",
    "dones": "done dones_float episode_terminals episode_end end_of_episode",
    "not_dones": "not_done",
    "episode_starts": "episode_start is_first",
    "is_last": "",
    "infos": "info",
}
#: The field that each spelling stands for.
FIELDS = {spelling: field for field, others in _SPELLINGS.items() for spelling in (field, *others.split())}
#: The fields that say how an episode ends, and all that mark where.
FLAGS = ("terminations", "truncations", "dones")
END_MARKS = (*FLAGS, "not_dones", "episode_starts", "is_last")
#: Names for the episode or the machine that a row belongs to.
EPISODE_NAMES = {
    *(name + end for name in ("episode", "machine", "device", "env") for end in ("", "_id", "id")),
    *(
        name + end
        for name in ("episode", "eps", "traj", "trajectory", "mdp")
        for end in ("_id", "_ids", "_index", "_idx")
    ),
}
#: The key in ``infos`` of the chance that the logged action had. It is 0 where that is unknown.
PROBABILITY_KEY = "action_probability"
#: The names of two columns in a ``Context``, which no header has.
CLOCK, MACHINE = "\0clock", "\0machine"


class IfPresent(str):
    """The name of a column that a table need not have."""


class Context(NamedTuple):
    """What a table says beside its steps: the ``CLOCK``, the ``MACHINE``, and the columns that were passed over."""

    #: A DataFrame.
    cells: Any
    #: Each step's row in that.
    rows: np.ndarray

    def frame(self) -> Any:
        """The cells, with a row for each step."""
        return self.cells.iloc[self.rows].reset_index(drop=True)


class Lost(NamedTuple):
    """The rewards of the rows that the reader dropped."""

    n_known: int = 0
    total: float = 0.0
    #: How many were blank beside a known action, and how many of those in a log where that depends on the action.
    n_blank: int = 0
    n_selective: int = 0

    def plus(self, *others: "Lost") -> "Lost":
        return Lost(*map(sum, zip(self, *others, strict=True)))


_NOTHING = Lost()


@dataclass(frozen=True, eq=False)
class Origin:
    """Where a log came from, so that an error can point into the user's own file."""

    source: str | None = None
    #: Each step's place in the source, where steps were dropped or put in order.
    rows: np.ndarray | None = None
    #: Whether those places are the lines of a text file.
    in_lines: bool = False
    #: For several files: the origin of each step's own.
    files: np.ndarray | None = None
    context: Context | None = None
    lost: Lost = _NOTHING

    def at(self, field: str, row: Any) -> str:
        place = row if self.rows is None else self.rows[row]
        if self.files is not None:
            return f"{self.files[row].at(field, place)} of {self.files[row].source}"
        return f"{field} on line {place}" if self.in_lines else f"{field}[{place}]"

    def take(self, index: np.ndarray) -> "Origin":
        files = None if self.files is None else self.files[index]
        context = self.context and Context(self.context.cells, self.context.rows[index])
        return replace(self, rows=index if self.rows is None else self.rows[index], files=files, context=context)

    def losing(self, lost: Lost) -> "Origin":
        return replace(self, lost=self.lost.plus(lost))

    def by_file(self) -> "list[Origin]":
        if self.files is None or self.rows is None:
            return [replace(self, source=None)]
        return [file.take(self.rows[self.files == file]) for file in dict.fromkeys(self.files)]


def joined_context(origins: Sequence[Origin], lengths: Sequence[int]) -> Context | None:
    """That of several logs end to end. A column that one of them lacks is blank there."""
    if not any(origin.context for origin in origins):
        return None
    import pandas as pd

    pairs = zip(origins, lengths, strict=True)
    frames = [x.context.frame() if x.context else pd.DataFrame(index=range(n)) for x, n in pairs]
    return Context(pd.concat(frames, ignore_index=True), np.arange(sum(lengths)))


def loose(name: object) -> str:
    """A name without its case, spacing and punctuation: ``Next Obs`` and ``next_obs`` are the same."""
    return re.sub(r"[\W_]+", "_", unicodedata.normalize("NFKC", str(name)).casefold()).strip("_")


def foreign_marks(names: Iterable[Any]) -> dict[str, Any]:
    """By field, the names that mark an episode's end without being a plain spelling of that field."""
    keys = {loose(name): name for name in names}
    plain, marks = {FIELDS.get(key) for key in keys}, {}
    for key, name in keys.items():
        field = FIELDS.get(re.sub("^(is|next|(infos?_)?time_?limit)_?", "", key))
        # TorchRL's "done" is about the observation before the step, and its "next.done" about the one after.
        if field in FLAGS and (field not in plain or key.startswith("next")):
            marks[field] = name
    if {"done", "terminal"} <= keys.keys() and keys.keys() & {"pscore", "step_per_trajectory"}:
        marks["truncations"] = keys["terminal"]  # In SCOPE-RL it says that the step limit was reached.
    if {"masks", "dones_float"} <= keys.keys():
        marks["not_dones"] = keys["masks"]  # As in jaxrl.
    return marks


def apply(function: Callable[[np.ndarray], np.ndarray], field: Field) -> Field:
    """Call ``function`` on each leaf."""
    return {key: function(values) for key, values in field.items()} if isinstance(field, dict) else function(field)


def take(field: Field, index: np.ndarray) -> Any:
    return apply(lambda values: values.take(index, axis=0), field)


def named(name: str, field: Field) -> Arrays:
    """A field's arrays under their keys in an ``.npz`` file."""
    return {f"{name}/{key}": values for key, values in field.items()} if isinstance(field, dict) else {name: field}


def check_lengths(fields: Mapping[str, Field]) -> int:
    """The number of rows, which every array must share."""
    lengths = {key: len(values) for name, field in fields.items() for key, values in named(name, field).items()}
    ((usual, _),) = Counter(lengths.values()).most_common(1)
    for key, length in lengths.items():
        if length != usual:
            other = next(name for name in lengths if lengths[name] == usual)
            raise ValueError(f"{key} has {length} rows and {other} has {usual}; each needs one row for each step")
    if not usual:
        raise ValueError("the log is empty: it has no steps")
    return usual


def as_field(name: str, value: Any) -> Field:
    """An array or arrays by leaf name, from a batch in any nesting or from a list with one value a step."""
    leaves: Arrays = {}
    for path, part in _walk(name, value, ()):
        if not path:
            return _as_array(name, part)
        key = ".".join(map(str, path))
        if key in leaves:
            raise ValueError(f"two parts of {name} are both named {key!r}; give a flat dict, named as wrap_env does")
        leaves[key] = _as_array(f"{name}/{key}", part)
    if not leaves:
        raise ValueError(f"{name} is empty: it has no arrays")
    return leaves


def _walk(name: str, value: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if isinstance(value, list) and value and isinstance(value[0], Mapping | tuple) and not _is_vector(value[0]):
        value = _by_key(name, value)
    if isinstance(value, tuple) and not _is_vector(value):
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        for key, part in value.items():
            yield from _walk(name, part, (*path, key))
    else:
        yield path, value


def _is_vector(value: Any) -> bool:
    return isinstance(value, tuple) and all(np.isscalar(entry) for entry in value)


def _by_key(name: str, rows: list[Any]) -> dict[Any, list[Any]]:
    parts = [row if isinstance(row, Mapping) else dict(enumerate(row if np.iterable(row) else ())) for row in rows]
    for index, key in ((index, key) for index, row in enumerate(parts) for key in parts[0] if key not in row):
        raise ValueError(f"{name}[{index}] has no part {key!r}, which {name}[0] has")
    return {key: [row[key] for row in parts] for key in parts[0]}


def _as_array(name: str, value: Any) -> np.ndarray:
    if isinstance(value, list):
        shape = next((np.shape(row) for row in value if row is not None), ())
        value = [np.full(shape, np.nan) if row is None else row for row in value]
    with suppress(ValueError, TypeError):
        array = np.asarray(value)
        if array.dtype.kind in "biufO" and array.ndim:
            return array.astype(np.float64) if array.dtype == object else array
    shapes = [np.array(row, dtype=object).shape for row in value] if np.iterable(value) else []
    for index in (index for index, shape in enumerate(shapes) if shape != shapes[0]):
        raise ValueError(f"{name}[{index}] has shape {shapes[index]} and {name}[0] has {shapes[0]}; they must agree")
    raise ValueError(f"{name} must hold numbers, one row for each step, not {value!r:.80}")


def as_column(name: str, value: Any) -> np.ndarray:
    """One number a row, from ``(N,)`` or ``(N, 1)``."""
    array = _as_array(name, value)
    if array.size != len(array):
        raise ValueError(f"{name} has shape {array.shape}; expected one number for each step")
    return array.reshape(len(array))


def as_flags(name: str, value: Any, origin: Origin) -> np.ndarray:
    column = as_column(name, value)
    wrong = (column != 0) & (column != 1)
    if wrong.any():
        row = int(wrong.argmax())
        raise ValueError(f"{origin.at(name, row)} = {column[row]:g}; a flag must be 0 or 1")
    return column.astype(bool)


def as_infos(infos: Mapping[str, Any] | None) -> Arrays:
    if infos is not None and not isinstance(infos, Mapping):
        raise ValueError(f"infos must be a dict with one array for each key, not a {type(infos).__name__}")
    return {key: as_column(f"infos/{key}", values) for key, values in (infos or {}).items()}


def numeric_infos(infos: Any) -> Arrays:
    """Those ``info`` fields that hold one number a row."""
    arrays = {key: np.asarray(values) for key, values in infos.items()} if isinstance(infos, Mapping) else {}
    return {key: x for key, x in arrays.items() if x.dtype.kind in "biuf" and x.ndim and x.size == len(x)}
