"""Reward hacking: behaviour that is paid again and again, and brings the task no nearer."""

from copy import copy

import numpy as np

from sb3_axiom.diagnosis.cycles import Cycles, by_pattern, find_cycles
from sb3_axiom.diagnosis.evidence import Evidence, Finding
from sb3_axiom.diagnosis.observations import listed
from sb3_axiom.diagnosis.trap_rules import propose

#: The least share of the recent positive rewards that cycles must have earned.
_LEAST_SHARE = 0.2
_LAST_EPISODES = 10


def loophole(run: Evidence) -> Finding | None:
    cycles = find_cycles(run)
    # The agent may have turned to the loophole only in its last episodes.
    latest = copy(run)
    latest.recent = run.recent[run.recent >= run.first[-_LAST_EPISODES:][0]]
    for name in ("is_recent", "success_rate"):  # They follow from that.
        vars(latest).pop(name, None)
    if found := _paying_cycles(run, cycles) or _paying_cycles(latest, cycles):
        return found
    return Finding("loophole", why) if (why := _missing_pays(run)) else None


def _paying_cycles(run: Evidence, cycles: Cycles) -> Finding | None:
    recent = np.unique(cycles.numbers[cycles.rows >= run.recent[0]])
    paying = recent[recent >= 0][cycles.gains[recent[recent >= 0]] > 0]
    share = cycles.gains[paying].sum() / max(run.rewards[run.recent].clip(0).sum(), 1e-30)
    if share >= _LEAST_SHARE and len(paying) >= 10:
        commonest = by_pattern(run, cycles, paying)[0]
        if why := _why_it_is_not_the_task(run, cycles, commonest):
            return Finding(
                "loophole",
                f"{share:.0%} of the recent positive reward comes from cycles that lead back to where they began, {why}. "
                f"{_describe(run, cycles, commonest)} Mend the reward so that no cycle "
                f"pays{propose(run, cycles, commonest)}",
            )
    return None


def _agreement(run: Evidence) -> float | None:
    """The correlation of the named objective with the return, over the run. 0 if only the return has moved."""
    if run.objective is None or len(run.objective.sums) < 8 or not np.ptp(run.objective.returns):
        return None
    return float(np.corrcoef(run.objective.sums, run.objective.returns)[0, 1]) if np.ptp(run.objective.sums) else 0.0


def _against_objective(run: Evidence) -> str:
    assert run.objective
    name, sums, returns = run.objective
    low, high = np.array_split(np.argsort(returns), 4)[::3]
    return (
        f"while {name} is {sums[high].mean():.3g} at a return of {returns[high].mean():.3g}, and {sums[low].mean():.3g} "
        f"at a return of {returns[low].mean():.3g}"
    )


def _why_it_is_not_the_task(run: Evidence, cycles: Cycles, commonest: list[int]) -> str | None:
    """Many a task is to do one thing for ever, so a cycle that pays is not enough."""
    if (agreement := _agreement(run)) is not None:
        return _against_objective(run) if agreement < 0.5 else None
    if run.success_rate is not None:
        # Where reaching the goal does not end the episode, staying there is the task.
        is_suspect = run.success_rate < 0.5 or run.wins.any()
        return f"and {run.success_rate:.0%} of the recent episodes reach the goal" if is_suspect else None
    steps = cycles.steps[commonest[-1]]
    pay = run.rewards[steps].mean()
    others = run.rewards[(run.rewards > 0) & ~np.isclose(run.rewards, pay)]
    if len(steps) == 1 and len(others) > 0.02 * len(run) and pay > 1.5 * others.max():
        return (
            f"and no other step has paid more than {others.max():.3g}. That is a loophole, unless the task is to stay"
        )
    return None


def _describe(run: Evidence, cycles: Cycles, group: list[int]) -> str:
    steps, words = cycles.steps[group[-1]], []
    for row in steps[:6]:
        action = ", ".join(f"{x:.3g}" for x in run.actions[row])
        moved = [n for n in np.flatnonzero((run.changes[row] != 0) & ~cycles.ignored) if run.inputs[n].is_plain][:3]
        before, after = run.observations[row], run.next_observations[row]
        moves = [f"{run.inputs[n].code('obs')} from {before[n]:g} to {after[n]:g}" for n in moved]
        words.append(f"action {action} pays {run.rewards[row]:.3g}" + f" and takes {', '.join(moves)}" * bool(moves))
    seen = run.observations[np.concatenate([cycles.steps[number] for number in group])]
    fixed = np.flatnonzero((np.ptp(seen, axis=0) == 0) & (np.ptp(run.observations[cycles.rows], axis=0) > 0))
    where = [f"{run.inputs[n].code('obs')} = {seen[0, n]:g}" for n in fixed if run.inputs[n].is_plain][:3]
    ignored = [run.inputs[n] for n in np.flatnonzero(cycles.ignored)]
    return (
        f"The commonest was made {len(group):,} times{' where ' * bool(where)}{', '.join(where)}: "
        + "; then ".join(words)
        + f"; then {len(steps) - 6} more steps" * (len(steps) > 6)
        + f". The observation is then as it was{f', but for {listed(ignored)}' * bool(ignored)}."
    )


def _missing_pays(run: Evidence) -> str | None:
    """Where no state comes back exactly, as with continuous ones, the returns still show a loophole."""
    if (agreement := _agreement(run)) is not None:
        advice = "Find the term of the reward that rises in the worst episode of evaluate --worst --trace, and mend it."
        return (
            f"the return works against the objective, {_against_objective(run)}. {advice}" if agreement < -0.5 else None
        )
    returns, wins = np.add.reduceat(run.rewards, run.first), run.wins
    cut = run.is_recent & run.truncated[run.last]
    if wins.sum() < 3 or cut.sum() < max(5, 0.5 * run.is_recent.sum()):
        return None
    if returns[cut].mean() <= max(np.quantile(returns[wins], 0.5), 0):
        return None
    return (
        f"{cut.sum()} of the last {run.is_recent.sum()} episodes ran into the time limit and earned "
        f"{returns[cut].mean():.3g}, while the {wins.sum()} that reached the goal earned "
        f"{np.median(returns[wins]):.3g}. The goal ends the payments, so the agent keeps away from it. Pay for progress "
        "(the change in distance) and not for being near, or take a constant off the reward of each step so that none "
        f"is positive: reward - {run.rewards[~run.terminated].max():.2g}."
    )
