"""Estimating a policy's gain over the operator, with its interval and the checks of what that assumes."""

import math
from collections.abc import Iterable
from functools import cached_property, partial
from typing import Any

import numpy as np

from sb3_axiom.checks import check_flag, check_integer, share
from sb3_axiom.data.fingerprints import Seen
from sb3_axiom.data.returns import return_bounds
from sb3_axiom.offline import acting, breakdown
from sb3_axiom.offline.assumptions import Audit
from sb3_axiom.offline.assumptions.residuals import Allowance, Departure
from sb3_axiom.offline.behaviour import BehaviourPolicy
from sb3_axiom.offline.dataset import Dataset
from sb3_axiom.offline.estimates import Check, Decisions, Estimate
from sb3_axiom.offline.logs import RECOGNISED, read_log
from sb3_axiom.offline.one_step import OneStepGain
from sb3_axiom.offline.refusals import MIN_STEPS, check_log
from sb3_axiom.offline.sequential import Z_90, Gain, SequentialGain

#: Fitted values fall short of what comes later. The interval reaches further by this share of that part of the gain.
SHORTFALL = 0.3
#: A check is said to widen an interval if it adds this share to the margin.
NOTICEABLE = 0.5


class Estimator:
    """Estimates any number of policies on one log.

    :param reach: How many steps back its networks see, even if the log shows no need.
    """

    def __init__(self, logged: Dataset, rng: np.random.Generator, reach: int = 0) -> None:
        check_log(logged)
        self.whole, self.rng, self.audit = logged, rng, Audit(logged, rng, reach)
        #: The part of the log that speaks for the present, as the checks have mended it.
        self.logged = self.audit.logged
        self.behaviour = BehaviourPolicy(self.logged, rng)
        self.method = OneStepGain(self.audit.residuals) if logged.is_one_step else SequentialGain(self.logged, rng)
        self.checks = dict(self.audit.checks)
        if any(note.kind == RECOGNISED for note in logged.log.account.notes):
            text = "No action shows in the rows after it, so each row is read as a decision by itself."
            self.checks["one step"] = Check("one step", "mended", text)

    def learn_from(self, is_fitted: np.ndarray) -> None:
        """Judge by these rows of ``logged`` alone, from now on."""
        self.method.learn_from(np.flatnonzero(is_fitted))

    def leave_out(self, seen: Seen) -> None:
        """Do not judge by the rows of the whole log that trained the policy."""
        is_fresh = ~seen.rows[self.audit.rows]
        advice = "Give a log that it has not seen or, if fit made it, go by the fit's own estimate."
        if is_fresh.sum() < MIN_STEPS or seen.hidden_share > 0.15:
            which = "Most" if seen.hidden_share > 0.5 or not is_fresh.all() else "Many"
            text = f"{which} of these rows trained the policy, so they would only repeat its errors. {advice}"
            self.checks["fresh rows"] = Check("fresh rows", "failed", text)
        elif is_fresh.mean() < 0.995:  # Fewer read the same by chance.
            self.learn_from(is_fresh)
            text = f"The {(~is_fresh).sum():,} rows that trained the policy were left out."
            self.checks["fresh rows"] = Check("fresh rows", "mended", text)
        else:
            self.checks["fresh rows"] = Check("fresh rows", "passed", "None of these rows trained the policy.")

    @cached_property
    def _whole_behaviour(self) -> BehaviourPolicy:
        """For a log that drift has cut down, whose older rows ``behaviour`` does not know."""
        return BehaviourPolicy(self.audit.whole.logged, self.rng)

    def estimate(self, policy: Any) -> Estimate:
        return self.judge(*acting.actions_on(policy, self.whole))

    def judge(
        self, actions: np.ndarray, next_actions: np.ndarray, is_final: bool = True, slack: float = 1.0
    ) -> Estimate:
        """From a policy's encoded actions in each observation of the whole log, and in the next.

        :param is_final: Whether it is for a verdict. The gain is then broken down, with the older rows' decisions too.
        :param slack: A factor on the method's own margin.
        """
        logged, steps, method, own = self.logged, self.logged.steps, self.method, actions[self.audit.rows]
        overlap, checks = self.behaviour.overlap(own), self.checks | {x.name: x for x in self.audit.doubts(own)}
        found = method(own, next_actions[self.audit.rows], overlap)
        weights, judging = logged.weights / method.seen, np.zeros(len(logged))
        judging[method.rows] = weights[method.rows] * weights.sum() / max(weights[method.rows].sum(), 1e-300)
        policy = Departure(overlap.ratios / max(overlap.ratios.mean(), 0.5) - 1, judging, weights)
        later = 0.0 if logged.is_one_step else found.gain - self.audit.residuals.immediate_gains(own) @ weights
        # A mere suspicion counts against a verdict. In a choice among many it would only be noise.
        allowances = self.audit.allowances(policy, found.gain)
        allowances = (x for x in allowances if not x.is_hint or (is_final and x.stretch * found.gain < 0))
        found, (low, high) = _allowing_for(found._replace(margin=slack * found.margin), allowances, checks)
        low, high = low + min(SHORTFALL * later, 0), high + max(SHORTFALL * later, 0)

        parts, decided, shown = {}, logged, (own, overlap)
        if is_final:
            if len(logged) < len(self.whole):
                decided, shown = self.whole, (actions, self._whole_behaviour.overlap(actions))
            parts = breakdown.gains(self.audit.whole, *shown, self.audit.rows, found.gain / weights.sum())
            checks |= {check.name: check for check in breakdown.disagreements(parts, self.whole, found.gain)}
        chosen = (acting.in_own_units(rows, logged.action_codec) for rows in (shown[0], decided.steps.actions))
        ratios = overlap.ratios[method.rows]
        return Estimate(
            value=method.operator + found.gain,
            logged=method.operator,
            gain=found.gain,
            interval=(low, high),
            coverage=overlap.coverage,
            second_gain=found.second_gain,
            effective_samples=float(ratios.sum() ** 2 / max(ratios @ ratios, 1e-30)),
            departure=float(overlap.departs.mean()),
            variation=self.behaviour.variation,
            bounds=return_bounds(steps.rewards, steps.terminated, steps.ends, logged.gamma),
            gamma=logged.gamma,
            steps=len(method.rows),
            per_episode=logged.per_episode,
            decisions=Decisions(next(chosen), next(chosen), shown[1].departs, shown[1].is_covered),
            checks=tuple(checks.values()),
            parts=parts,
            episode_length=float(weights.sum()),
            reward=logged.reward_name,
            is_rate=_is_rate(logged),
            scores=found.scores,
            has_probabilities=bool(logged.probabilities.all()),
        )


