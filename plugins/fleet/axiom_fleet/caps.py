"""What a policy earns under other caps than its own."""

import numpy as np
import pandas as pd

from axiom_fleet.bound import bound
from axiom_fleet.fleet import Fleet
from axiom_fleet.scoring import Policy, score

_SHARES = (0.25, 0.5, 0.75, 1, 1.5, 2)


def returns_by_cap(policy: Policy, fleet: Fleet, n_episodes: int = 500, seed: int = 0) -> pd.DataFrame:
    """The policy's ``mean`` return with its ``standard_error``, and the ``bound``, for several caps.

    Those are spread over the fleet's range, or lie from a quarter to twice its one cap. A model with a fixed ``budget`` gets
    each as its limit, with no more training. Any other policy is played at the fleet's own cap alone.
    """
    if fleet.caps is None:
        raise ValueError("this fleet has no cap; make it with cap=...")
    (low, high), budget, rows = fleet.caps, getattr(policy, "budget", None), {}
    is_adjustable = isinstance(budget, dict) and not isinstance(budget["limit"], str)
    caps = np.unique(np.linspace(low, high, len(_SHARES)) if low < high else np.multiply(_SHARES, low))
    for cap in caps[caps >= fleet.costs.min() * fleet.n_bridges].tolist():
        rows[cap] = {"bound": bound(fleet, cap)}
        if is_adjustable or fleet.observes_cap or cap == low:
            try:
                if is_adjustable:
                    policy.budget = {**budget, "limit": cap}  # type: ignore[attr-defined, dict-item]
                result = score(policy, fleet.with_cap(cap), n_episodes, seed)
            finally:
                if is_adjustable:
                    policy.budget = budget  # type: ignore[attr-defined]
            rows[cap] |= {"mean": result.mean, "standard_error": result.standard_error}
    return pd.DataFrame.from_dict(rows, "index")
