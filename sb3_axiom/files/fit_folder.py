"""The names in a folder that ``fit`` wrote, for the commands that must tell one without importing torch."""

import json
import zlib
from pathlib import Path

import numpy as np

from sb3_axiom.files.folders import recover
from sb3_axiom.runtime.checks import check_format_version
from sb3_axiom.runtime.checksum import verify_checksum

ESTIMATE_FORMAT = 2
POLICY, WEIGHTS, REPORT, ESTIMATE, OPTIONS, ROWS = FILES = (
    *("policy.onnx", "policy.safetensors"),
    *("report.html", "estimate.json", "options.yml", "rows.npy"),
)


def estimate_of(path: Path) -> Path | None:
    """The estimate that goes with a fit's folder, or with a policy in one. A damaged one is refused."""
    file = (path.parent if path.name in (POLICY, WEIGHTS) else path) / ESTIMATE
    if not file.is_file():
        return None
    recover(file.parent, FILES)
    verify_checksum(file, file.read_bytes())
    return file


def policy_in(path: Path) -> Path:
    """A fit's folder stands for its ONNX file, and any other path for itself."""
    return path / POLICY if path.is_dir() and estimate_of(path) else path


def rows_of(path: Path) -> np.ndarray | None:
    """The fingerprints of the rows that trained a policy in a fit's folder. A folder of version 1 has none."""
    if not (estimate := estimate_of(path)):
        return None
    stored = json.loads(estimate.read_bytes())
    check_format_version(estimate, "estimate", stored.get("format_version", 1), ESTIMATE_FORMAT)
    if (checksum := stored.get("rows_checksum")) is None:
        return None
    file = estimate.with_name(ROWS)
    if not file.exists():  # It was left out, as for someone who may not see the log.
        return None
    if zlib.crc32(file.read_bytes()) != checksum:
        raise ValueError(f"{file} is damaged, or is from another fit; restore it, or delete it")
    return np.load(file, allow_pickle=False)
