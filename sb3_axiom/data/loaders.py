"""The built-in answer to the hook ``axiom_load_transitions``: which reader takes which source."""

import os
import re
import sys
import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from inspect import signature
from pathlib import Path
from typing import Any

from sb3_axiom.checks import check_names
from sb3_axiom.data.account import listed
from sb3_axiom.data.fields import Origin
from sb3_axiom.data.libraries import open_minari, read_minari, read_sb3_buffer
from sb3_axiom.data.npz import from_keys, read_npz
from sb3_axiom.data.tables.kinds import kind_of
from sb3_axiom.data.transitions import Transitions, errors_from


def load_builtin(source: Any) -> Transitions | None:
    """The steps in ``source``, or None if it is of no kind that is built in."""
    options: dict[str, Any] = {}
    if isinstance(source, Mapping) and "path" in source:
        options = dict(source)
        source = options.pop("path")
    if isinstance(source, str | os.PathLike):
        return _load_path(source, options)
    if isinstance(source, list | tuple) and source:
        return _load_several(source, options)
    if _is_instance(source, "pandas", "DataFrame"):
        check_names("Transitions.from_dataframe", options, _options_of(Transitions.from_dataframe))
        return Transitions.from_dataframe(source, **options)
    if isinstance(source, Transitions) or hasattr(source, "to_transitions"):
        check_names(f"loading a {type(source).__name__}", options, ())
        return source if isinstance(source, Transitions) else source.to_transitions()
    if _is_instance(source, "stable_baselines3.common.buffers", "ReplayBuffer"):
        return _load(type(source).__name__, read_sb3_buffer, source, options)
    if _is_instance(source, "minari", "MinariDataset"):
        return _load(source.id, read_minari, source, options)
    if isinstance(source, Mapping):
        return _load("the dict", from_keys, source, options)
    return None


def _load_path(source: str | os.PathLike[str], options: dict[str, Any]) -> Transitions | None:
    path, name = Path(source).expanduser(), os.fspath(source)
    if path.is_file():
        if is_table(path):
            return _load_tables(name, [source], options)
        if path.suffix.lower() == ".npz" or _holds_arrays(path):
            return _load(name, read_npz, path, options)
    elif is_minari_folder(path):
        return _load(name, read_minari, open_minari(path), options)
    elif isinstance(source, str) and re.fullmatch(r"[-\w]+(/[-\w]+)*-v\d+", source):
        return _load(name, read_minari, open_minari(source), options)
    return None


def _load_several(sources: Sequence[Any], options: dict[str, Any]) -> Transitions | None:
    if len(sources) == 1:
        return Transitions.load(sources[0], **options)
    paths = [source for source in sources if isinstance(source, str | os.PathLike)]
    for path in paths:
        if not Path(path).expanduser().exists():
            raise FileNotFoundError(f"{path}: no such file")
    if not is_table_source(sources):
        if not paths:
            return None
        raise ValueError(
            f"only tables are read together, and {next(x for x in sources if not is_table_source(x))} is none"
        )
    return _load_tables(listed([os.fspath(path) for path in paths], 3) or "the tables", sources, options)


def _load_tables(name: str, sources: Sequence[Any], options: dict[str, Any]) -> Transitions:
    from sb3_axiom.data.tables.reading import read_tables

    return _load(name, read_tables, sources, options)


def is_table(path: Path) -> bool:
    return path.is_file() and kind_of(path) is not None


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
    try:
        with zipfile.ZipFile(path) as archive:
            return any(name.endswith(".npy") for name in archive.namelist())
    except zipfile.BadZipFile:
        return False


def _is_instance(value: Any, module: str, name: str) -> bool:
    """``isinstance`` without the import: a library that is not loaded has no instances."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def _options_of(reader: Callable[..., Any]) -> list[str]:
    return list(signature(reader).parameters)[1:]


def _load(name: str, reader: Callable[..., dict[str, Any]], source: Any, options: dict[str, Any]) -> Transitions:
    check_names(f"the reader of {name}", options, _options_of(reader))
    with errors_from(name):
        fields = reader(source, **options)
        origin = replace(fields.pop("origin", Origin()), source=name)
        return Transitions.from_arrays(**fields, origin=origin)
