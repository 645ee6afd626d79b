"""What a log's rewards allow a return to be."""

import numpy as np


def return_bounds(rewards: np.ndarray, terminated: np.ndarray, ends: np.ndarray, gamma: float) -> tuple[float, float]:
    """The least and the largest discounted return from any state, with no reward outside those that were logged.

    With a ``gamma`` of 1, no episode is taken to be longer than the log's longest.
    """
    horizon = 1 / (1 - gamma) if gamma < 1 else np.diff(np.flatnonzero(ends), prepend=-1).max()
    going_on, last = rewards[~terminated].astype(float), rewards[terminated].astype(float)
    if not len(last):
        return float(going_on.min() * horizon), float(going_on.max() * horizon)
    low, high = going_on.min(initial=0) * horizon, going_on.max(initial=0) * horizon
    if gamma < 1:  # Each step towards the end takes as much from the last reward as from the endless sum.
        return float(min(low, last.min())), float(max(high, last.max()))
    return float(low + last.min()), float(high + last.max())
