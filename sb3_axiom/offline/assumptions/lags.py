"""Whether the past matters beyond what the observation shows: a late effect of an action, or a need for memory."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch as th
from scipy import stats

from sb3_axiom.offline.assumptions.residuals import (
    NEXT_VALUE,
    REWARD,
    Allowance,
    Departure,
    Residuals,
    hint,
    in_blocks,
    rms,
    total_and_error,
    z_of_sum,
)
from sb3_axiom.offline.dataset import Dataset, positions

#: How many steps back an action's effect is sought, and anything else.
LONGEST_LAG, LONGEST_RECALL = 160, 48
#: The chance of a false alarm that one search is allowed.
ALARM_RATE = 0.008
#: An effect counts from this share of the actions' own. A smaller one may be the model's misfit.
MATERIAL = 0.12
#: How near the loop's frequency response may come to the critical point. An engineer asks for 0.5.
STABILITY_MARGIN = 0.4
#: From this ``gamma`` up, the user is taken to care for the long run.
PATIENT = 0.99
MOST_TERMS, MOST_INPUTS = 10, 16


class Term(NamedTuple):
    """The sum of one signal over the steps from ``first`` to ``last`` before."""

    outcome: int
    signal: int
    first: int
    last: int


class Past:
    """Searches the lags of a log. Where each row is a decision by itself, a machine's rows count as one episode."""

    def __init__(self, logged: Dataset) -> None:
        self.logged, ends = logged, logged.steps.ends
        if logged.is_one_step:
            machines = logged.circumstances.machines
            ends = np.diff(machines.codes, append=-1) != 0 if machines else np.zeros(len(logged), bool)
        self.position = th.from_numpy(positions(ends))
        gamma = logged.gamma ** np.arange(1, min(LONGEST_LAG, len(logged) // 10, int(self.position.max())) + 1)
        #: The discount of each lag from 1 that counts.
        self.discounts = th.from_numpy(gamma[gamma > 0.03]).float()

    def summed(self, signals: th.Tensor, first: int, last: int) -> th.Tensor:
        """Each row's sum of the signals from ``first`` to ``last`` steps before it, within its episode."""
        sums, rows = th.cat([0 * signals[:1], signals]).double().cumsum(dim=0), th.arange(len(signals))
        start = rows - self.position
        return (sums[th.maximum(rows - first + 1, start)] - sums[th.maximum(rows - last, start)]).float()

    def products(self, outcomes: th.Tensor, signals: th.Tensor, n_lags: int) -> th.Tensor:
        """``[blocks, outcomes, signals, lags]``: sums of an outcome times an earlier signal."""
        outcomes, position = in_blocks(outcomes).transpose(1, 2).contiguous(), in_blocks(self.position)[:, None]
        n_blocks, _, length = outcomes.shape
        padded = signals.new_zeros(n_lags + n_blocks * length, signals.shape[1])
        padded[n_lags:][: len(signals)] = signals
        earlier = (padded[n_lags - lag : -lag].view(n_blocks, length, -1) for lag in range(1, n_lags + 1))
        return th.stack([(outcomes * (position > at)).bmm(x) for at, x in enumerate(earlier)], dim=3)

    def suspects(
        self, outcomes: th.Tensor, signals: th.Tensor, n_lags: int, n_likely: int = 0
    ) -> Iterator[tuple[Term, float]]:
        """The few terms that predict an outcome beyond chance, the strongest first, each with the z that it needs.

        :param n_likely: So many of the first signals share half of the rate of false alarms.
        """
        if not (n_lags := min(n_lags, len(self.discounts))):
            return
        widths = [2**power for power in range(n_lags.bit_length() + 1)]
        spans = sorted({(x, min(x + n - 1, n_lags)) for n in widths for x in range(1, n_lags + 1, max(n // 4, 1))})
        first, last = th.tensor(spans).T
        sums = th.nn.functional.pad(self.products(outcomes, signals, n_lags).cumsum(dim=3), (1, 0))
        z = th.div(*total_and_error(sums[..., last] - sums[..., first - 1])).abs()
        # A span that is short beside its distance is one of many, and so must show more.
        by_span, by_signal = (last - first + 1) / last, th.full((signals.shape[1], 1), 1 / signals.shape[1])
        by_signal[:n_likely] += 1 / max(n_likely, 1)
        rates = 2 * ALARM_RATE / len(z) * by_signal / by_signal.sum() * by_span / by_span.sum()
        needed = th.from_numpy(stats.t.isf(rates.numpy() / 2, len(sums))).expand_as(z)
        for _ in range(4):
            outcome, signal, span = map(int, np.unravel_index(int((z * (z > needed)).argmax()), z.shape))
            if z[outcome, signal, span] <= needed[outcome, signal, span]:
                return
            yield Term(outcome, signal, *spans[span]), float(needed[outcome, signal, span])
            z[outcome, signal] *= (last < first[span]) | (first > last[span])


def _signals(residuals: Residuals, is_surprise: bool) -> th.Tensor:
    """The action's directions, and then the first of them times each input, for an effect that depends on the state."""
    directions, inputs = residuals.directions(is_surprise), residuals.inputs[:, :MOST_INPUTS]
    varying = (directions[:, : min(directions.shape[1] - 1, 2), None] * inputs[:, None]).flatten(1)
    signals = th.cat([directions, varying], dim=1)
    return signals - signals.mean(dim=0)


def _slope(new: th.Tensor, errors: th.Tensor, needed: float) -> float:
    """The coefficient of what the present does not tell of a term, or 0 if that may be chance."""
    return float(new @ errors / (new @ new)) if abs(z_of_sum(new * errors)) > needed - 0.3 else 0.0


def _matters(residuals: Residuals, outcome: int, term: th.Tensor, needed: float, least: float) -> bool:
    """Whether a term predicts an outcome, with a coefficient of at least ``least``.

    The past shapes the present state, so it also predicts whatever the regression misses of that. A network must agree.
    """
    new = residuals.model.given_action.residuals(term[:, None])[:, 0]
    if outcome == NEXT_VALUE:  # Learned values are rough, and small flaws in them are no news.
        least = max(least, 0.2 * rms(residuals.errors[:, outcome]) / rms(new))
    if abs(_slope(new, residuals.errors[:, outcome], needed)) <= least:
        return False
    return rms(new) > 0.99 * float(term.std()) or abs(_slope(new, residuals.refined(outcome).errors, needed)) > least


class LateEffects:
    """Effects on one outcome that arrive after the action, found by matching pursuit.

    The operator's surprises are the instruments, so a late effect of the *state* is not taken for the action's.
    """

    def __init__(self, residuals: Residuals, outcome: int) -> None:
        self.past = past = Past(residuals.logged)
        self.outcome, self.terms, self.sizes = outcome, list[Term](), th.zeros(0)
        surprises, self.actions = _signals(residuals, True), _signals(residuals, False)
        errors = remaining = residuals.errors[:, outcome]
        unexplained, instruments, regressors = residuals.model.given_action.residuals, [], []
        #: What the late effects add to each row's outcome.
        self.arrived = th.zeros(len(errors))
        while len(self.terms) < MOST_TERMS:
            for term, needed in past.suspects(remaining[:, None], surprises, LONGEST_LAG, len(residuals.tested)):
                instrument = past.summed(surprises[:, term.signal], term.first, term.last)
                worth = rms(surprises[:, term.signal]) * float(past.discounts[term.first - 1 : term.last].sum())
                least = MATERIAL * residuals.size / worth / (1 + len(self.terms))
                if self.terms and abs(_slope(unexplained(instrument[:, None])[:, 0], remaining, needed)) > least:
                    break
                if not self.terms and _matters(residuals, outcome, instrument, needed, least):
                    break
            else:
                break
            self.terms.append(term)
            instruments.append(instrument)
            regressors.append(past.summed(self.actions[:, term.signal], term.first, term.last))
            known, given = th.stack(instruments), th.stack(regressors, dim=1)
            new = unexplained(given)
            self.sizes = th.linalg.pinv(known @ new, rtol=1e-5) @ (known @ errors)
            remaining, self.arrived = errors - new @ self.sizes, given @ self.sizes

    def span(self) -> str:
        first, last = self.terms[0].first, self.terms[0].last
        return f"{first} step{'s' * (first > 1)}" if first == last else f"{first} to {last} steps"

    def moved(self) -> np.ndarray:
        """What to add to the rewards, so that each action earns its late effects at once. No policy's return changes."""
        logged, credit = self.past.logged, -self.arrived
        last_rows = np.flatnonzero(logged.steps.ends)
        last_rows = last_rows[last_rows.searchsorted(np.arange(len(logged)))]
        n_left = th.from_numpy(
            np.where(logged.steps.terminated[last_rows], last_rows - np.arange(len(logged)), LONGEST_LAG)
        )
        worth = th.nn.functional.pad(self.past.discounts.cumsum(dim=0), (1, 0))
        for term, size in zip(self.terms, self.sizes, strict=True):
            arrives = worth[n_left.clamp(term.first - 1, term.last)] - worth[term.first - 1]
            credit = credit + size * self.actions[:, term.signal] * arrives
        return credit.double().numpy()

    def lags(self) -> th.Tensor:
        """Whether each lag from 1 lies in or near the effects, whose faint edges the search misses."""
        is_near = th.zeros(len(self.past.discounts), dtype=th.bool)
        for term in self.terms:
            slack = (term.last - term.first + 1) // 2
            is_near[max(term.first - 1 - slack, 0) : term.last + slack] = True
        return is_near


def late_allowances(residuals: Residuals, found: list[LateEffects], policy: Departure) -> Iterator[Allowance]:
    """What is left of the policy's own late effects: counted where some were found, and elsewhere only suspected."""
    past, name = Past(residuals.logged), residuals.logged.reward_name
    if residuals.logged.is_one_step or not len(past.discounts):
        return

    def by_lag(weights: np.ndarray) -> th.Tensor:
        signal = th.from_numpy(policy.excess * weights).float()[:, None]
        return past.products(residuals.errors, signal, len(past.discounts))[:, :, 0] * past.discounts

    is_counted = th.zeros(residuals.errors.shape[1], len(past.discounts), dtype=th.bool)
    for effects in found:
        is_counted[effects.outcome] |= effects.lags()
    if found:
        total, error = total_and_error((by_lag(policy.weights) * is_counted).sum(dim=(1, 2)))
        yield Allowance("late effects", f"The late effect on {name} is known only roughly.", float(total), float(error))
    others = (by_lag(policy.all_weights) * ~is_counted)[:, REWARD].cumsum(dim=1)
    ends = sorted({min(lag, len(past.discounts)) for lag in (8, 32, 80, LONGEST_LAG)})
    totals, errors = total_and_error(others[:, [lag - 1 for lag in ends]])
    at = int((totals / errors).abs().argmax())
    cause = f"The actions may change {name} up to {ends[at]} steps later, and the log is too short to say by how much."
    yield Allowance("late effects", cause, stretch=hint(float(totals[at]), float(errors[at])), is_hint=True)


def impatience(found: list[LateEffects], policy: Departure, gain: float) -> Iterator[Allowance]:
    """Whether a gain is one only because a late cost is discounted, by a ``gamma`` that was hardly meant to excuse it."""
    weights, unpaid = th.from_numpy(policy.excess * policy.all_weights).float(), 0.0
    for late in (late for late in found if late.past.logged.gamma >= PATIENT):
        for term, size in zip(late.terms, late.sizes, strict=True):
            excused = (1 - late.past.discounts[term.first - 1 : term.last]).sum()
            unpaid += float(size * excused * (weights @ late.actions[:, term.signal]))
    if 0 < gain < -unpaid:
        cause = "The policy gains only because its late cost is discounted, and in the long run it loses. Try a higher gamma."
        yield Allowance("late effects", cause, stretch=unpaid)


def dead_time(residuals: Residuals) -> tuple[int, str] | None:
    """How long an action takes to reach the observation, if the one in between does not show that it is on its way."""
    logged, model, past = residuals.logged, residuals.model, Past(residuals.logged)
    goes_on, actions = th.from_numpy(~logged.steps.ends)[:, None], residuals.directions()[:, :-1]
    moves = (logged.next_features - logged.features)[:, :MOST_INPUTS] * goes_on
    errors = model.given_action.residuals(moves) * goes_on
    for term, needed in past.suspects(errors, actions, LONGEST_LAG):
        earlier, own = past.summed(actions[:, term.signal], term.first, term.last), errors[:, term.outcome]
        new = model.given_action.residuals(earlier[:, None])[:, 0]
        effect = abs(_slope(new, own, needed)) * rms(new)
        if rms(new) > 0.9 * float(earlier.std()) and effect > max(0.25 * rms(own), 0.1 * rms(moves[:, term.outcome])):
            codebook = logged.log.codebook
            names = codebook.names() if codebook and logged.observation_codec.is_plain else []
            name = names[term.outcome] if len(names) == logged.features.shape[1] else "the observation"
            return term.last, f"An action shows in {name} only {term.first + 1} steps after it"
    return None


def need_for_memory(residuals: Residuals) -> tuple[int, str] | None:
    """How far back the past matters in a way that no sum of late effects describes, and what shows it."""
    past, errors, model = Past(residuals.logged), residuals.errors, residuals.model
    actions = residuals.directions()[:, : min(len(residuals.tested), 3)]
    actions = actions / actions.std(dim=0).clamp_min(1e-12)
    signals = th.cat([actions, residuals.inputs[:, :MOST_INPUTS]], dim=1)

    def what(term: Term) -> str:
        thing = "what was done" if term.signal < actions.shape[1] else "the observation"
        return f"{thing} {'up to ' * (term.first < term.last)}{term.last} step{'s' * (term.last > 1)} before"

    for term, needed in past.suspects((errors[:, :, None] * actions[:, None]).flatten(1), signals, LONGEST_RECALL):
        outcome, action = divmod(term.outcome, actions.shape[1])
        product = past.summed(signals[:, term.signal], term.first, term.last) * actions[:, action]
        if _matters(residuals, outcome, product, needed, 2 * MATERIAL * residuals.size / rms(product)):
            return term.last, f"An action's effect depends on {what(term)}"
    for term, needed in past.suspects(actions, signals[:, actions.shape[1] :], LONGEST_RECALL):
        term = term._replace(signal=term.signal + actions.shape[1])
        earlier = past.summed(signals[:, term.signal], term.first, term.last)
        new = model.given_state.residuals(earlier[:, None])[:, 0]
        # The bias in an action's effect is the product of the two coefficients and the term's variance.
        if not (sway := abs(_slope(new, actions[:, term.outcome], needed)) * rms(new) ** 2):
            continue
        if any(_matters(residuals, x, earlier, 4, MATERIAL * residuals.size / sway) for x in range(errors.shape[1])):
            return term.last, f"Both the operator's action and its outcome follow {what(term)}"
    return None


def may_oscillate(residuals: Residuals, actions: np.ndarray) -> bool:
    """Whether the policy's feedback is near instability, by Nyquist's criterion on how it answers the operator's surprises.

    Each of its actions may be covered, and the swings that they would build up lie far outside the log.
    """
    past, model, surprises = Past(residuals.logged), residuals.model, residuals.surprises[:, residuals.tested]
    change = (model.terms(actions) - model.taken)[:, residuals.tested] + surprises
    sums = past.products(change - change.mean(dim=0), surprises, min(len(past.discounts), LONGEST_RECALL + 16))
    responses, errors = total_and_error(sums.diagonal(dim1=1, dim2=2) / surprises.square().sum(dim=0))
    responses = responses * (responses.abs() > 2 * errors)
    distances = np.fft.rfft(np.vstack([np.ones(len(residuals.tested)), -responses.numpy()]), 1024, axis=0)
    is_encircled = np.abs(np.unwrap(np.angle(distances), axis=0)[[0, -1]]).max() > 2
    return bool(is_encircled or np.abs(distances).min() < STABILITY_MARGIN)


def are_linked(residuals: Residuals, by_state: bool) -> bool:
    """Whether an action shows in the rows after its own. With ``by_state``, an observation that does counts too."""
    past, inputs = Past(residuals.logged), residuals.inputs[:, :MOST_INPUTS]
    signals = th.cat([residuals.directions(), inputs[:, : MOST_INPUTS * by_state]], dim=1)
    has_link = next(past.suspects(inputs, signals, LONGEST_RECALL), None) is not None
    return has_link or bool(LateEffects(residuals, REWARD).terms)
