"""The leaves of a space: its arrays, each with a name and the path that reaches it in a nested value."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np

Description = dict[str, Any]
Path = tuple[str | int, ...]


@dataclass(frozen=True, eq=False)
class Leaf:
    """One array of a space. ``low`` and ``high`` have its shape and are inclusive, for discrete values too."""

    name: str
    path: Path
    kind: Literal["box", "discrete", "binary"]
    shape: tuple[int, ...]
    dtype: np.dtype
    low: np.ndarray
    high: np.ndarray
    #: For a Sequence, which ``sets`` pads to this leaf's shape: one of its rows.
    row: "Leaf | None" = None
    #: Under ``choose_from``: true for the set, for the mask and for the action, which all go by the set's rows.
    by_row: bool = False

    @property
    def has_rows(self) -> bool:
        """Whether its first axis is padding and the rows of a set, of which ``predict`` takes any number."""
        return bool(self.shape) and (self.by_row or self.row is not None)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def counts(self) -> np.ndarray:
        """How many values each entry of a discrete or binary leaf takes, flattened."""
        return (self.high - self.low + 1).ravel()

    @cached_property
    def is_image(self) -> bool:
        """SB3's test: three axes of bytes from 0 to 255."""
        is_bytes = self.kind == "box" and len(self.shape) == 3 and self.dtype == np.uint8 and not self.has_rows
        return bool(is_bytes and (self.low == 0).all() and (self.high == 255).all())

    @cached_property
    def is_whole(self) -> bool:
        """Whether it is a Box of whole numbers."""
        return self.kind == "box" and self.dtype.kind != "f"

    def typed_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """``low`` and ``high`` in the leaf's own type, in which an integer's widest values stand for no bound."""
        if self.dtype.kind not in "iu":
            return self.low.astype(self.dtype), self.high.astype(self.dtype)
        limits = np.iinfo(self.dtype)
        low, high = (np.empty(self.shape, self.dtype) for _ in range(2))
        for typed, bound in ((low, self.low), (high, self.high)):
            is_widest = bound >= limits.max  # As a float, the largest 64-bit integer is one too large.
            typed[...] = np.where(is_widest, 0, np.maximum(bound, limits.min))
            typed[is_widest] = limits.max
        return low, high

    def pick(self, value: Any) -> Any:
        """This leaf's part of a nested value. Raises ``LookupError`` where there is none."""
        for step in self.path:
            if not isinstance(value, Mapping) and not (isinstance(step, int) and isinstance(value, tuple | list)):
                raise KeyError(step)
            value = value[step]  # type: ignore[index]
        return value

    def turned(self, images: np.ndarray) -> np.ndarray:
        """An image or a batch with its channels on this leaf's side, if they are on the other, as after a transpose."""
        if not self.is_image or images.ndim not in (3, 4) or images.shape[-3:] == self.shape:
            return images
        others = (np.moveaxis(images, -1, -3), np.moveaxis(images, -3, -1))
        return next((other for other in others if other.shape[-3:] == self.shape), images)

    def first_fault(self, values: np.ndarray, *, bounded: bool = False) -> tuple[int, str] | None:
        """The first row of a batch that holds a value this leaf cannot, and what is wrong with it.

        :param bounded: Hold a Box to its bounds, and to whole numbers if it has those. Observations often overstep.
        """
        exact = self.kind != "box" or self.is_image or (bounded and self.is_whole)
        low, high, tests = self.low, self.high, []
        if self.by_row and not self.shape:  # The choice of a row is -1 for none, and only training bounds it.
            low, high = low - 1, high if bounded else np.asarray(np.inf)
        if values.dtype.kind == "f":
            tests.append((~(np.abs(values) <= np.finfo(np.float32).max), "is not a finite float32"))
            if exact:
                tests.append((values != np.round(values), "is not a whole number"))
        if bounded or (exact and not (self.is_image and values.dtype == np.uint8)):
            # Bounds rounded to float32, or values rounded in a text file, miss by a little.
            slack = 0 if exact else 1e-5 * (high - low)
            tests.append(((values < low - slack) | (values > high + slack), None))  # type: ignore[arg-type]
        for failed, reason in tests:
            if failed.any():
                row, *entry = np.argwhere(failed)[0].tolist()
                reason = reason or f"is outside [{low[tuple(entry)]:g}, {high[tuple(entry)]:g}]"
                return row, f"{values[(row, *entry)].item():g}{f' at {entry}' if entry else ''} {reason}"
        return None


