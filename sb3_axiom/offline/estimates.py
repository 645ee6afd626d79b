"""``Estimate``: what a log says of a policy, and the rules of the verdict."""

from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from sb3_axiom.offline.wording import number
from sb3_axiom.spaces import Arrays

#: A verdict needs this coverage, this variation in the operator, and so many effective samples.
MIN_COVERAGE, MIN_VARIATION, MIN_SAMPLES = 0.9, 0.04, 50

Verdict = Literal["better", "worse", "unclear"]
Result = Literal["passed", "mended", "widened", "failed"]


class Check(NamedTuple):
    """One assumption of the estimate, and what the log showed of it."""

    name: str
    #: ``"passed"``; ``"mended"``, if the estimate allows for what was found; ``"widened"``, if the interval has to; or
    #: ``"failed"``, if nothing can, which makes the verdict unclear.
    result: Result
    #: A sentence or two, in the user's own column names.
    text: str

    @property
    def passed(self) -> bool:
        return self.result == "passed"


class PartGain(NamedTuple):
    """The gain for each decision in one period, file or machine, with a rough 90% interval."""

    name: str
    steps: int
    gain: float
    low: float
    high: float
    coverage: float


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
    :param second_gain: The gain by the doubly robust estimator, which checks the first. On a one-step log it is the first.
    :param effective_samples: How many steps that one rests on.
    :param departure: The share of the steps on which the policy does something unlike what the operator did.
    :param variation: The share on which the operator did something unlike their own habit.
    :param bounds: The least and the largest return that the log's rewards allow.
    :param gamma: The discount.
    :param steps: How many steps the values were fitted to.
    :param per_episode: Whether returns count from the starts of episodes. Otherwise they count from every step.
    :param decisions: The policy's and the operator's actions on each step.
    :param checks: Each assumption that was tested, with its result.
    :param parts: The gain by ``"period"``, by ``"file"`` and by machine, where the log has several.
    :param episode_length: The discounted number of decisions in a return.
    :param reward: The name of the reward's column.
    :param is_rate: Whether what is earned is 0 or 1, so that its mean is a rate.
    :param has_probabilities: Whether the log says what chance each action had.
    :param is_of_procedure: Whether this is cross-fitted, and so of the way in which the policy was learned and chosen.
    :param scores: For a one-step log: the doubly robust score of each row, whose mean is the gain.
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
    checks: tuple[Check, ...] = field(default=(), repr=False)
    parts: dict[str, list[PartGain]] = field(default_factory=dict, repr=False, hash=False)
    episode_length: float = 1.0
    reward: str = "reward"
    is_rate: bool = False
    has_probabilities: bool = False
    is_of_procedure: bool = False
    scores: np.ndarray | None = field(default=None, repr=False, compare=False)

    @property
    def per_step(self) -> float:
        """The factor from a return to the mean of one decision."""
        return 1 / self.episode_length if self.per_episode else 1 - self.gamma

    @property
    def gain_per_step(self) -> float:
        """The gain for each decision, in the reward's own units."""
        return self.gain * self.per_step

    def moved_by(self, amount: float) -> "Estimate":
        """With this added to the policy's return."""
        interval = (self.interval[0] + amount, self.interval[1] + amount)
        gain, second = self.gain + amount, self.second_gain + amount
        return replace(self, value=self.value + amount, gain=gain, second_gain=second, interval=interval)

    @property
    def is_covered(self) -> bool:
        """Whether the interval counts: the log holds enough of the policy's actions and of others, and no check failed."""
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
            f"The whole 90% interval of the gain lies {'above' if self.gain > 0 else 'below'} 0, "
            f"and the log has actions like the policy's in {self.coverage:.0%} of its states."
        )

    def _lack(self) -> str | None:
        for check in (check for check in self.checks if check.result == "failed"):
            return check.text
        if self.variation < MIN_VARIATION and not self.has_probabilities:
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
            advice = " ".join(check.text for check in self.checks if check.result == "widened") or advice
            return f"The 90% interval of the gain includes 0. {advice}"
        if not self.gain * self.second_gain > 0:
            return (
                f"The two estimators contradict each other, with gains of {self.gain:.4g} and {self.second_gain:.4g}. A "
                "longer log, or one in which the policy's actions are tried more often, would settle it."
            )
        return None

    def to_dict(self) -> dict[str, Any]:
        """All but ``decisions``, as plain JSON."""
        names = [
            "verdict",
            "reason",
            "is_covered",
            "gain_per_step",
            *(each.name for each in fields(self) if each.compare),
        ]
        figures = {name: list(x) if isinstance(x := getattr(self, name), tuple) else x for name in names}
        parts = {name: [each._asdict() for each in rows] for name, rows in self.parts.items()}
        return figures | {"checks": [check._asdict() for check in self.checks], "parts": parts}

    @property
    def is_by_episode(self) -> bool:
        """Whether an episode has several decisions, and a return is what one earns."""
        return self.per_episode and self.episode_length > 1 + 1e-6

    def change(self) -> str:
        """What is earned under the operator and under the policy, as in "14.7% to 18.3%": by a decision, or by an episode."""
        factor = (1 if self.is_by_episode else self.per_step) * (100 if self.is_rate else 1)
        figures = (
            number(factor * x, beside=factor * self.gain) + "%" * self.is_rate for x in (self.logged, self.value)
        )
        return " to ".join(figures)

    def in_words(self, factor: float) -> str:
        """The gain and its interval, times a factor."""
        gain, low, high = (number(factor * x, sign=True) for x in (self.gain, *self.interval))
        return f"{gain}, 90% interval {low} to {high}"

    def __str__(self) -> str:
        lines = [
            f"{self.verdict}: {self.reason}",
            f"{self.reward} for each {'episode' if self.is_by_episode else 'decision'} goes from {self.change()}",
            f"gain for each decision {self.in_words(self.per_step)}",
        ]
        if self.per_step < 1 - 1e-6:
            lines.append(f"gain in the return, with gamma {self.gamma:g}, {self.in_words(1)}")
        lines.append(f"coverage {self.coverage:.0%}")
        if self.is_of_procedure:
            lines.append("This is the estimate of the procedure: each row judged a policy that was learned without it.")
        told = self.reason
        return "\n".join(lines + [f"{x.name}: {x.text}" for x in self.checks if not x.passed and x.text not in told])
