"""``Audit``: every check on one log, and the log as it is once they have acted."""

from collections.abc import Iterator

import numpy as np

from sb3_axiom.builtin.memory import N_LAGS, REACH
from sb3_axiom.offline.assumptions import lags, periods
from sb3_axiom.offline.assumptions.confounders import Confounder, confounders
from sb3_axiom.offline.assumptions.residuals import NEXT_VALUE, REWARD, Allowance, Departure, Residuals
from sb3_axiom.offline.assumptions.tails import tail_allowances
from sb3_axiom.offline.dataset import Dataset
from sb3_axiom.offline.estimates import Check, Result
from sb3_axiom.offline.refusals import MIN_STEPS

#: How often the log may be cut down to its newest part.
MOST_CUTS = 4


class Audit:
    """:param reach: How far back the estimators must see, whatever the log shows."""

    def __init__(self, logged: Dataset, rng: np.random.Generator, reach: int = 0) -> None:
        self.rng, self.least_reach = rng, reach
        #: The positions of the rows that speak for the present.
        self.rows = np.arange(len(logged))
        self._examine(logged)
        #: The residuals of the whole log, its older parts too.
        self.whole = self.residuals
        since, n_cuts = None, 0
        while (is_new := periods.drift(self.residuals, [x.arrived for x in self.late], n_cuts > 0)) is not None:
            times = self.logged.circumstances.times
            assert times is not None
            since = self.logged.circumstances.when(int(np.where(is_new, times, np.inf).argmin()))
            if is_new.sum() < MIN_STEPS or n_cuts == MOST_CUTS or not _varies(self.logged, is_new):
                break
            self.rows, n_cuts = self.rows[is_new], n_cuts + 1
            self._examine(self.logged.part(is_new))
        self.has_drifted = since is not None
        if since and is_new is not None:
            text = "and the rows since then are too few to judge by. Log some more, with actions that vary"
            self._note("drift", "failed", f"What the actions earn changed at about {since}, {text}.")
        elif since:
            text = f"so only the {len(self.rows):,} rows since about {since} count"
            self._note("drift", "mended", f"What the actions earn has changed over time, {text}.")
        self.confounders: list[Confounder] = []
        if not (self.logged.is_one_step and self.logged.probabilities.all()):
            self.confounders = confounders(self.residuals)

    @property
    def logged(self) -> Dataset:
        return self.residuals.logged

    def _note(self, name: str, result: Result, text: str) -> None:
        self.checks[name] = Check(name, result, text)

    def _examine(self, logged: Dataset) -> None:
        self.checks: dict[str, Check] = {check.name: check for check in _assumptions(logged)}
        self.late: list[lags.LateEffects] = []
        #: How far back the log shows that a policy must see.
        self.needed_reach = 0
        self._check_probabilities(logged)
        self._check_blanks(logged)
        self._start(logged)
        name = logged.reward_name
        if logged.is_one_step:
            if "late effects" in self.checks and (found := lags.LateEffects(self.residuals, REWARD)).terms:
                text = "so the rows are no decisions by themselves. Read them as a sequence, with ends='truncated'"
                self._note("late effects", "failed", f"An action changes {name} {found.span()} later, {text}.")
        elif logged.gamma:
            self._move(REWARD)
            self._remember()
            self._move(NEXT_VALUE)
        self.levels.take_out()
        if names := " and ".join(self.levels.confounding):
            text = f"The operator's habit differs by {names}, so each has its own level of {name} in the estimate."
            self._note("one world", "mended", text)

    def _start(self, logged: Dataset) -> None:
        self.residuals = Residuals(logged, self.rng)
        self.levels = periods.Levels(self.residuals)

    def _move(self, outcome: int) -> None:
        if not (found := lags.LateEffects(self.residuals, outcome)).terms:
            return
        self.late.append(found)
        residuals = self.residuals
        residuals.advanced += found.arrived * (outcome == NEXT_VALUE)
        residuals.refit(self.logged.rewards + found.moved())
        residuals.errors = self.levels.within(residuals.errors)
        what = self.logged.reward_name if outcome == REWARD else "the observation"
        if self.checks["late effects"].passed:
            text = f"An action changes {what} {found.span()} later. The estimate credits that to the action."
            self._note("late effects", "mended", text)

    def _remember(self) -> None:
        needs = [lags.dead_time(self.residuals), lags.need_for_memory(self.residuals)]
        if (late := lags.LateEffects(self.residuals, NEXT_VALUE)).terms:
            needs.append((late.terms[0].last, f"An action shows in the observation {late.span()} late"))
        need = max(filter(None, needs), key=lambda each: each[0], default=None)
        if need:
            self.needed_reach = need[0] + 1 if need[0] < N_LAGS else max(REACH, 2 * need[0])
        if not (reach := max(self.needed_reach, self.least_reach)):
            return
        advice = "Add a column that sums up that part of the past to the observations."
        try:
            remembering = self.logged.with_memory(reach)
        except ValueError:  # The observation is too large for memory.
            self.needed_reach = 0
            if need:
                self._note(
                    "hidden state", "failed", f"{need[1]}, and the observation is too large to remember. {advice}"
                )
            return
        self._start(remembering)
        self._move(REWARD)
        if need and (still := lags.need_for_memory(self.residuals)):
            self._note("hidden state", "failed", f"{still[1]}, in a way that memory does not capture. {advice}")
        elif need:
            self._note("hidden state", "mended", f"{need[1]}, so the estimate uses memory.")

    def _check_probabilities(self, logged: Dataset) -> None:
        """Over the rows that took one action, the inverse probabilities sum to the number of rows, or less."""
        if not (is_known := logged.probabilities > 0).any():
            return
        _, actions = np.unique(logged.steps.actions[is_known], axis=0, return_inverse=True)
        inverses, n_rows = 1 / logged.probabilities[is_known], is_known.sum()
        sums, squares = (np.bincount(actions.ravel(), x) for x in (inverses, inverses**2))
        if (sums > 1.05 * n_rows + 4 * np.sqrt((squares - sums**2 / n_rows).clip(0))).any():
            logged.probabilities = 0 * logged.probabilities
            text = (
                "An action was taken far more often than its logged probabilities allow, so they were estimated instead. "
                "Each must be the chance of its own row's action."
            )
            self._note("probabilities", "mended", text)

    def _check_blanks(self, logged: Dataset) -> None:
        lost = logged.log.origin.lost
        what = f"{logged.reward_name} is blank on {lost.n_blank:,} rows"
        advice = "If a blank means that nothing was earned, write 0 there."
        if lost.n_selective:
            text = f"{what}, and more often after some actions than others, so the rest give a false picture. {advice}"
            self._note("every reward", "failed", text)
        elif lost.n_blank > len(logged) / 20:
            self._note(
                "every reward", "mended", f"{what}, as often after each action, and those were left out. {advice}"
            )

    def doubts(self, actions: np.ndarray) -> Iterator[Check]:
        """The checks that this policy fails, although the log does not."""
        if self.needed_reach and lags.may_oscillate(self.residuals, actions):
            text = (
                "Actions take effect late, and the policy reacts so strongly to what they did that it may oscillate, in a "
                "way that the log has never shown. Try a gentler one, or one with memory."
            )
            yield Check("hidden state", "failed", text)

    def allowances(self, policy: Departure, gain: float) -> Iterator[Allowance]:
        yield from lags.late_allowances(self.residuals, self.late, policy)
        yield from lags.impatience(self.late, policy, gain)
        yield self.levels.allowance(policy)
        yield from periods.drift_allowance(self.residuals, self.has_drifted, policy)
        yield from (each.allowance(policy) for each in self.confounders)
        yield from tail_allowances(self.residuals, policy)


def _varies(logged: Dataset, rows: np.ndarray) -> bool:
    return bool(np.ptp(logged.steps.actions[rows], axis=0).any() and np.ptp(logged.steps.rewards[rows]))


def _assumptions(logged: Dataset) -> Iterator[Check]:
    """The checks that this log allows, as they stand if it passes them."""
    name, has_times = logged.reward_name, logged.circumstances.times is not None
    n_lags = len(lags.Past(logged).discounts)
    texts = {
        "late effects": has_times and n_lags and f"No effect on {name} was found to arrive 1 to {n_lags} steps late.",
        "hidden state": not logged.is_one_step
        and n_lags
        and "The past was not found to add anything that the observation lacks.",
        "one world": "No period, file or machine was found in which the operator had another habit.",
        "drift": has_times and "No change over time was found in what the actions earn.",
        "unused columns": "No unused column was found to bias the gain.",
        "rare rewards": f"The gain does not rest on a few extreme values of {name}.",
        "every reward": f"No value of {name} that matters was dropped in reading.",
        "probabilities": logged.probabilities.any()
        and "The logged probabilities agree with how often each action was taken.",
    }
    return (Check(check, "passed", str(text)) for check, text in texts.items() if text)