def _allowing_for(
    found: Gain, allowances: Iterable[Allowance], checks: dict[str, Check]
) -> tuple[Gain, tuple[float, float]]:
    """The gain and its interval after the checks. Those that made a difference are changed to say so."""
    shift, margin, below, above = 0.0, found.margin, 0.0, 0.0
    for each in allowances:
        shift, margin = shift + each.shift, math.hypot(margin, Z_90 * each.error)
        below, above = below + min(each.stretch, 0), above + max(each.stretch, 0)
        added = math.hypot(found.margin, Z_90 * each.error) - found.margin + abs(each.stretch) + Z_90 * each.counted
        if (check := checks.get(each.check)) and check.result != "failed" and added > NOTICEABLE * found.margin:
            earlier = [] if check.passed or each.cause == check.text else [check.text]
            checks[each.check] = Check(each.check, "widened", " ".join([*earlier, each.cause]))
    gain = found.gain + shift
    return Gain(gain, found.second_gain + shift, margin, found.scores), (gain - margin + below, gain + margin + above)


def _is_rate(logged: Dataset) -> bool:
    """Whether what is earned, by a decision or by an episode, is 0 or 1."""
    steps = logged.steps
    is_counted_once = (
        not logged.per_episode
        or logged.is_one_step
        or (logged.gamma == 1 and not steps.rewards[~steps.terminated].any())
    )
    return bool(is_counted_once and np.isin(steps.rewards, (0, 1)).all())


def read_for(policy: Any, log: Any, gamma: float) -> Dataset:
    """A log in the terms of a policy that has been opened."""
    return read_log(log, gamma, partial(acting.prepared_for, policy), may_be_one_step=not acting.reach_of(policy))


def check_arguments(gamma: float, seed: int | None) -> None:
    share("gamma", gamma)
    if seed is not None:
        check_integer("seed", seed, 0)


def estimate(policy: Any, log: Any, gamma: float = 0.99, seed: int | None = 0, raw: bool = False) -> Estimate:
    """Whether a policy would earn more than the operator who wrote a log, from the log alone.

    It tests what it assumes, and ``Estimate.checks`` has the results. A fit's folder, and a model that learned from logs,
    know the rows that trained them, and those are left out. For any other policy, give a log that it has not seen.

    :param policy: A model, ours or SB3's; an ``OnnxPolicy``; the path of either, of a safetensors file or of a fit's folder;
        or ``f(obs) -> action``, for one observation. A model acts deterministically.
    :param log: Whatever ``Transitions.load`` takes.
    :param gamma: The discount. It may be 1 where episodes terminate.
    :param seed: For the estimators' own draws.
    :param raw: The function takes a table's row, as a dict by column name, and returns the decision as the table holds it.
    """
    check_arguments(gamma, seed)
    check_flag("raw", raw)
    policy, known = acting.opened(policy, raw)
    logged = read_for(policy, log, float(gamma))
    estimator = Estimator(logged, np.random.default_rng(seed), acting.reach_of(policy))
    if known is not None:
        estimator.leave_out(acting.rows_seen(policy, known, logged))
    return estimator.estimate(policy)
