"""A study's journal: Optuna's file of one JSON record a line, mended after a crash and reached from any node."""

import json
import warnings
from itertools import takewhile
from pathlib import Path
from typing import Any

from optuna.storages.journal import BaseJournalBackend, JournalFileBackend, JournalFileOpenLock

from sb3_axiom.zoo.search.home import Home


def open_journal(path: Path, home: Home | None = None) -> BaseJournalBackend:
    """:param home: In a job on Ray, the way to the file."""
    if home and not home.is_here:
        return _DistantJournal(path, home)
    if path.exists():
        _mend(path)
    return _file(path)


def _file(path: Path) -> JournalFileBackend:
    return JournalFileBackend(str(path), JournalFileOpenLock(str(path)))


def _mend(path: Path) -> None:
    """Set aside all from the first broken record on. Optuna would append to it, and later ones count on earlier ones."""
    lock = JournalFileOpenLock(str(path))
    lock.acquire()
    try:
        with path.open("r+b") as file:
            whole = sum(map(len, takewhile(_is_record, file)))
            file.seek(whole)
            if rest := file.read():
                kept = path.with_name(f"{path.name}.damaged")
                with kept.open("ab") as aside:
                    aside.write(rest)
                file.truncate(whole)
                warnings.warn(
                    f"{path} was cut short or damaged, so the study goes on without its last {len(rest):,} bytes, "
                    f"which are now in {kept.name}",
                    stacklevel=2,
                )
    finally:
        lock.release()


def _is_record(line: bytes) -> bool:
    try:
        return line.endswith(b"\n") and isinstance(json.loads(line), dict)
    except ValueError:
        return False


class _DistantJournal(BaseJournalBackend):
    def __init__(self, path: Path, home: Home) -> None:
        self.path, self.home = path, home

    def read_logs(self, log_number_from: int) -> list[dict[str, Any]]:
        return self.home.call(_read, self.path, log_number_from)

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        self.home.call(_append, self.path, logs)


def _read(path: Path, start: int) -> list[dict[str, Any]]:
    return list(_file(path).read_logs(start))


def _append(path: Path, records: list[dict[str, Any]]) -> None:
    _file(path).append_logs(records)
