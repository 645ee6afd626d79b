"""What some episodes show of a mean, and whether a cost keeps its limit."""

import numpy as np

#: That of an interval; that of the one-sided bound on a cost, and how far above its limit that may lie.
CONFIDENCE, COST_CONFIDENCE, TOLERANCE = 0.95, 0.9, 0.05


def tolerated(limit: float) -> float:
    return limit + TOLERANCE * abs(limit)


def per_step(sums: np.ndarray, lengths: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """For ``[episodes, columns]``: numbers whose mean is the amount of a step, and whose spread gives that mean's error."""
    length = np.average(lengths, weights=weights)
    rates = np.average(sums, axis=0, weights=weights) / length
    return rates + (sums - rates * lengths[:, None]) / length


def bounds(values: np.ndarray, weights: np.ndarray, extremes: np.ndarray) -> list[np.ndarray]:
    """For each column's mean: the two ends of its interval, and the bound by which a cost is judged.

    They are Student's, with one more episode at the extreme on that side: a few episodes may all miss a rare failure.

    :param extremes: The least and the largest values that were seen.
    """
    from scipy.special import stdtrit  # Every model imports this module, and few hold a trial.

    weights, found = np.append(weights, weights.mean()), []
    n = weights.sum() ** 2 / np.square(weights).sum()
    for side, quantile in ((0, (1 - CONFIDENCE) / 2), (1, (1 + CONFIDENCE) / 2), (1, COST_CONFIDENCE)):
        rows = np.vstack([values, extremes[side]])
        means = np.average(rows, axis=0, weights=weights)
        errors = np.sqrt(np.average(np.square(rows - means), axis=0, weights=weights) / (n - 1))
        found.append(means + stdtrit(n - 1, quantile) * errors)
    found[0] = np.where(extremes[0] < 0, found[0], found[0].clip(0))  # A count has no mean below 0.
    return found
