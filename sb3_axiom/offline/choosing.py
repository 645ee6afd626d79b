"""How ``fit`` chooses among its candidates, and then judges the choice."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from sb3_axiom.algorithms.base import AxiomAlgorithm
from sb3_axiom.offline import candidates, rules
from sb3_axiom.offline.estimates import Estimate
from sb3_axiom.offline.estimator import Estimator
from sb3_axiom.offline.one_step import OneStepGain
from sb3_axiom.offline.ridge import N_FOLDS, least_squares_td
from sb3_axiom.offline.sequential import Z_90

#: A candidate's merit is its gain less so many standard errors. Against the clone, it gets so many more instead.
CAUTION, BENEFIT_OF_DOUBT = 0.5, 0.3
#: The log is dealt into quarters, and the last one judges. In each round so many contenders are estimated on another.
JUDGING, N_CONTENDERS = 3, (None, 3, 2)


@dataclass(frozen=True)
class Candidate:
    """One way of learning that was tried.

    :param name: How far it may depart from the operator, or the action that it always takes.
    :param settings: The arguments of ``from_logs`` in which it differs from the others.
    :param estimate: On rows that it did not learn from. That of the chosen one is flattered by the choice.
    :param chosen: Whether the model was learned in this way.
    """

    name: str
    settings: dict[str, Any]
    estimate: Estimate
    chosen: bool = False

    def to_dict(self) -> dict[str, Any]:
        return {"name": self.name, "settings": self.settings, "chosen": self.chosen, **self.estimate.to_dict()}


class Choice(NamedTuple):
    model: AxiomAlgorithm
    estimate: Estimate
    candidates: list[Candidate]
    baselines: dict[Any, Estimate]
    #: The rows of the estimator's log that had a part in learning or choosing.
    is_used: np.ndarray


def _error(estimate: Estimate) -> float:
    """The standard error, without what a check has added to one side."""
    return min(estimate.gain - estimate.interval[0], estimate.interval[1] - estimate.gain) / Z_90


def merit(estimate: Estimate) -> float:
    """What a check suspects counts in full, and sampling error in part."""
    if not (estimate.is_covered and estimate.is_within_bounds):
        return -np.inf
    return estimate.interval[0] + (Z_90 - CAUTION) * _error(estimate)


def best_of(merits: list[float], estimates: list[Estimate], n_learned: int) -> int:
    """The one of the highest merit that may beat the clone, which is first. A tie goes to a constant.

    A clone has hardly any error, so caution would always favour it. The first ``n_learned`` get the benefit of the doubt.
    """
    floor = merits[0] if np.isfinite(merits[0]) else 0
    hopes = (x + (CAUTION + BENEFIT_OF_DOUBT) * _error(estimates[at]) * (at < n_learned) for at, x in enumerate(merits))
    return max(
        (at for at, hope in enumerate(hopes) if at and hope >= floor), key=lambda at: (merits[at], at), default=0
    )


def _linear_gain(estimator: Estimator, actions: np.ndarray, next_actions: np.ndarray) -> float:
    """A second opinion, by values that are linear in the regression's design. It fails in other ways than a network."""
    logged, model, rows = estimator.logged, estimator.audit.residuals.model, estimator.method.rows
    if model.n_varying <= model.basis.n_linear:  # It has no room for what each action's effect depends on.
        return np.nan
    own, following = (model.terms(x[estimator.audit.rows[rows]]) for x in (actions, next_actions))
    here, there = model.given_action.design[rows], model.design(logged.next_features[rows], following)
    values = least_squares_td(here, there, rows, logged, logged.gamma)
    advantages = ((model.design(logged.features[rows], own) - here) @ values).numpy()
    return float(
        np.average(advantages, weights=logged.weights[rows] + 1e-300) * logged.weights.sum() / estimator.method.seen
    )


