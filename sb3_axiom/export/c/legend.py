"""The header's account of what each number means."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from sb3_axiom.checks import check_names
from sb3_axiom.export.c.layout import Layout, Port
from sb3_axiom.runtime import OnnxPolicy
from sb3_axiom.spaces import MASK_KEY, Codebook, Leaf

#: A larger array gets one line, unless its entries have names or units of their own.
_MOST_LINES = 64


def quoted(value: Any) -> str:
    """The user's text or data on one line, with nothing that could end a comment, open one or form a trigraph."""
    return repr(value).replace("*", r"\x2a").replace("??", r"?\x3f")


def legend(policy: OnnxPolicy, layout: Layout, units: Mapping[str, str | Sequence[str]]) -> list[str]:
    """A line for each place in ``observation`` and in ``action``."""
    codec, codebook = policy.action_codec, policy.codebook
    if not isinstance(units, Mapping):
        raise TypeError(f"units must be a dict such as {{'obs': ['°C', 'bar'], 'action': '%'}}, not {units!r}")
    check_names("units", units, [*(port.key for port in layout.inputs), *(leaf.name for leaf in codec.leaves)])
    frames = {leaf.name: leaf for leaf in policy.frames.codec.leaves} if policy.frames else {}
    lines = []
    for port in (port for port in layout.inputs if port.size):
        leaf = frames.get(port.key, port.leaf)
        if codebook and any(column.leaf == port.key != MASK_KEY for column in codebook.inputs):
            texts = _columns(codebook, port.key)
        elif leaf is None or port.key == MASK_KEY or leaf.has_rows:
            texts = [f"{quoted(port.key)} {list(port.shape[1:])}: {_meaning(port, policy.metadata['masked'])}"]
        else:
            texts = _entries(leaf, is_split=not isinstance(units.get(port.key, ""), str))
        lines += _placed("observation", port.start, port.size, texts, port.key, units.get(port.key))
    named = list(_decisions(codebook)) if codebook and codebook.actions else []
    for leaf in sorted((leaf for leaf in codec.leaves if leaf.size), key=lambda x: codec.columns[x.name].start):
        columns = codec.columns[leaf.name]
        texts = named[columns] or _entries(leaf, is_split=not isinstance(units.get(leaf.name, ""), str))
        lines += _placed("action", columns.start, leaf.size, texts, leaf.name, units.get(leaf.name))
    return lines


def _placed(array: str, start: int, size: int, texts: list[str], key: str, units: Any) -> list[str]:
    """:param texts: One for each entry, or one for all."""
    each = [units] * len(texts) if units is None or isinstance(units, str) else units
    if not isinstance(each, Sequence) or len(each) != len(texts):
        raise ValueError(f"units for {key!r} must be a text or a list of {len(texts)}, not {units!r}")
    places = range(start, start + size) if len(texts) == size else [f"{start}..{start + size - 1}"]
    return [
        f"{f'{array}[{place}]':<20} {text}{'' if unit is None else f', in {quoted(unit)}'}"
        for place, text, unit in zip(places, texts, each, strict=True)
    ]


def _span(leaf: Leaf, low: Any, high: Any) -> str:
    return f"{'a whole number ' * (leaf.dtype.kind != 'f')}from {low:.9g} to {high:.9g}"


def _entries(leaf: Leaf, is_split: bool) -> list[str]:
    if leaf.by_row:
        return [f"{quoted(leaf.name)}: the number of the chosen row, or -1 for none"]
    if leaf.size > _MOST_LINES and not is_split:
        return [f"{quoted(leaf.name)} {list(leaf.shape)}: each {_span(leaf, leaf.low.min(), leaf.high.max())}"]
    return [
        f"{quoted(leaf.name)}{list(at) if leaf.size > 1 else ''}: {_span(leaf, leaf.low[at], leaf.high[at])}"
        for at in np.ndindex(leaf.shape)
    ]


def _meaning(port: Port, is_masked: bool) -> str:
    if port.key == MASK_KEY:
        return "1 for each legal action and 0 for the others, with branches end to end" if is_masked else "0 or 1"
    if port.leaf is None:
        return "1 for each row that is present, and 0 for the others"
    row = port.leaf.row or port.leaf
    return f"row after row, each entry {_span(row, row.low.min(), row.high.max())}; fill unused rows with 0"


def _columns(codebook: Codebook, key: str) -> list[str]:
    """For a policy from a log, each entry by its column."""
    columns = [column for column in codebook.inputs if column.leaf == key]
    texts = []
    for column in columns:
        name = quoted(column.name)
        if column.categories is not None:
            texts += [f"1 if {name} is {quoted(category)}, or else 0" for category in column.categories]
            continue
        less = f" less {column.offset!r}, subtracted as doubles" if column.offset else ""
        had = "" if column.low is None else f": the log had {column.low!r} to {column.high!r}"
        texts.append(name + less + had + ("" if column.fill is None else f"; a blank counts as {column.fill!r}"))
    return texts + [f"1 if {quoted(column.name)} is blank, or else 0" for column in columns if column.had_blanks]


def _decisions(codebook: Codebook) -> Iterator[str]:
    """For a policy from a log, each number of the action: the choices, and then the parameters label by label."""
    labels: list[Any] = []
    for column in codebook.actions:
        if column.labels is not None and column.codes is not None:
            labels = column.labels
            pairs = (f"{code:g} is {quoted(label)}" for code, label in zip(column.codes, labels, strict=True))
            yield f"{quoted(column.name)}: {', '.join(pairs)}"
    for owner in range(n_owners := max(len(column.ranges) for column in codebook.actions)):
        for column in (column for column in codebook.actions if column.ranges):
            if (bounds := column.ranges[owner]) and bounds[0] < bounds[1]:
                under = f" under {quoted(labels[owner])}" if n_owners > 1 else ""
                step = f"; round it to {bounds[0]!r} plus a multiple of {column.step}" if column.step else ""
                yield f"{quoted(column.name)}{under}: from {bounds[0]!r} to {bounds[1]!r}{step}"
