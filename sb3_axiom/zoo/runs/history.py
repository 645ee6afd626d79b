"""What a run logs as it goes: episodes, metrics and evaluations.

Every record carries its step, so that a resumed run can drop exactly those that came after its checkpoint.
"""

import csv
import json
import math
import os
import time
from collections.abc import Callable
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.logger import KVWriter

from sb3_axiom.archive import open_arrays
from sb3_axiom.files import atomic_write
from sb3_axiom.zoo.runs.envs import info_keywords
from sb3_axiom.zoo.runs.folder import Run

STEP = "time/total_timesteps"
SECONDS = "time/seconds"


def whole_lines(path: Path) -> list[str]:
    """A log's lines, without a last one that was cut short."""
    return path.read_text(encoding="utf-8", errors="replace").split("\n")[:-1] if path.exists() else []


def _keep(path: Path, header: list[str], step_of: Callable[[str], int], step: int) -> list[str]:
    lines = whole_lines(path) if step else []
    rows = [line for line in lines[len(header) :] if step_of(line) <= step]
    with atomic_write(path) as file:
        file.write("".join(f"{line}\n" for line in (lines[: len(header)] or header) + rows).encode())
    return rows


def _cell(value: Any) -> Any:
    return " ".join(str(value).split())  # A row is one line.


class History(KVWriter):
    """Writes the monitor files, ``progress.json`` and ``evaluations.npz``. It is an output format of SB3's logger.

    The monitor files are written here and not by the envs, which may be on other machines.

    :param step: Where training starts. Later records are dropped.
    """

    def __init__(self, run: Run, step: int) -> None:
        self.run = run
        self.columns = ["r", "l", "t", *info_keywords(run.experiment.config)]
        header = [f"#{json.dumps({'t_start': time.time(), 'env_id': run.experiment.env})}"]
        header.append(",".join([*self.columns, "timestep"]))
        monitors = [run.folder / f"{index}.monitor.csv" for index in range(run.experiment.config["n_envs"])]
        episodes = [row for path in monitors for row in _keep(path, header, lambda row: int(row.split(",")[-1]), step)]
        metrics = _keep(run.progress, [], lambda row: json.loads(row)[STEP], step)
        # The time between a stop and its resumption is not counted.
        times = [float(row.split(",")[2]) for row in episodes] + [json.loads(row)[SECONDS] for row in metrics[-1:]]
        self._start = time.perf_counter() - max(times, default=0.0)
        self._files = [path.open("a", encoding="utf-8", newline="") for path in [*monitors, run.progress]]
        self.evaluations: dict[str, list[Any]] = {}
        if run.evaluations.exists():
            with open_arrays(run.evaluations) as stored:
                count = int((stored["timesteps"] <= step).sum())
                self.evaluations = {key: stored[key][:count].tolist() for key in stored if count}
            self._save_evaluations()

    @property
    def seconds(self) -> float:
        return round(time.perf_counter() - self._start, 6)

    def add_episode(self, env_index: int, episode: dict[str, Any], step: int) -> None:
        values = {**episode, "t": self.seconds}
        csv.writer(self._files[env_index], lineterminator="\n").writerow(
            [*(_cell(values[key]) for key in self.columns), step]
        )
        self._files[env_index].flush()

    def add_evaluation(self, step: int, columns: dict[str, list[Any]]) -> None:
        for key, value in {"timesteps": step, **columns}.items():
            self.evaluations.setdefault(key, []).append(value)
        self._save_evaluations()

    def _save_evaluations(self) -> None:
        if not self.evaluations:
            self.run.evaluations.unlink()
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
