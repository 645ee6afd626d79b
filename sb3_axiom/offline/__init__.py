"""From a log to a policy, and to an answer to whether it is better. ``docs/offline.md`` has the methods and their limits."""

from sb3_axiom.offline.choosing import Candidate
from sb3_axiom.offline.estimates import Check, Decisions, Estimate, PartGain
from sb3_axiom.offline.estimator import estimate
from sb3_axiom.offline.fitting import Fit, fit

__all__ = ["Candidate", "Check", "Decisions", "Estimate", "Fit", "PartGain", "estimate", "fit"]
