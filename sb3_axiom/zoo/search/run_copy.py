"""A run's folder, copied to a node that does not share it."""

from collections.abc import Iterable
from pathlib import Path

from sb3_axiom.files import atomic_write
from sb3_axiom.files.folders import lock
from sb3_axiom.zoo.search.home import Home

#: The size of each file and the time of its last change, by its name in the folder.
Stamps = dict[str, tuple[int, int]]
# Each vouches for the files before it, so a folder can be resumed wherever the writing is cut short.
_WRITTEN_LAST = {"checkpoint.zip": 1, "result.json": 2}


class RunCopy:
    """Fetches the folder ``original`` from ``home``, into a folder of the same name under ``parent``."""

    def __init__(self, home: Home, original: Path, parent: Path) -> None:
        self.home, self.original, self.folder = home, original, parent / original.name
        files, self._at_home = home.call(_fetch, original)
        _write(self.folder, files)
        self._sent = _stamps(self.folder)

    def send(self) -> None:
        """Bring the original up to date."""
        now = _stamps(self.folder)
        changed = _read(self.folder, [name for name in now if now[name] != self._sent.get(name)])
        self._at_home = self.home.call(_store, self.original, self._at_home, changed, self._sent.keys() - now.keys())
        self._sent = now


def _fetch(folder: Path) -> tuple[dict[str, bytes], Stamps]:
    with lock(folder):
        stamps = _stamps(folder)
        return _read(folder, stamps), stamps


def _store(folder: Path, expected: Stamps, changed: dict[str, bytes], removed: set[str]) -> Stamps:
    with lock(folder):
        if _stamps(folder) != expected:
            raise ValueError(f"another process has written to {folder} since this one began to train it")
        _write(folder, changed)
        for name in removed:
            (folder / name).unlink()
        return _stamps(folder)


def _stamps(folder: Path) -> Stamps:
    files = {path.relative_to(folder).as_posix(): path.stat() for path in folder.rglob("[!.]*") if path.is_file()}
    return {name: (status.st_size, status.st_mtime_ns) for name, status in files.items()}


def _read(folder: Path, names: Iterable[str]) -> dict[str, bytes]:
    return {name: (folder / name).read_bytes() for name in names}


def _write(folder: Path, files: dict[str, bytes]) -> None:
    for name in sorted(files, key=lambda name: _WRITTEN_LAST.get(name, 0)):
        with atomic_write(folder / name) as file:
            file.write(files[name])