def numbers(name: str, value: Any) -> np.ndarray:
    """A part of an observation that a caller gave, as an array."""
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"observation {name!r} has rows of different lengths") from error
    if array.dtype.kind not in "biuf":
        raise ValueError(f"observation {name!r} must hold numbers, not {value!r:.80}")
    return array


def channels_last(shape: Sequence[int]) -> bool:
    """Whether a grid with three axes has its channels last: the two equal axes are its sides, else the two longest."""
    first, middle, last = shape
    if first != last and middle in (first, last):
        return first == middle
    return first > min(middle, last)


def children(description: Description) -> list[tuple[str | int, Description]] | None:
    """The keys and parts of a Dict or Tuple; None for a leaf."""
    if description["type"] == "Dict":
        return [(key, part) for key, part in description["spaces"]]
    return list(enumerate(description["spaces"])) if description["type"] == "Tuple" else None


def _walk(description: Description, path: Path) -> Iterator[tuple[Path, Description]]:
    parts = children(description)
    if parts is None:
        yield path, description
    for key, part in parts or ():
        yield from _walk(part, (*path, key))


def _names(paths: list[Path], root: str) -> dict[Path, str]:
    """Keys joined with dots. Of two paths with one name, the shorter keeps it and the other gets a suffix."""
    joined = {path: ".".join(map(str, path)) if path else root for path in paths}
    wished, owners = set(joined.values()), dict[str, Path]()
    for path in sorted(paths, key=lambda path: (len(path), repr(path))):
        name, suffix = joined[path], 1
        while name in owners or (suffix > 1 and name in wished):
            suffix += 1
            name = f"{joined[path]}_{suffix}"
        owners[name] = path
    return {path: name for name, path in owners.items()}


def _bound(value: Any, unbounded: float, shape: tuple[int, ...]) -> np.ndarray:
    bound = np.array(value, dtype=np.float64)  # None, JSON's stand-in for infinity, becomes NaN.
    return np.broadcast_to(np.where(np.isnan(bound), unbounded, bound), shape)


def _leaf(name: str, path: Path, description: Description) -> Leaf:
    make = partial(Leaf, name, path, by_row=description.get("by_row", False))
    if description["type"] == "Sequence":
        row = _leaf(name, path, description["row"])
        shape: tuple[int, ...] = (description["max_rows"], row.size + 1)
        low, high = np.append(np.minimum(row.low, 0), 0), np.append(np.maximum(row.high, 0), 1)
        return make("box", shape, np.dtype(np.float32), np.broadcast_to(low, shape), np.broadcast_to(high, shape), row)
    shape, dtype = tuple(description["shape"]), np.dtype(description["dtype"])
    if description["type"] == "Box":
        low, high = _bound(description["low"], -np.inf, shape), _bound(description["high"], np.inf, shape)
        return make("box", shape, dtype, low, high)
    if description["type"] == "MultiBinary":
        return make("binary", shape, dtype, np.zeros(shape, np.int64), np.ones(shape, np.int64))
    start = np.array(description["start"], np.int64)
    return make("discrete", shape, dtype, start, np.asarray(start + description["n"] - 1))


def leaves_of(description: Description, root: str) -> list[Leaf]:
    """A space's leaves, in its own order. A space that is itself a leaf gets the name ``root``."""
    found = dict(_walk(description, ()))
    names = _names(list(found), root)
    origins = description.get("paths", {})
    return [_leaf(names[path], tuple(origins.get(names[path], path)), part) for path, part in found.items()]


def assemble(description: Description, columns: Iterator[Iterable[Any]], n_rows: int) -> Iterable[Any]:
    """Nested values, whose leaves in the space's own order are the next items of ``columns``."""
    parts = children(description)
    if parts is None:
        return next(columns)
    rows = zip(*[assemble(part, columns, n_rows) for _, part in parts], strict=True) if parts else [()] * n_rows
    keys = [key for key, _ in parts]
    return (dict(zip(keys, row, strict=True)) for row in rows) if description["type"] == "Dict" else rows
