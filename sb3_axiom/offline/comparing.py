"""Two policies on one log."""

import math
from typing import Any

import numpy as np

from sb3_axiom.offline.estimates import Estimate
from sb3_axiom.offline.sequential import Z_90


def difference(old: Estimate, new: Estimate, max_drop: float) -> dict[str, Any]:
    """The new policy's return less the old one's, with a 90% interval, and the ``doubt`` that voids it, if any.

    On a one-step log the two are paired row by row. Otherwise they are taken as independent, which is cautious, since they
    err in the same direction more often than not.
    """
    gap, shared = new.gain - old.gain, 0.0
    if old.scores is not None and new.scores is not None and len(old.scores) == len(new.scores):
        shared = 2 * Z_90**2 * np.cov(old.scores, new.scores, bias=True)[0, 1] / len(old.scores)
    squares = ((new.interval[x] - new.gain) ** 2 + (old.interval[1 - x] - old.gain) ** 2 for x in (0, 1))
    is_same = not gap and all(map(np.array_equal, old.decisions.policy.values(), new.decisions.policy.values()))
    below, above = (0.0 if is_same else math.sqrt(max(square - shared, 0)) for square in squares)
    doubt = None
    if (gap + max_drop) * (new.second_gain - old.second_gain + max_drop) < 0:
        doubt = "the two estimators contradict each other"
    for name, each in (("OLD", old), ("NEW", new)):
        if not (each.is_covered and each.is_within_bounds):
            doubt = f"the log cannot judge {name}. {each.reason}"
    figures: dict[str, Any] = {"difference": gap, "low": gap - below, "high": gap + above}
    checks = [check for each in (old, new) for check in each.checks if not check.passed]
    figures["findings"] = [*dict.fromkeys(check.text for check in checks if check.result != "failed")]
    return {"old": old.to_dict(), "new": new.to_dict(), **figures, "doubt": doubt}
