"""What a run logs as it goes: episodes, metrics and evaluations.

Every record carries its step, so that a resumed run can drop exactly those that came after its checkpoint. What is
left of a damaged log is read, with a warning that names it.
"""

import csv
import io
import json
import math
import os
import time
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from numbers import Real
from pathlib import Path
from typing import Any, TextIO, TypeVar

import numpy as np
from stable_baselines3.common.logger import KVWriter

from sb3_axiom.files import atomic_write
from sb3_axiom.files.archive import open_arrays
from sb3_axiom.zoo.runs.envs import info_column, info_keywords
from sb3_axiom.zoo.runs.folder import Run

STEP = "time/total_timesteps"
SECONDS = "time/seconds"
#: The mean reward of a step, which is logged while no episode ends.
STEP_REWARD = "rollout/step_rew_mean"
Row = TypeVar("Row")


def whole_lines(path: Path) -> list[str]:
    """A log's lines, without a last one that was cut short."""
    return path.read_text(encoding="utf-8-sig", errors="replace").split("\n")[:-1] if path.exists() else []


def _sound(path: Path, lines: list[str], parse: Callable[[str], Row]) -> list[Row]:
    """What ``parse`` makes of each line that it can read."""
    rows, lines = [], [line for line in lines if line.strip()]
    for line in lines:
        with suppress(ValueError, TypeError, LookupError, csv.Error):
            rows += [] if "\0" in line else [parse(line)]  # A crash can leave zeros in the place of any part.
    if lost := len(lines) - len(rows):
        warnings.warn(f"{path} has {lost} damaged line{'s' * (lost > 1)}, left out", stacklevel=2)
    return rows


def read_metrics(run: Run) -> list[dict[str, float]]:
    """The rows of ``progress.json``."""

    def parse(line: str) -> dict[str, float]:
        row = json.loads(line)
        return {**row, STEP: int(row[STEP]), SECONDS: float(row[SECONDS])}

    return _sound(run.progress, whole_lines(run.progress), parse)


def _columns(run: Run) -> list[str]:
    return ["r", "l", "t", *map(info_column, info_keywords(run.experiment.config)), "timestep"]


def read_episodes(run: Run, path: Path) -> list[dict[str, str]]:
    """The rows of one of a run's monitor files."""
    lines = whole_lines(path)
    header = [line for line in lines if line.startswith(("#", "r,l,t"))]
    columns = next(csv.reader(header[-1:]), []) if run.from_rl_zoo else _columns(run)

    def parse(line: str) -> dict[str, str]:
        row = dict(zip(columns, next(csv.reader([line])), strict=True))
        float(row["r"]), int(row["l"]), float(row["t"]), int(row.get("timestep", 0))
        return row

    return _sound(path, [line for line in lines if line not in header], parse)


def read_evaluations(run: Run) -> dict[str, list[Any]]:
    """The arrays of ``evaluations.npz``, or none."""
    try:
        with open_arrays(run.evaluations) as stored:
            return {key: stored[key].tolist() for key in ("timesteps", "results", *stored)}
    except FileNotFoundError:
        pass
    except (KeyError, zipfile.BadZipFile, zlib.error):
        warnings.warn(f"{run.evaluations} is damaged, so the evaluations in it are left out", stacklevel=2)
    return {}


def csv_cell(value: Any) -> str:
    """A value on one line. Text that a spreadsheet would take for a formula gets an apostrophe in front."""
    text = " ".join(str(value).splitlines())
    with suppress(ValueError):
        float(text)
        return text
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _csv_line(cells: Iterable[Any]) -> str:
    line = io.StringIO()
    csv.writer(line, lineterminator="\n").writerow(map(csv_cell, cells))
    return line.getvalue()


def _start_log(path: Path, lines: Iterable[str]) -> TextIO:
    with atomic_write(path) as file:
        file.write("".join(lines).encode())
    return path.open("a", encoding="utf-8", newline="")


class History(KVWriter):
    """Writes the monitor files, ``progress.json`` and ``evaluations.npz``. It is an output format of SB3's logger.

    The monitor files are written here and not by the envs, which may be on other machines.

    :param step: Where training starts. Later records are dropped.
    """

    def __init__(self, run: Run, step: int) -> None:
        self.run, self.columns = run, _columns(run)
        monitors = [run.folder / f"{index}.monitor.csv" for index in range(run.experiment.config["n_envs"])]
        episodes = [[row for row in read_episodes(run, path) if int(row["timestep"]) <= step] for path in monitors]
        metrics = [row for row in read_metrics(run) if row[STEP] <= step] if step else []
        # The time between a stop and its resumption is not counted.
        seconds = max([0.0, *(float(row["t"]) for rows in episodes for row in rows), *(x[SECONDS] for x in metrics)])
        self._start = time.perf_counter() - seconds
        header = [f"#{json.dumps({'t_start': time.time() - seconds, 'env_id': run.experiment.env})}\n"]
        header.append(_csv_line(self.columns))
        self._files = [
            _start_log(path, [*header, *map(self._line, rows)]) for path, rows in zip(monitors, episodes, strict=True)
        ]
        self._files.append(_start_log(run.progress, (json.dumps(row) + "\n" for row in metrics)))
        stored = read_evaluations(run)
        count = sum(each <= step for each in stored.get("timesteps", ()))
        self.evaluations = {key: rows[:count] for key, rows in stored.items() if count}
        self._save_evaluations()

    def _line(self, episode: dict[str, Any]) -> str:
        return _csv_line(episode[column] for column in self.columns)

    @property
    def seconds(self) -> float:
        return round(time.perf_counter() - self._start, 6)

    def add_episode(self, env_index: int, episode: dict[str, Any], step: int) -> None:
        self._files[env_index].write(self._line({**episode, "t": self.seconds, "timestep": step}))
        self._files[env_index].flush()

    def add_evaluation(self, step: int, columns: dict[str, list[Any]]) -> None:
        """An array that this evaluation or the earlier ones lack gets zeros there, as where no episode was a success."""
        count, row = len(self.evaluations.get("timesteps", ())), {"timesteps": step, **columns}
        for key, rows in (dict.fromkeys(row, ()) | self.evaluations).items():
            zeros = np.zeros_like(rows[0] if rows else row[key]).tolist()
            self.evaluations[key] = [*(rows or [zeros] * count), row.get(key, zeros)]
        self._save_evaluations()

    def _save_evaluations(self) -> None:
        if not self.evaluations:
            self.run.evaluations.unlink(missing_ok=True)
            return
        arrays: dict[str, Any] = {key: np.array(rows) for key, rows in self.evaluations.items()}
        with atomic_write(self.run.evaluations) as file:
            np.savez(file, **arrays)

    def write(self, key_values: dict[str, Any], key_excluded: dict[str, tuple[str, ...]], step: int = 0) -> None:
        numbers = {key: float(value) for key, value in key_values.items() if isinstance(value, Real)}
        row = {key: value for key, value in numbers.items() if math.isfinite(value)}
        self._files[-1].write(json.dumps({**row, STEP: step, SECONDS: self.seconds}) + "\n")
        self._files[-1].flush()

    def sync(self) -> None:
        """Put the logs on disk, so that no checkpoint gets there ahead of them."""
        for file in self._files:
            os.fsync(file.fileno())

    def close(self) -> None:
        for file in self._files:
            file.close()
