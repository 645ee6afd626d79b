"""The few times at which ``learn`` looks at what it has collected: to unlearn a loophole, and to warn of a certain fault."""

import math
from collections.abc import Callable
from typing import Any

from sb3_axiom.algorithms import contests
from sb3_axiom.diagnosis import warn_of_certain
from sb3_axiom.learner import unlearning

#: A long run need not reach its end before the user hears of a fault.
_EARLY_STEPS = 10_000


class Looks:
    """Of one call of ``learn``. The steps are lifetime steps."""

    def __init__(self, model: Any) -> None:
        start = model._axiom.progress.lifetime_steps
        self._due: dict[Callable[[Any], None], int] = (
            {_unlearn: start + unlearning.WATCHED_STEPS} if unlearning.is_due(model) else {}
        )
        if not self._due:
            model._axiom.progress.learned_penalty = model.trap_penalty
        self._due[_warn_early] = start + _EARLY_STEPS
        self.next_step: float = min(self._due.values())

    def take(self, model: Any) -> None:
        look = next(iter(self._due))
        del self._due[look]
        self.next_step = min(self._due.values(), default=math.inf)
        look(model)

    def finish(self, model: Any) -> None:
        if _unlearn not in self._due:
            model._axiom.progress.learned_penalty = model.trap_penalty
        warn_of_certain(model, is_over=True)


def _unlearn(model: Any) -> None:
    if share := unlearning.unlearn(model):
        contests.race_again(model)
        model._axiom.notes.append(
            note := f"Unlearning: {share:.0%} of the first steps were traps, so exploration begins again."
        )
        if model.verbose:
            print(note)


def _warn_early(model: Any) -> None:
    warn_of_certain(model, is_over=False)