def _with_opinion(estimate: Estimate, opinion: float, usual_error: float) -> float:
    """The merit by both gains, each weighted by its precision. The second is no surer than estimates usually are.

    Off the log's own actions least-squares TD may be near singular, so an opinion outside the interval is passed over.
    """
    if not np.isfinite(own := merit(estimate)) or not estimate.interval[0] <= opinion <= estimate.interval[1]:
        return own
    share = _error(estimate) ** 2 / (_error(estimate) ** 2 + usual_error**2 + 1e-300)
    return own + share * (opinion - CAUTION * usual_error - own)


def _pooled(estimates: list[Estimate]) -> Estimate:
    """Estimates on different rows, as one."""
    gain, second, coverage = np.mean([(x.gain, x.second_gain, x.coverage) for x in estimates], axis=0).tolist()
    below, above = np.mean([np.subtract(x.interval, x.gain) for x in estimates], axis=0) / np.sqrt(len(estimates))
    figures = {"gain": gain, "second_gain": second, "coverage": coverage, "value": estimates[0].logged + gain}
    return replace(
        estimates[0],
        **figures,
        interval=(gain + float(below), gain + float(above)),
        steps=sum(x.steps for x in estimates),
    )


def _baselines(estimator: Estimator, constants: dict[Any, np.ndarray]) -> dict[Any, Estimate]:
    everywhere = {label: np.tile(action, (len(estimator.whole), 1)) for label, action in constants.items()}
    return {label: estimator.judge(actions, actions, is_final=False) for label, actions in everywhere.items()}


def _listed(tried: list[Candidate], baselines: dict[Any, Estimate]) -> list[Candidate]:
    return tried + [Candidate(f"always {label}", {}, estimate) for label, estimate in baselines.items()]


def _marked(tried: list[Candidate], best: int) -> list[Candidate]:
    return [replace(each, chosen=at == best) for at, each in enumerate(tried)]


def choose_by_quarters(
    estimator: Estimator, reach: int, rng: np.random.Generator, tell: Callable[[str], None]
) -> Choice:
    """Candidates learn from two quarters and are estimated on a third. The closest rivals go on to other quarters."""
    logged, whole = estimator.logged, estimator.whole
    parts, seed, recipes = logged.deal(JUDGING + 1, rng), int(rng.integers(2**31)), candidates.recipes_for(logged)

    results: list[list[Estimate]] = [[] for _ in recipes]
    opinions: list[list[float]] = [[] for _ in recipes]
    merits = np.zeros(len(recipes))
    for part, n_contenders in enumerate(N_CONTENDERS):
        contenders = np.argsort(-merits, kind="stable")[:n_contenders]
        if part:  # One that is clearly behind stays there.
            ceilings = np.array([_pooled(results[at]).interval[1] for at in contenders])
            contenders = contenders[np.isfinite(merits[contenders]) & (ceilings > merits.max())]
        if part and len(contenders) < 2:
            break
        estimator.learn_from(parts == part)
        for at in contenders:
            tell(f"Trying: {recipes[at].name}")
            with warnings.catch_warnings():  # A candidate's own values decide nothing.
                warnings.filterwarnings("ignore", "the learned values reach")
                model = candidates.train(recipes[at], logged, (parts != part) & (parts != JUDGING), seed, reach)
            actions = candidates.actions_of(model, whole)
            results[at].append(estimator.judge(*actions, is_final=False))
            opinions[at].append(_linear_gain(estimator, *actions))
        usual = float(np.quantile([_error(x[0]) for x in results], 0.4))
        pairs = zip(results, opinions, strict=True)
        merits = np.array([_with_opinion(_pooled(x), float(np.mean(y)), usual / len(x) ** 0.5) for x, y in pairs])
        # A far-sighted actor differs from run to run, so its estimate says less of the one that will be learned.
        is_fickle = [logged.action_codec.n_parameters and x.gamma_power == 1 and 0 < logged.gamma < 1 for x in recipes]
        merits -= [CAUTION * _error(_pooled(x)) if fickle else 0 for x, fickle in zip(results, is_fickle, strict=True)]

    tell("Trying: constant policies")
    estimator.learn_from(is_used := parts != JUDGING)
    constants = rules.constants(logged, estimator.behaviour)
    baselines = _baselines(estimator, constants)
    named = zip(recipes, results, strict=True)
    tried = _listed(
        [Candidate(x.name, candidates.settings_of(x, logged, reach), _pooled(y)) for x, y in named], baselines
    )
    best = best_of([*merits, *map(merit, baselines.values())], [each.estimate for each in tried], len(recipes))
    tell(f"Judging: {tried[best].name}")
    if best < len(recipes):
        model = candidates.train(recipes[best], logged, is_used, seed, reach)
    else:
        model = candidates.teach(
            estimator.audit.residuals, np.tile([*constants.values()][best - len(recipes)], (len(logged), 1)), seed
        )
    estimator.learn_from(~is_used)
    return Choice(
        model, estimator.judge(*candidates.actions_of(model, whole)), _marked(tried, best), baselines, is_used
    )


