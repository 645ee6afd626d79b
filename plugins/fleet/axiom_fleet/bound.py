"""What no policy can beat under a yearly cap."""

import numpy as np

from axiom_fleet.fleet import CONDITIONS, HEALTH, START, Fleet
from sb3_axiom.checks import check_number


def bound(fleet: Fleet, cap: float | None = None) -> float:
    """The best expected return if the cap had to hold only on average in each year.

    It is a linear programme over the expected number of bridges ``[kind, year, work, condition]``.

    :param cap: In k$. By default the fleet's own, or the largest of its range.
    """
    from scipy import sparse  # Here, since every run imports every plugin.
    from scipy.optimize import linprog

    if cap is None and fleet.caps is None:
        raise ValueError("this fleet has no cap; give one, or call solve(fleet) for the optimum with none")
    cap = fleet.caps[1] if cap is None and fleet.caps else cap
    check_number("cap", cap, high=1e30)
    weights, counts = np.unique(fleet.weights, return_counts=True)
    years, n_conditions = sparse.eye(fleet.horizon), len(CONDITIONS)
    rewards = weights[:, None, None] * (fleet.transitions * HEALTH).sum(-1) - fleet.cost_weight * fleet.costs[:, None]
    # The bridges that get some work in a condition are those that last year's works left in it.
    treated = sparse.kron(years, np.tile(np.eye(n_conditions), fleet.n_works))
    left = sparse.kron(sparse.eye(fleet.horizon, k=-1), fleet.transitions.reshape(-1, n_conditions).T)
    spent = sparse.kron(years, np.repeat(fleet.costs, n_conditions)[None])
    result = linprog(
        -np.tile(rewards.reshape(len(weights), -1), fleet.horizon).ravel(),
        A_ub=sparse.hstack([spent] * len(weights)),
        b_ub=np.full(fleet.horizon, cap),
        A_eq=sparse.block_diag([treated - left] * len(weights)),
        b_eq=np.outer(counts, np.pad(START, (0, (fleet.horizon - 1) * n_conditions))).ravel(),
    )
    if not result.success:
        raise ValueError(f"a cap of {cap:,g} k$ has no bound: {result.message}")
    return -float(result.fun)
