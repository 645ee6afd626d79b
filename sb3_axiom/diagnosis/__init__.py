"""Why a run does not learn: small checks of its stored steps and its model. Plugins add more through ``axiom_checks``."""

from sb3_axiom.diagnosis.evidence import Evidence, Finding, Objective, certain
from sb3_axiom.diagnosis.reading import evidence_of
from sb3_axiom.diagnosis.running import diagnose, warn_of_certain

__all__ = ["Evidence", "Finding", "Objective", "certain", "diagnose", "evidence_of", "warn_of_certain"]
