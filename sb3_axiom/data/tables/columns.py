"""Which columns of a table hold which field: by their names, or by the user's mapping."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from sb3_axiom.checks import suggestion
from sb3_axiom.data.fields import END_MARKS, EPISODE_NAMES, FIELDS, IfPresent, foreign_marks, loose
from sb3_axiom.data.tables.options import TableOptions
from sb3_axiom.spaces import MASK_KEY, by_name

#: Names of a column that counts the steps.
COUNTERS = ("step", "timestep", "time_step")
_ORDER_NAMES = (*COUNTERS, "timestamp", "datetime", "date", "time")
#: No column is taken for the probabilities by its name: a "propensity" is often that of the treatment, taken or not.
_NAMEABLE = FIELDS | {"probabilities": "probabilities"}
_MASKS = {MASK_KEY: "observations", f"next_{MASK_KEY}": "next_observations"}
# A spelling, then perhaps a leaf's key, then perhaps an index: obs0, Next Obs 1, observations/arm.angle[2].
_PREFIXES = {spelling.replace("_", ""): spelling for spelling in sorted([*FIELDS, *_MASKS], key=len, reverse=True)}
_NAME = re.compile(
    f"({'|'.join(name.replace('_', '[_.]?') for name in _PREFIXES.values())})" + r"(?:_?(\d+)|[_.](.+?)(?:_(\d+))?)?"
)

#: A column's position, several for a vector, or either for each leaf.
Columns = int | list[int] | dict[str, Any]


class Layout:
    """Where a table keeps each thing, as positions in its header."""

    def __init__(self, header: list[Any], options: TableOptions) -> None:
        self.header, self._exact, self._near = header, defaultdict(list), defaultdict(list)
        for at, name in enumerate(header):
            self._exact[str(name)].append(at)
            self._near[loose(name)].append(at)
        fields = {}
        for name, given in (options.columns or {}).items():
            if (field := _NAMEABLE.get(loose(name))) is None:
                raise ValueError(f"columns names no field {name!r}; {suggestion(name, set(_NAMEABLE.values()))}")
            if self._is_missed(given):
                continue
            is_listed = field == "infos" and not isinstance(given, Mapping)
            fields[field] = mapped(self._position, {x: x for x in flattened(given)} if is_listed else given)
        #: The fields, and ``episode`` and ``order``, whose columns the user has named, if only as ``[]``.
        self.named = {*fields, *(role for role in ("episode", "order") if getattr(options, role) is not None)}
        self.episode, self.order = self.positions(options.episode), self.positions(options.order)
        self.outcomes = self.positions([name for name in flattened(options.outcomes) if not self._is_missed(name)])
        if both := {*self.outcomes} & {*flattened(fields.get("observations")), *flattened(fields.get("actions"))}:
            raise ValueError(f"outcomes names {self.names(min(both))[0]!r}, which is an observation or an action too")
        taken = {*flattened(fields), *self.episode, *self.order}
        free = {at: name for at, name in enumerate(header) if at not in taken}
        if options.episode is None:
            self.episode = [at for at, name in free.items() if loose(name) in EPISODE_NAMES]
        if options.order is None:
            clocks = {name: at for name in _ORDER_NAMES for at in self._near.get(name, ()) if at in free}
            self.order = list(clocks.values())[: None if next(iter(clocks), None) == "date" else 1]
        self.fields = _completed(fields, header, free)
        self.values, self.actions = list(flattened(self.fields)), list(flattened(self.fields["actions"]))
        self.reward = next(flattened(self.fields["rewards"]))
        self.used = sorted({*self.values, *self.episode, *self.order})

    def _is_missed(self, name: Any) -> bool:
        return isinstance(name, IfPresent) and loose(name) not in self._near

    def _position(self, name: Any) -> int:
        if not (matches := self._exact.get(str(name)) or self._near.get(loose(name))):
            hint = "columns go by name, unless a file is read with header=False; " * isinstance(name, int)
            raise ValueError(f"there is no column {name!r}; {hint}{suggestion(name, filter(None, self._exact)):.400}")
        if len(matches) > 1:
            raise ValueError(f"{len(matches)} columns are named {name!r}; rename all but one")
        return matches[0]

    def positions(self, names: Any) -> list[int]:
        return list(flattened(mapped(self._position, names)))

    def names(self, columns: Any) -> list[str]:
        return [str(self.header[at]).strip() or f"(column {at + 1})" for at in flattened(columns)]


def flattened(columns: Any) -> Iterator[Any]:
    """Each column of a column, a list or a mapping."""
    if isinstance(columns, Mapping | list | tuple):
        for part in columns.values() if isinstance(columns, Mapping) else columns:
            yield from flattened(part)
    elif columns is not None:
        yield columns


def mapped(function: Callable[[Any], Any], columns: Any) -> Any:
    """``function`` of each column, in the same arrangement. The keys of nested mappings are joined with dots."""
    if isinstance(columns, Mapping):
        leaves: dict[str, Any] = {}
        for key, part in ((key, mapped(function, part)) for key, part in columns.items()):
            leaves |= {f"{key}.{inner}": x for inner, x in part.items()} if isinstance(part, dict) else {str(key): part}
        return leaves
    if isinstance(columns, Iterable) and not isinstance(columns, str):
        return [mapped(function, part) for part in columns]
    return [] if columns is None else function(columns)


def parse_name(name: object) -> tuple[str, str | None, int | None] | None:
    """The field (or mask), key and index that a column's name spells, if any."""
    text = ".".join(loose(part) for part in str(name).split("."))
    if text.replace("_", "") == "istrap":
        return "infos", "is_trap", None
    if not (match := _NAME.fullmatch(text)):
        return None
    spelling, key, index = _PREFIXES[re.sub("[_.]", "", match[1])], match[3], match[2] or match[4]
    field = FIELDS.get(spelling, spelling)
    if field == "infos":
        return (field, text[match.start(3) :], None) if key else None
    if field in ("rewards", *END_MARKS) and (key or index):
        return None
    return field, key, None if index is None else int(index)


