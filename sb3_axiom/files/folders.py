"""Replacing a set of files together, so that a failure leaves the earlier set whole; and keeping a folder to one writer."""

import shutil
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import filelock

from sb3_axiom.files.atomic import PathLike, copy_permissions, replace
from sb3_axiom.files.partials import abandoned, partial_path

#: A folder with this suffix exists only while files are being renamed, and holds copies of those that were there.
_BACKUP = ".earlier"
_LOCK_SECONDS = 3


def lock(folder: Path, refusal: str = "") -> AbstractContextManager[object]:
    """Hold a folder against a second writer. Any thread may release it, and the system frees a dead process's lock."""
    try:
        return filelock.FileLock(folder / ".lock", thread_local=False).acquire(timeout=_LOCK_SECONDS)
    except filelock.Timeout:
        raise ValueError(refusal or f"another process is still training in {folder}") from None


@contextmanager
def atomic_folder(path: PathLike, names: Collection[str]) -> Iterator[Path]:
    """An empty folder in which to write these files. They take the place of those in ``path`` once the block has finished.

    A new folder appears in one step. In one that exists the files are renamed in turn, and put back if that fails: at
    once, or after a kill by ``recover``. The permissions stay, and other files are never touched.
    """
    target = Path(path).resolve()
    recover(target, names)
    is_new = not target.exists()
    with partial_path(target if is_new else target / target.name) as staged:
        staged.mkdir(0o777 if is_new else 0o700)
        yield staged
        if target.exists():
            _replace_each(staged, target, names)
        else:
            replace(staged, target)


def recover(folder: Path, names: Collection[str]) -> None:
    """Put the earlier files back, if a writer was killed while it was replacing them."""
    for backup in abandoned(folder, _BACKUP):
        _put_back(backup, folder, names)


def _replace_each(staged: Path, target: Path, names: Collection[str]) -> None:
    copies, backup = staged / _BACKUP, (target / staged.name).with_suffix(_BACKUP)
    copies.mkdir(0o700)
    added = [name for name in names if not (target / name).exists()]
    for name in set(names).difference(added):
        shutil.copyfile(target / name, copies / name)
        copy_permissions(target / name, copies / name)
        copy_permissions(target / name, staged / name)
    try:
        replace(copies, backup)
        for name in names:
            replace(staged / name, target / name)
        replace(backup, copies)
    except BaseException:
        if backup.exists():
            for name in added:
                (target / name).unlink(missing_ok=True)
            # The file that could not be replaced cannot be put back either.
            _put_back(backup, target, [name for name in names if not (staged / name).exists()])
        raise


def _put_back(backup: Path, folder: Path, names: Collection[str]) -> None:
    for name in names:
        if (backup / name).exists():
            replace(backup / name, folder / name)
    shutil.rmtree(backup)
