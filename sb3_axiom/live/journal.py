"""The journal: the steps since the last checkpoint. ``docs/formats.md`` describes its files."""

import json
import os
import time
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from sb3_axiom.files import check_format_version
from sb3_axiom.files.atomic import copy_permissions
from sb3_axiom.live.notices import Tell
from sb3_axiom.live.record import Record
from sb3_axiom.live.spool import Spool

JOURNAL_FORMAT = 1
#: The seconds between writes.
INTERVAL = 0.2
_LONGEST_HEADER = 10_000_000


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4, "little")


def files_in(folder: Path) -> list[tuple[int, Path]]:
    """Each with the number of its first step, in their order."""
    return sorted((int(x.stem), x) for x in folder.glob("*.journal") if x.stem.isascii() and x.stem.isdecimal())


def read(path: Path, record: Record, tell: Tell) -> Iterator[tuple[int, bytes]]:
    """The number of lanes and the bytes of each whole step. A kill may have cut the file short anywhere."""
    with open(path, "rb") as file:
        line, checksum = file.readline(_LONGEST_HEADER), file.read(4)
        if len(checksum) < 4 and b"\0" not in line:
            return
        if checksum != _checksum(line):
            return tell("damage", f"the header of {path} is damaged, so the run goes on without that file's steps")
        header = json.loads(line)
        check_format_version(path, "journal", header["format_version"], JOURNAL_FORMAT)
        if header["fields"] != record.layout:
            odd = [x for x in (*header["fields"], *record.layout) if (x in record.layout) != (x in header["fields"])]
            raise ValueError(
                f"the steps in {path} do not fit this model, first in {(odd or header['fields'])[0][0]!r}; build the model "
                "as it was then, and change it once it has resumed and closed"
            )
        while len(data := file.read(record.size + 4)) == record.size + 4:
            if data[-4:] == _checksum(data[:-4]):
                yield header["n_lanes"], data[:-4]
            else:
                tell("damage", f"a step in {path} is damaged, so the run goes on without it")


class Journal(Spool):
    """Appends steps, and begins a new file every so many seconds, so that a checkpoint can replace the old ones.

    :param like: The file whose permissions each gets.
    """

    def __init__(self, like: Path, record: Record, n_lanes: int, seconds: float, tell: Tell) -> None:
        header = {"format_version": JOURNAL_FORMAT, "n_lanes": n_lanes, "fields": record.layout}
        self._header, self._like, self._file_seconds, self._tell = (
            f"{json.dumps(header)}\n".encode(),
            like,
            seconds,
            tell,
        )
        self._file: BinaryIO | None = None
        self._path, self._began = like, 0.0
        super().__init__(self._append, INTERVAL)

    def _append(self, steps: list[bytes]) -> None:
        try:
            if self._file is None or time.monotonic() - self._began > self._file_seconds:
                self._close_file()
                self._like.parent.mkdir(parents=True, exist_ok=True)
                self._path = self._like.with_name(f"{int.from_bytes(steps[0][:8], 'little'):012}.journal")
                self._file, self._began, steps = self._path.open("wb"), time.monotonic(), [self._header, *steps]
                copy_permissions(self._like, self._path)
            self._file.write(b"".join(step + _checksum(step) for step in steps))
            self._file.flush()
            os.fsync(self._file.fileno())
        except OSError as error:
            self._close_file()  # It may end in half a step.
            self._tell(
                "journal",
                f"the journal in {self._like.parent} cannot be written ({error}). Acting and learning go on, but a crash "
                "would lose the steps from now until it can be written again",
            )

    def _close_file(self) -> None:
        file, self._file = self._file, None
        with suppress(OSError):
            if file:
                file.close()
        with suppress(OSError):
            if file and self._path.stat().st_size <= len(self._header) + 4:  # A full disk would get five a second.
                self._path.unlink()

    def close(self) -> None:
        super().close()
        self._close_file()