def _completed(fields: dict[str, Any], header: list[Any], free: dict[int, Any]) -> dict[str, Columns]:
    """The user's fields, and those that the names of the ``free`` columns spell."""
    after = {follows(name): at for at, name in free.items()}

    def twin(at: int) -> int | None:
        parsed = parse_name(header[at])
        return after.get(parsed[1:] if parsed and parsed[0] == "observations" else loose(header[at]))

    if (inputs := [*flattened(fields.get("observations"))]) and None not in map(twin, inputs):
        fields.setdefault("next_observations", mapped(twin, fields["observations"]))
    marks = {field: header.index(name) for field, name in foreign_marks(header).items()}
    fields = {field: at for field, at in marks.items() if at in free} | fields
    fields = _by_name({at: name for at, name in free.items() if at not in marks.values()}, skip=set(fields)) | fields
    fields = {field: at for field, at in fields.items() if at not in ([], {})}
    for mask, field in _MASKS.items():
        if (found := fields.pop(mask, None)) is not None and field in fields:
            fields[field] = by_name(fields[field]) | {MASK_KEY: by_name(fields[field]).get(MASK_KEY, found)}
    for field in (field for field in ("observations", "actions", "rewards") if field not in fields):
        names = f"{[name for name in header if name != '']!s:.400}"
        raise ValueError(f"no column holds the {field} among {names}; name theirs with columns={{{field!r}: ...}}")
    return fields


def follows(name: object) -> Any:
    """What ``next_level``, ``level_next`` or ``new_obs_0`` is the next value of, as a key. None for other names."""
    if (parsed := parse_name(name)) and parsed[0] == "next_observations":
        return parsed[1:]
    match = re.fullmatch("next_?(.+)|(.+?)_?next", loose(name))
    return match and (match[1] or match[2])


def _by_name(names: dict[int, Any], skip: set[str]) -> dict[str, Columns]:
    groups: dict[str, dict[str | None, dict[int | None, int]]] = {}
    for at, name in names.items():
        if (parsed := parse_name(name)) is None or parsed[0] in skip:
            continue
        field, key, index = parsed
        first = groups.setdefault(field, {}).setdefault(key, {}).setdefault(index, at)
        if first != at:
            raise ValueError(f"the columns {names[first]!r} and {name!r} both hold the {field}; choose with columns=")
    return {field: _field(field, leaves, names) for field, leaves in groups.items()}


def _field(field: str, leaves: dict[Any, dict[Any, int]], names: dict[int, Any]) -> Columns:
    def vector(entries: dict[Any, int]) -> int | list[int]:
        if list(entries) == [None]:
            return entries[None]
        if None in entries or sorted(entries) not in (list(range(len(entries))), list(range(1, len(entries) + 1))):
            raise unclear
        return [entries[index] for index in sorted(entries)]

    unclear = ValueError(
        f"the columns {[names[at] for at in flattened(leaves)]} do not make up the {field}: one is missing or does "
        f"not belong; list the right ones with columns={{{field!r}: [...]}}"
    )
    unnamed = leaves.get(None, {})
    if list(leaves) == [None]:
        return vector(unnamed)
    if None in unnamed:
        raise unclear
    # Beside action_1_0 and action_1_1, action_0 is a Tuple's first part.
    parts = {str(index): at for index, at in unnamed.items()}
    return {**parts, **{key: vector(entries) for key, entries in leaves.items() if key is not None}}
