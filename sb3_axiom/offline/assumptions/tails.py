"""Whether the gain rests on a few extreme rewards, or on rewards that the reader could not keep."""

import math
from collections.abc import Iterator

import numpy as np

from sb3_axiom.offline.assumptions.residuals import REWARD, Allowance, Departure, Residuals
from sb3_axiom.offline.wording import number

#: At most so many rewards are rare, and each lies so many of the others' standard deviations from what was expected.
MOST_RARE, EXTREME = 20, 8


def tail_allowances(residuals: Residuals, policy: Departure) -> Iterator[Allowance]:
    logged, rewards = residuals.logged, residuals.logged.rewards
    # The ratio of a row on which the policy and the operator agree, as it is for most of the policy's weight.
    ratio = float(np.mean(policy.excess**2)) + 1
    if (lost := logged.log.origin.lost).n_known:
        excess = lost.total - lost.n_known * logged.steps.rewards.mean(dtype=float)
        cause = (
            f"The reader dropped {lost.n_known:,} rows whose {logged.reward_name} is {number(lost.total)} in all, and nothing "
            "says what earned that. Fill in their blanks, and give the table itself in place of steps that were loaded."
        )
        stretch = excess * policy.all_weights.mean() * (ratio - 1)
        yield Allowance("every reward", cause, stretch=stretch)

    # The raw reward must be extreme too: a regression spreads an outlier over its neighbours.
    errors, distances = residuals.errors[:, REWARD].double().numpy(), np.abs(rewards - np.median(rewards))
    order = np.argsort(-distances)
    rare = order[:MOST_RARE][distances[order[:MOST_RARE]] > EXTREME * rewards[order[MOST_RARE:]].std()]
    if not len(rare := rare[np.abs(errors[rare]) > distances[rare] / 2]):
        return
    excess = policy.excess[rare]
    if not (policy.weights[rare] > 0).all():
        # A policy that learned from these rows may dodge them alone, so they count as others with their action do.
        actions = logged.steps.actions
        is_alike = (np.abs(actions[rare, None] - actions) < 0.25).all(axis=2)
        usual = is_alike @ policy.excess / is_alike.sum(axis=1)
        excess = np.where((policy.weights[rare] > 0) | (excess * errors[rare] < usual * errors[rare]), excess, usual)
    terms = excess * errors[rare] * policy.all_weights[rare]
    shift = terms.sum() - policy.excess[rare] * errors[rare] @ policy.weights[rare]
    # The next such event may fall on a row that weighs more than these did.
    one_more = np.abs(errors[rare]).max() * policy.all_weights.mean() * math.sqrt(ratio - 1)
    cause = (
        f"The gain rests on {len(rare)} extreme value{'s' * (len(rare) > 1)} of {logged.reward_name}, such as "
        f"{number(logged.steps.rewards[rare[0]])} at {logged.circumstances.when(rare[0])}. Only a much longer log can show "
        "how often each action brings one."
    )
    is_judged = policy.weights[rare] > 0
    yield Allowance(
        "rare rewards",
        cause,
        float(shift),
        math.hypot(one_more, *terms[~is_judged]),
        counted=math.hypot(*terms[is_judged]),
    )
    # The upper 95% bound of a small Poisson count lies about two events beyond the normal one.
    for side in (terms[terms < 0], terms[terms > 0]):
        yield Allowance("rare rewards", cause, stretch=2 * float(side @ side / side.sum()) if len(side) else 0.0)
