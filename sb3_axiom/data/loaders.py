"""The built-in answer to the hook ``axiom_load_transitions``: which reader takes which source."""

import dataclasses
import os
import re
import sys
import zipfile
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from itertools import groupby
from pathlib import Path
from typing import Any

from sb3_axiom.checks import check_names
from sb3_axiom.data.account import listed
from sb3_axiom.data.fields import Origin
from sb3_axiom.data.libraries import read_minari, read_sb3_buffer
from sb3_axiom.data.npz import from_keys, read_npz
from sb3_axiom.data.tables.kinds import kind_of
from sb3_axiom.data.tables.options import TableOptions
from sb3_axiom.data.transitions import Transitions, errors_from, split_options


def load_builtin(source: Any) -> Transitions | None:
    """The steps in ``source``, or None if it is of no kind that is built in."""
    if (parts := split_sources(source)) is not None:
        # A mistyped path is tried first, since it parts the tables or leaves their options to other readers.
        order = sorted(range(len(parts)), key=lambda at: not _is_unknown_path(split_options(parts[at])[0]))
        logs = {at: Transitions.load(parts[at]) for at in order}
        return Transitions.concatenate(logs[at] for at in sorted(logs))
    source, options = split_options(source)
    sources = _flattened(source)
    paths = [os.fspath(each) for each in sources if isinstance(each, str | os.PathLike)]
    if is_table_source(sources):
        from sb3_axiom.data.tables.reading import read_tables

        check_names("the reader of tables", options, [field.name for field in dataclasses.fields(TableOptions)])
        return _load(listed(paths, 3), read_tables, sources, **options)
    if isinstance(source, Transitions) or hasattr(source, "to_transitions"):
        check_names(f"loading a {type(source).__name__}", options, ())
        return source if isinstance(source, Transitions) else source.to_transitions()
    if (found := _reader_of(source)) is not None:
        check_names(f"the reader of {found[0]}", options, ())
    return found and _load(*found, source)


def split_sources(source: Any) -> list[Any] | None:
    """The sources in a list, each with the options that are meant for it. None for one source, or for tables alone.

    Tables that stand side by side stay together, since an episode may run on from one to the next.
    """
    source, options = split_options(source)
    if not isinstance(source, list | tuple) or is_table_source(source):
        return None
    parts: list[tuple[Any, dict[str, Any]]] = []
    for are_tables, group in groupby(_flattened(source), is_table_source):
        sources = list(group)
        parts += map(split_options, [sources] if are_tables else sources)
    # Options are for the tables. With no table they go to every reader, which refuses those that it does not know.
    takes = [is_table_source(path) for path, _ in parts]
    given = [options | own if x or not any(takes) else own for x, (_, own) in zip(takes, parts, strict=True)]
    return [{"path": path, **own} if own else path for (path, _), own in zip(parts, given, strict=True)]


def _flattened(sources: Any) -> list[Any]:
    return (
        [each for source in sources for each in _flattened(source)] if isinstance(sources, list | tuple) else [sources]
    )


def _is_unknown_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) and not is_table_source(source) and _reader_of(source) is None


def _reader_of(source: Any) -> tuple[str, Callable[..., dict[str, Any]]] | None:
    """What errors call a source that is no table, and its reader."""
    if isinstance(source, str | os.PathLike):
        path, name = Path(source).expanduser(), os.fspath(source)
        if path.is_file():
            return (name, read_npz) if path.suffix.lower() == ".npz" or _holds_arrays(path) else None
        is_id = isinstance(source, str) and re.fullmatch(r"[-\w]+(/[-\w]+)*-v\d+", source)
        return (name, read_minari) if is_id or is_minari_folder(path) else None
    if _is_instance(source, "stable_baselines3.common.buffers", "ReplayBuffer"):
        return type(source).__name__, read_sb3_buffer
    if _is_instance(source, "minari", "MinariDataset"):
        return source.id, read_minari
    return ("the dict", from_keys) if isinstance(source, Mapping) else None


def is_table(path: Path) -> bool:
    return path.exists() and kind_of(path) is not None


def is_table_source(source: Any) -> bool:
    """Whether this is a DataFrame, the path of a table, or a list of those."""
    if isinstance(source, list | tuple):
        return bool(source) and all(map(is_table_source, source))
    if isinstance(source, str | os.PathLike):
        return is_table(Path(source).expanduser())
    return _is_instance(source, "pandas", "DataFrame")


def is_minari_folder(path: Path) -> bool:
    return (path / "data" / "metadata.json").is_file()


def _holds_arrays(path: Path) -> bool:
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return any(name.endswith(".npy") for name in archive.namelist())
    return False


def _is_instance(value: Any, module: str, name: str) -> bool:
    """``isinstance`` without the import: a library that is not loaded has no instances."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def _load(name: str, reader: Callable[..., dict[str, Any]], source: Any, **options: Any) -> Transitions:
    with errors_from(name) if name else nullcontext():
        fields = reader(source, **options)
        origin = dataclasses.replace(fields.pop("origin", Origin()), source=name or None)
        return Transitions.from_arrays(**fields, origin=origin)
