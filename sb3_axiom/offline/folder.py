"""The folder that a ``Fit`` is saved as. ``docs/formats.md`` describes it."""

import io
import json
import math
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from sb3_axiom.export import export_onnx, save_safetensors
from sb3_axiom.files import PathLike, atomic_write
from sb3_axiom.files.fit_folder import ESTIMATE, ESTIMATE_FORMAT, FILES, OPTIONS, POLICY, REPORT, ROWS, WEIGHTS
from sb3_axiom.files.folders import atomic_folder
from sb3_axiom.offline.logs import RECOGNISED
from sb3_axiom.offline.report import render
from sb3_axiom.offline.report.page import Fitted
from sb3_axiom.runtime.checksum import BLANK_CHECKSUM, CHECKSUM_KEY, with_checksum
from sb3_axiom.runtime.spaces.codebook import LISTED_ROLES
from sb3_axiom.zoo.config.yaml_files import write_yaml


def check_folder(folder: PathLike) -> None:
    """Refuse a place that cannot be written, before the time to fit is spent."""
    path = Path(folder).expanduser().resolve()
    nearest = next(each for each in (path, *path.parents) if each.exists())
    if not nearest.is_dir():
        raise NotADirectoryError(f"{nearest} is a file; give the name of a folder")
    if not os.access(nearest, os.W_OK):
        raise PermissionError(f"{nearest} cannot be written to; give another folder")


def finite(value: Any) -> Any:
    """A value with null for each infinity and NaN, which JSON lacks."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _rows(fit: Fitted) -> bytes:
    np.save(file := io.BytesIO(), np.concatenate([np.zeros(0, np.uint32), *fit.model._axiom.training_rows]))
    return file.getvalue()


def summary(fit: Fitted) -> dict[str, Any]:
    """What ``estimate.json`` holds."""
    candidates = [candidate.to_dict() for candidate in fit.candidates]
    baselines = [{"action": action, **estimate.to_dict()} for action, estimate in fit.baselines.items()]
    parts: dict[str, Any] = {"candidates": candidates, "baselines": baselines, "account": fit.log.account.to_dict()}
    parts |= {"memory": fit.model.memory, "rows_checksum": zlib.crc32(_rows(fit))}
    return finite({"format_version": ESTIMATE_FORMAT, **fit.estimate.to_dict(), **parts})


def _resolved(fit: Fitted) -> dict[str, Any]:
    """The options that the fit itself can tell."""
    options: dict[str, Any] = {"gamma": fit.estimate.gamma, "seed": fit.seed}
    codebook = fit.log.codebook
    if any(note.kind == RECOGNISED for note in fit.log.account.notes):
        options["one_step"] = True
    if codebook and codebook.roles and len({column.leaf for column in codebook.inputs}) == 1 and codebook.actions:
        options["observations"] = [column.name for column in codebook.inputs]
        options["actions"] = [column.name for column in codebook.actions]
        options |= {role: x if role in LISTED_ROLES else x[0] for role, x in codebook.roles.items()}
        if categories := [column.name for column in codebook.inputs if column.categories is not None]:
            options["categories"] = categories
        options.pop("dones", None)  # Such a column is found by its name.
    return options


def save_fit(fit: Fitted, folder: PathLike, options: Mapping[str, Any] | None = None) -> Path:
    """Write the policy, the report, the estimate and the options. An earlier folder stays whole until all are written."""
    check_folder(folder)
    stamp = {key: finite(fit.estimate.to_dict()[key]) for key in ("verdict", "gain", "interval", "coverage")}
    with atomic_folder(Path(folder).expanduser(), FILES) as staged:
        export_onnx(fit.model, staged / POLICY, metadata={"estimate": stamp})
        save_safetensors(fit.model, staged / WEIGHTS)
        write_yaml(staged / OPTIONS, _resolved(fit) | dict(options or {}))
        figures = json.dumps(summary(fit) | {CHECKSUM_KEY: BLANK_CHECKSUM}, indent=2).encode()
        report = render(fit).encode(errors="replace")
        for name, content in ((REPORT, report), (ROWS, _rows(fit)), (ESTIMATE, with_checksum(figures))):
            with atomic_write(staged / name) as file:
                file.write(content)
    return Path(folder)
