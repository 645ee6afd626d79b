"""Writing files without ever losing the earlier one, and refusing those from a newer release."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

PathLike = str | os.PathLike[str]


@contextmanager
def atomic_write(path: PathLike) -> Iterator[BinaryIO]:
    """Open a file that takes the place of ``path`` only once the block has finished and the bytes are on disk."""
    target = Path(path).resolve()
    if target.is_dir():
        raise IsADirectoryError(f"{path} is a folder; give the name of a file")
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)


def check_format_version(source: object, kind: str, found: int, supported: int) -> None:
    """Refuse a file whose format is newer than the one this release writes."""
    if found > supported:
        raise ValueError(
            f"{source} has {kind} format {found}, and this release reads up to format {supported}; upgrade sb3-axiom"
        )
