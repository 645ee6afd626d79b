"""Knowing the rows that trained a model when they come back to judge it, without keeping the rows."""

import zlib
from typing import NamedTuple

import numpy as np

from sb3_axiom.data.encoding import EncodedSteps

#: The lengths of the runs of rows by which a log may be known, and the share of those runs that may recur by chance.
RUNS, RECURRING = (1, 2, 4, 8, 16, 32, 64), 0.002


def fingerprints(steps: EncodedSteps) -> np.ndarray:
    """A 32-bit checksum of each step's observation, action and reward."""
    parts = [*steps.observations.values(), steps.actions, steps.rewards]
    rows = np.hstack(
        [np.ascontiguousarray(x + x.dtype.type(0)).reshape(len(x), -1).view(np.uint8) for x in parts]
    )  # No -0.
    return np.fromiter(map(zlib.crc32, rows), np.uint32, len(rows))


class Seen(NamedTuple):
    #: For each row: whether it was among the known ones.
    rows: np.ndarray
    #: The share of the others that were too, but cannot be told from new rows that read the same.
    hidden_share: float


def seen_before(given: np.ndarray, known: np.ndarray) -> Seen:
    """Where steps often read the same, as in a small discrete task, only a longer run of them identifies a row."""
    is_seen = np.zeros(len(given), bool)
    for length in (length for length in RUNS if length <= min(len(given), len(known))):
        if _recurring(runs := _runs(known, length)) <= RECURRING:
            is_seen = np.convolve(np.isin(_runs(given, length), runs), np.ones(length)) > 0
            break
    by_chance, others = _recurring(known), given[~is_seen]
    if len(others) < 100 or by_chance > 0.9:
        return Seen(is_seen, 0.0)
    return Seen(is_seen, max(float(np.isin(others, known).mean()) - by_chance, 0) / (1 - by_chance))


def _runs(keys: np.ndarray, length: int) -> np.ndarray:
    runs = np.zeros(len(keys) - length + 1, np.uint64)
    for start in range(length):
        runs = runs * np.uint64(0x9E3779B97F4A7C15) + keys[start : start + len(runs)]
    return runs


def _recurring(keys: np.ndarray) -> float:
    """The chance that a new key is among these: the share of them that occur more than once (Good 1953)."""
    return 1 - np.count_nonzero(np.unique(keys, return_counts=True)[1] == 1) / len(keys)
