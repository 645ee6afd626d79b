"""Sets of rows, of any size, as arrays of one size.

A ``Sequence(Box)`` is padded with rows of zeros, and each row gets a last column that is 1 if the row is present. A Box
that the action chooses from is padded already, and the action mask says which of its rows are present.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .leaves import Leaf, numbers


def with_flags(leaf: Leaf, rows: Any, n_rows: int | None = None) -> np.ndarray:
    """One value of a Sequence as ``[rows, width + 1]``, padded to at least ``n_rows``. It may have that form already."""
    assert leaf.row is not None
    values, width = numbers(leaf.name, rows), leaf.row.size
    is_flagged = values.shape[1:] == (width + 1,) and _has_flags(values)
    if not (is_flagged or values.shape[1:] == leaf.row.shape or values.shape == (0,)):
        raise _misshapen(leaf, values, leaf.row.shape)
    table = np.zeros((max(len(values), n_rows or 0), width + 1), np.float32)
    table[: len(values), width] = 1
    with np.errstate(over="ignore"):  # Whoever takes the table checks that it is finite.
        table[: len(values), : width + is_flagged] = values.reshape(len(values), width + is_flagged)
    return table


def _has_flags(table: np.ndarray) -> bool:
    count = np.count_nonzero(table[:, -1])
    return bool((table[:count, -1] == 1).all() and not table[count:].any())


def without_flags(leaf: Leaf, table: np.ndarray) -> np.ndarray:
    """One value as the env gave it: a Sequence's rows that are present, or any other leaf as it is."""
    if leaf.row is None:
        return table
    return table[table[:, -1] != 0, :-1].reshape(-1, *leaf.row.shape).astype(leaf.row.dtype)


def as_tables(leaf: Leaf, value: Any) -> tuple[list[np.ndarray], bool]:
    """The sets in what a caller gave for a leaf, and whether that was a batch of them."""
    row_shape = leaf.shape[1:] if leaf.row is None else leaf.row.shape
    shape = row_shape if (first := first_item(value)) is None else numbers(leaf.name, first).shape
    # In a batch, the first item is a set itself: with more axes than a row, in the padded form, or empty.
    is_batch = len(shape) > len(row_shape) or shape[1:] == leaf.shape[1:] != () or 0 in shape
    convert = _table if leaf.row is None else with_flags
    return [convert(leaf, rows) for rows in (value if is_batch else [value])], is_batch


def first_item(value: Any) -> Any:
    """Of a list, a tuple or an array; None if there is none."""
    has_items = isinstance(value, Sequence) or (isinstance(value, np.ndarray) and value.ndim)
    return value[0] if has_items and len(value) else None


def _table(leaf: Leaf, rows: Any) -> np.ndarray:
    values = numbers(leaf.name, rows)
    if values.shape != (0,) and (not values.ndim or values.shape[1:] != leaf.shape[1:]):
        raise _misshapen(leaf, values, leaf.shape[1:])
    return values.reshape(len(values), *leaf.shape[1:])


def _misshapen(leaf: Leaf, values: np.ndarray, row_shape: tuple[int, ...]) -> ValueError:
    expected = ", ".join(map(str, ("rows", *row_shape)))
    return ValueError(f"observation {leaf.name!r} has shape {values.shape}; expected ({expected})")


def stacked(tables: Sequence[np.ndarray], n_rows: int = 0) -> np.ndarray:
    """Tables as one batch, each padded with zeros to the longest, or to ``n_rows`` if that is more."""
    shape = (len(tables), max(n_rows, *map(len, tables)), *tables[0].shape[1:])
    batch = np.zeros(shape, np.result_type(*{table.dtype for table in tables}))
    for out, table in zip(batch, tables, strict=True):
        out[: len(table)] = table
    return batch


def presence_key(leaf: Leaf) -> str:
    """The input of an exported file that says which rows of a Sequence are present."""
    return f"{leaf.name}.present"


def for_file(sets: Sequence[Leaf], arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """A batch with each Sequence as the two inputs that an exported file has for it."""
    inputs = dict(arrays)
    for leaf in sets:
        if leaf.row is not None:
            table = arrays[leaf.name]
            inputs[leaf.name] = np.ascontiguousarray(table[..., :-1]).reshape(*table.shape[:2], *leaf.row.shape)
            inputs[presence_key(leaf)] = table[..., -1] != 0
    return inputs


def check_count(leaf: Leaf, count: int, is_chosen: bool | None) -> None:
    """Refuse more rows than training has room for.

    :param is_chosen: Whether the action chooses from them; None if that is not known.
    """
    if count > leaf.shape[0]:
        fixes = {
            True: f"make the action space Discrete({count}) or larger",
            False: f"raise max_rows to {count} or more",
        }
        fix = (
            f"{fixes[True]} or, if the set is only observed, {fixes[False]}" if is_chosen is None else fixes[is_chosen]
        )
        raise ValueError(
            f"observation {leaf.name!r} has {count} rows, and training has room for {leaf.shape[0]}; {fix}. Only predict "
            "and an exported file take any number"
        )
