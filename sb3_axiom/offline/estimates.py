"""``Estimate``: what a log says of a policy, and the rules of the verdict."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple

import numpy as np

from sb3_axiom.spaces import Arrays

#: A verdict needs this coverage, this variation in the operator, and so many effective samples.
MIN_COVERAGE, MIN_VARIATION, MIN_SAMPLES = 0.9, 0.04, 50

Verdict = Literal["better", "worse", "unclear"]


class Decisions(NamedTuple):
    """One row for each step of the log. Actions are by leaf name, in the environment's own units."""

    policy: Arrays
    operator: Arrays
    #: Whether the policy's action is unlike the operator's.
    departs: np.ndarray
    #: Whether the log has actions like the policy's in such a state.
    covered: np.ndarray


@dataclass(frozen=True)
class Estimate:
    """A policy against the operator who wrote a log. Returns are discounted, and in the log's reward units.

    :param value: The policy's return.
    :param logged: The operator's.
    :param gain: The first less the second.
    :param interval: Of the gain, at 90%. It means nothing unless ``is_covered``.
    :param coverage: The share of the logged states in which the log has actions like the policy's.
    :param second_gain: The gain by the doubly robust estimator, which checks the first.
    :param effective_samples: How many steps that one rests on.
    :param departure: The share of the steps on which the policy does something unlike what the operator did.
    :param variation: The share on which the operator did something unlike their own habit.
    :param bounds: The least and the largest return that the log's rewards allow.
    :param gamma: The discount.
    :param steps: How many steps the values were fitted to.
    :param per_episode: Whether returns count from the starts of episodes. Otherwise they count from every step, and
        ``gain * (1 - gamma)`` is the gain for each step.
    :param decisions: The policy's and the operator's actions on each step.
    """

    value: float
    logged: float
    gain: float
    interval: tuple[float, float]
    coverage: float
    second_gain: float
    effective_samples: float
    departure: float
    variation: float
    bounds: tuple[float, float]
    gamma: float
    steps: int
    per_episode: bool
    decisions: Decisions = field(repr=False, compare=False)

    @property
    def is_covered(self) -> bool:
        """Whether the log holds enough of the policy's actions, and of others beside them, for the interval to count."""
        return self._lack() is None

    @property
    def is_within_bounds(self) -> bool:
        """Whether the interval reaches a return that the log's rewards allow."""
        (low, high), (least, most) = self.interval, self.bounds
        return self.logged + low <= most and self.logged + high >= least

    @property
    def verdict(self) -> Verdict:
        """``"better"``, ``"worse"`` or ``"unclear"``."""
        return "unclear" if self._doubt() else "better" if self.gain > 0 else "worse"

    @property
    def reason(self) -> str:
        """Why that is the verdict and, if it is unclear, what would settle it."""
        return self._doubt() or (
            f"The whole 90% interval of the gain lies {'above' if self.gain > 0 else 'below'} 0, a second estimator agrees, "
            f"and the log has actions like the policy's in {self.coverage:.0%} of its states."
        )

    def _lack(self) -> str | None:
        if self.variation < MIN_VARIATION:
            return (
                f"The operator hardly varies: {1 - self.variation:.0%} of the steps follow one rule, so the log cannot "
                "show what another action would do. Log a period in which one decision in ten or so departs from it."
            )
        if self.coverage < MIN_COVERAGE:
            return (
                f"The log has actions like the policy's in only {self.coverage:.0%} of its states, and {MIN_COVERAGE:.0%} "
                "are needed: in the others any estimate is a guess. Log a period in which its actions are sometimes tried."
            )
        if self.effective_samples < MIN_SAMPLES:
            return (
                f"Only about {self.effective_samples:.0f} logged steps resemble what the policy would do, and "
                f"{MIN_SAMPLES} are needed to check an estimate. A longer log would settle it."
            )
        return None

    def _doubt(self) -> str | None:
        (low, high), (least, most) = self.interval, self.bounds
        if lack := self._lack():
            return lack
        if not self.is_within_bounds:
            return (
                f"The estimate failed: a return of {self.value:.4g} lies outside what the log's rewards allow, {least:.4g} "
                f"to {most:.4g}. Try a lower gamma, or a log with more of the states that the policy leads to."
            )
        if low <= 0 <= high:
            ratio = ((high - low) / max(2 * abs(self.gain), 1e-30)) ** 2
            advice = "Any difference is too small for a log like this to show."
            advice = f"A log {2 * ratio:.0f} times as long might settle it." if ratio < 25 else advice
            return f"The 90% interval of the gain, {low:.4g} to {high:.4g}, includes 0. {advice}"
        if not self.gain * self.second_gain > 0:
            return (
                f"The two estimators contradict each other, with gains of {self.gain:.4g} and {self.second_gain:.4g}. A "
                "longer log, or one in which the policy's actions are tried more often, would settle it."
            )
        return None

    def to_dict(self) -> dict[str, Any]:
        """All but ``decisions``, as plain JSON."""
        names = ["verdict", "reason", "is_covered", *(each.name for each in fields(self) if each.compare)]
        return {name: list(x) if isinstance(x := getattr(self, name), tuple) else x for name in names}

    def __str__(self) -> str:
        return (
            f"{self.verdict}: {self.reason}\n"
            f"return {self.value:.4g}, against the operator's {self.logged:.4g}, with gamma {self.gamma:g}\n"
            f"gain {self.gain:+.4g}, 90% interval {self.interval[0]:+.4g} to {self.interval[1]:+.4g}\n"
            f"coverage {self.coverage:.0%}"
        )
