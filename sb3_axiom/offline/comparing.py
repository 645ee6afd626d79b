"""Two policies on one log."""

import math
from typing import Any

from sb3_axiom.offline.estimates import Estimate


def difference(old: Estimate, new: Estimate, max_drop: float) -> dict[str, Any]:
    """The new policy's return less the old one's, with a 90% interval, and the ``doubt`` that voids it, if any.

    The two estimates err in the same direction more often than not, so to take them as independent is cautious.
    """
    gap, margin = new.gain - old.gain, math.hypot(*((x.interval[1] - x.interval[0]) / 2 for x in (old, new)))
    doubt = None
    if (gap + max_drop) * (new.second_gain - old.second_gain + max_drop) < 0:
        doubt = "the two estimators contradict each other"
    for name, each in (("OLD", old), ("NEW", new)):
        if not (each.is_covered and each.is_within_bounds):
            doubt = f"the log cannot judge {name}. {each.reason}"
    figures = {"difference": gap, "low": gap - margin, "high": gap + margin}
    return {"old": old.to_dict(), "new": new.to_dict(), **figures, "doubt": doubt}
