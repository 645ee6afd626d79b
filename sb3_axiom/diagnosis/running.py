"""Running the checks: all of them on request, and the certain ones for ``learn``."""

import warnings
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from sb3_axiom import registry
from sb3_axiom.diagnosis.evidence import Evidence, Finding
from sb3_axiom.diagnosis.reading import evidence_of
from sb3_axiom.replay.buffer import AxiomReplayBuffer

_FEWEST_STEPS, _STEPS_FOR_LEARN = 1000, 10_000


def diagnose(evidence: Evidence, only_certain: bool = False) -> list[Finding]:
    """The findings of every check, in the checks' order. One that fails is named in a warning, and the others go on."""
    findings: list[Finding] = []
    for name, check in registry.named("axiom_checks").items():
        if only_certain and not getattr(check, "is_certain", False):
            continue
        try:
            result = check(evidence)
            found = [result] if isinstance(result, Finding) else list(result or ())
            if odd := [each for each in found if not isinstance(each, Finding)]:
                raise TypeError(f"it gave {odd[0]!r:.80}, which is no sb3_axiom.diagnosis.Finding")
            findings += found
        except Exception as error:
            warnings.warn(f"the check {name!r} failed and is left out: {type(error).__name__}: {error}", stacklevel=3)
    return findings


@dataclass
class _Told:
    kinds: set[str] = field(default_factory=set)
    #: Looking only when the steps have doubled keeps many short calls of ``learn`` cheap.
    next_look: int = _FEWEST_STEPS


_told: WeakKeyDictionary[Any, _Told] = WeakKeyDictionary()


def warn_of_certain(model: Any, is_over: bool) -> None:
    """Warn of each kind of certain finding, once for a model.

    :param is_over: Whether ``learn`` is about to return.
    """
    buffer, told = model.replay_buffer, _told.setdefault(model, _Told())
    if model._follows_sb3 or not isinstance(buffer, AxiomReplayBuffer):
        return
    if (n_steps := buffer.experience.storage.n_added) < told.next_look:
        return
    if is_over:
        told.next_look = 2 * n_steps
    evidence = evidence_of(model, _STEPS_FOR_LEARN)
    evidence.is_over = is_over
    for finding in diagnose(evidence, only_certain=True):
        if finding.kind not in told.kinds:
            told.kinds.add(finding.kind)
            warnings.warn(f"{finding} For more, call model.diagnose().", stacklevel=4 + (not is_over))
