"""Which files hold a table, told without importing pandas."""

import zipfile
from pathlib import Path

_TEXT = (".csv", ".tsv", ".txt")
_KINDS = {".parquet": "parquet", ".pq": "parquet", ".xlsx": "excel", ".xlsm": "excel", ".xls": "excel", ".ods": "excel"}


def kind_of(path: Path) -> str | None:
    """``"text"``, ``"parquet"``, ``"excel"``, or the suffix of a compressed text file. None for any other file."""
    suffix = path.suffix.lower()
    if suffix in _TEXT:
        return None if zipfile.is_zipfile(path) else "text"
    if suffix in (".gz", ".bz2", ".xz") and Path(path.stem).suffix.lower() in _TEXT:
        return suffix
    if suffix == ".zip" and zipfile.is_zipfile(path):
        try:
            with zipfile.ZipFile(path) as archive:
                names = members(archive)
        except zipfile.BadZipFile:
            return None
        return suffix if len(names) == 1 and Path(names[0]).suffix.lower() in _TEXT else None
    return _KINDS.get(suffix)


def members(archive: zipfile.ZipFile) -> list[str]:
    """The files in a zip, but for those that macOS adds."""
    return [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]