def choose_by_cross_fitting(estimator: Estimator, rng: np.random.Generator, tell: Callable[[str], None]) -> Choice:
    """Each fold is decided by the candidate that the other folds choose, as learned from those. So every row judges."""
    logged, whole, behaviour, method = estimator.logged, estimator.whole, estimator.behaviour, estimator.method
    assert isinstance(method, OneStepGain)

    def widened(actions: np.ndarray, others: np.ndarray) -> np.ndarray:
        """For the whole log, where only its newest part counts."""
        others = others.copy()
        others[estimator.audit.rows] = actions
        return others

    tell("Trying: rules and constant policies")
    constants, habit = rules.constants(logged, behaviour), behaviour.habit()
    #: Each candidate's actions: on a row that it did not learn from, and having learned from all.
    actions = {candidates.CLONE: [habit, habit]}
    for name, effects in (("simple rule", method.simple), ("flexible rule", method.flexible)):
        actions[name] = [rules.greedy(method.model, x, behaviour) for x in effects]
    everywhere = (widened(own, whole.steps.actions) for own, _ in actions.values())
    tried = [
        Candidate(name, {}, estimator.judge(x, x, is_final=False)) for name, x in zip(actions, everywhere, strict=True)
    ]
    tried = _listed(tried, baselines := _baselines(estimator, constants))
    options = [*actions.values(), *([np.broadcast_to(x, habit.shape)] * 2 for x in constants.values())]
    estimates = [each.estimate for each in tried]
    merits = np.array([*map(merit, estimates)])

    folds, unseen = method.model.folds, habit.copy()
    sums = np.array([np.bincount(folds, method.scores(own, behaviour.overlap(own)), N_FOLDS) for own, _ in options])
    for fold in range(N_FOLDS):
        without = (sums.sum(axis=1) - sums[:, fold]) / (folds != fold).sum() - sums.sum(axis=1) / len(folds)
        unseen[folds == fold] = options[best_of([*merits + without], estimates, len(tried))][0][folds == fold]
    best = best_of([*merits], estimates, len(tried))
    tell(f"Judging: {tried[best].name}")
    model = candidates.teach(estimator.audit.residuals, options[best][1], int(rng.integers(2**31)))
    final = candidates.actions_of(model, whole)[0]

    # The folds have trained each other's rules. Where those follow noise, that doubles the variance of their mean.
    unseen = widened(unseen, final)
    plain = estimator.judge(unseen, unseen, is_final=False)
    z = Z_90 * plain.gain / max(plain.interval[1] - plain.gain, 1e-300)
    found = estimator.judge(unseen, unseen, slack=(1 + 1 / (1 + min(abs(z) / 3, 100) ** 4)) ** 0.5)
    # The model is a copy of the rule, and what the copy loses is known from the reward's model.
    loss = max(float((method.advantages(options[best][1]) - method.advantages(final[estimator.audit.rows])).mean()), 0)
    own = estimator.judge(final, final)
    found = replace(found.moved_by(-loss), decisions=own.decisions, departure=own.departure, is_of_procedure=True)
    return Choice(model, found, _marked(tried, best), baselines, np.ones(len(logged), bool))
