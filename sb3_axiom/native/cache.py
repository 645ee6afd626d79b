"""Compiled code between runs. Any number of processes may share a folder, and any entry may be lost or damaged."""

import hashlib
import os
import uuid
from contextlib import suppress
from pathlib import Path

#: How many entries a folder keeps. They have a few kB each.
MAX_ENTRIES = 8192


def read(path: Path, key: str) -> bytes | None:
    """What was written there under this key, which must hold all that the code depends on."""
    with suppress(OSError):
        content = path.read_bytes()
        if content[:32] == _checksum(key, content[32:]):
            with suppress(OSError):
                os.utime(path)
            return content[32:]
    return None


def write(path: Path, key: str, data: bytes) -> None:
    """A full or read-only disk costs the next run its compilation, and no more."""
    partial = path.with_name(f"{uuid.uuid4().hex}.tmp")
    with suppress(OSError):
        try:
            path.parent.mkdir(exist_ok=True)
            partial.write_bytes(_checksum(key, data) + data)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def trim(folder: Path) -> None:
    """From a folder that is full, delete the quarter that has gone unused for longest."""
    with suppress(OSError):  # Another process is doing the same.
        if len(entries := list(os.scandir(folder))) > MAX_ENTRIES:
            for entry in sorted(entries, key=lambda entry: entry.stat().st_mtime_ns)[: -MAX_ENTRIES * 3 // 4]:
                Path(entry).unlink()


def _checksum(key: str, data: bytes) -> bytes:
    return hashlib.sha256(hashlib.sha256(key.encode()).digest() + data).digest()
