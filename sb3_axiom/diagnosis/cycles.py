"""Cutting episodes into cycles: runs of steps that lead back to the observation that they began from."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from sb3_axiom.diagnosis.evidence import Evidence

_MOST_STEPS = 30_000


class Cycles(NamedTuple):
    #: The steps that were looked at, and the number of each one's cycle, or -1 for a step that led somewhere new.
    rows: np.ndarray
    numbers: np.ndarray
    #: For each cycle: its steps, and the sum of their rewards.
    steps: list[list[int]]
    gains: np.ndarray
    #: For each input: whether it was left out of the comparison.
    ignored: np.ndarray


def find_cycles(run: Evidence) -> Cycles:
    """Erase each episode's loops as they close. Clocks, counters and noise never come back, so they are left out."""
    rows = np.arange(max(len(run) - _MOST_STEPS, 0), len(run))
    ignored = run.clocks | run.counters | run.noise
    numbers, steps = np.full(len(rows), -1), []
    if run.moves[~ignored].any():
        before, after = (
            (x[rows][:, ~ignored] + 0.0) for x in (run.observations, run.next_observations)
        )  # -0.0 is 0.0.
        path: list[int] = []
        for at, row in enumerate(rows.tolist()):
            if not at or not run.time[row]:
                path, depths = [], {before[at].tobytes(): 0}
            path.append(row)
            depth = depths.setdefault(after[at].tobytes(), len(path))
            if depth < len(path) and not run.terminated[row]:
                steps.append(path[depth:])
                numbers[np.subtract(path[depth:], rows[0])] = len(steps) - 1
                del path[depth:]
                while len(depths) > depth + 1:
                    depths.popitem()
    gains = np.bincount(numbers + 1, run.rewards[rows], len(steps) + 1)[1:]
    sizes = np.bincount(numbers + 1, np.abs(run.rewards[rows]), len(steps) + 1)[1:]
    return Cycles(rows, numbers, steps, np.where(np.abs(gains) > 1e-4 * sizes, gains, 0), ignored)  # Less is rounding.


def by_pattern(run: Evidence, cycles: Cycles, chosen: np.ndarray) -> list[list[int]]:
    """The chosen cycles in groups that earn the same rewards, and the group that has earned most first."""
    groups = defaultdict(list)
    for number in chosen.tolist():
        groups[tuple(sorted(run.rewards[cycles.steps[number]].round(5)))].append(number)
    return sorted(groups.values(), key=lambda group: -cycles.gains[group].sum())
