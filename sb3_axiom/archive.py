"""Nested plain values and arrays inside a zip file, as JSON and ``.npy`` entries: no pickle."""

import json
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np

_ARRAY = "$array"


def write_tree(archive: zipfile.ZipFile, name: str, tree: Any) -> None:
    """Write ``<name>.json``, in which ``{"$array": entry}`` stands for each array."""
    entries: list[str] = []

    def store(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, Mapping):
            return dict(value)
        if not isinstance(value, np.ndarray):
            raise TypeError(f"{name} may hold arrays, numbers, text, lists and dicts, not a {type(value).__name__}")
        entries.append(f"{name}/{len(entries)}.npy")
        with archive.open(entries[-1], "w", force_zip64=True) as file:
            np.lib.format.write_array(file, value, allow_pickle=False)
        return {_ARRAY: entries[-1]}

    archive.writestr(f"{name}.json", json.dumps(tree, default=store))


def read_tree(archive: zipfile.ZipFile, name: str) -> Any:
    """The inverse of ``write_tree``. Tuples come back as lists."""

    def restore(value: dict[str, Any]) -> Any:
        if _ARRAY not in value:
            return value
        with archive.open(value[_ARRAY]) as file:
            return np.lib.format.read_array(file, allow_pickle=False)

    return json.loads(archive.read(f"{name}.json"), object_hook=restore)
