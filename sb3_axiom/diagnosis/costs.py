"""Checks of the costs that ``limits`` reads."""

from collections.abc import Iterator

import numpy as np

from sb3_axiom.diagnosis.evidence import Evidence, Finding, certain


@certain
def misread_costs(run: Evidence) -> Iterator[Finding]:
    """A cost is given as a penalty would be, or as the episode's sum so far."""
    for term, costs in run.costs:
        if costs.min() < 0 and costs.max() <= 0 <= term.limit:
            yield Finding(
                "cost_sign",
                f"the cost {term.name!r} is never above 0, so its limit of {term.limit:g} holds whatever the agent does. Give "
                "a cost as a positive number, unlike a penalty.",
            )
        gains = np.where(run.time > 0, np.diff(costs, prepend=0), 0)
        firsts, lasts = costs[run.first].mean(), costs[run.last].mean()
        # One rise is a flag that stays up, such as for having left the road.
        if (
            gains.min() >= 0
            and (np.add.reduceat(gains > 0, run.first, dtype=int) > 1).sum() >= 5
            and lasts > 5 * abs(firsts)
        ):
            yield Finding(
                "running_total",
                f"the cost {term.name!r} only ever rises within an episode, from {firsts:.3g} to {lasts:.3g} on average, as a "
                "running total does. limits adds the steps up itself, so put only that step's cost into info.",
            )
