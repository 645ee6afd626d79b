"""Two policies on one log."""

import math
from typing import Any

from sb3_axiom.offline.estimates import Estimate


def difference(old: Estimate, new: Estimate, max_drop: float) -> dict[str, Any]:
    """The new policy's return less the old one's, with a 90% interval, and the ``doubt`` that voids it, if any.

    The two estimates err in the same direction more often than not, so to take them as independent is cautious.
    """
    gap = new.gain - old.gain
    below, above = (math.hypot(new.interval[x] - new.gain, old.interval[1 - x] - old.gain) for x in (0, 1))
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
