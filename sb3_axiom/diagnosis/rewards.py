"""Checks of the reward, and of the values that were learned from it."""

import numpy as np

from sb3_axiom.diagnosis.evidence import Evidence, Finding, certain


@certain
def no_reward(run: Evidence) -> Finding | None:
    sources = [run, *filter(None, [run.demos])]
    low, *others = {x for each in sources for x in each.reward_range}
    if not run.is_over or others or _has_hindsight(run):
        return None
    # A constant reward teaches something where the agent decides how long an episode lasts.
    if low and any(x.ever_terminates for x in sources) and (_lengths_differ(sources) or not run.terminated.any()):
        return None
    lengths = run.lengths[run.finished]
    return Finding(
        "no_reward",
        f"every stored step had the reward {low:g}"
        + (f", and episodes last at most {lengths.max():,} steps" if len(lengths) else "")
        + ". So nothing tells a good action from a bad one. Check that step() returns the reward. If it comes only at a "
        "goal, raise the time limit, give demos=, pay for progress, or start some episodes near the goal.",
    )


def _has_hindsight(run: Evidence) -> bool:
    """Then training has other rewards than those that are stored."""
    return hasattr(run.model.replay_buffer, "n_sampled_goal")


def _lengths_differ(sources: list[Evidence]) -> bool:
    return len(np.unique(np.concatenate([x.lengths[x.finished] for x in sources]))) > 1


def reward_offset(run: Evidence) -> Finding | None:
    """Where episodes can end early, an offset is a bonus for staying or a cost of time, and so part of the task."""
    mean, spread = run.rewards.mean(), run.rewards.std()
    # A reward that is the same at most steps is a sparse one.
    is_sparse = np.mean(run.rewards == np.median(run.rewards)) > 0.5 and abs(np.median(run.rewards)) <= 2 * np.ptp(
        run.rewards
    )
    if not 0 < 10 * spread < abs(mean) or is_sparse or (run.terminated.any() and _lengths_differ([run])):
        return None
    return Finding(
        "reward_offset",
        f"the reward is {mean:.4g} with a standard deviation of {spread:.3g}, so the part that the agent can change is "
        f"{spread / abs(mean):.1%} of what its values must hold. Take the constant off: return reward "
        f"{'-' if mean > 0 else '+'} {abs(mean):.4g}.",
    )


def running_total(run: Evidence) -> Finding | None:
    """The reward of a step is the episode's sum so far."""
    rows = np.flatnonzero(run.time > 0)
    gains = run.rewards[rows] - run.rewards[rows - 1]
    moved, firsts, lasts = gains[gains != 0], run.rewards[run.first], run.rewards[run.last]
    if len(moved) < 0.5 * len(run) or abs(np.sign(moved).mean()) < 0.99:
        return None
    # Sums start from one step's gain. A state that only worsens or only improves does not.
    if not (abs(np.median(firsts)) < 3 * abs(moved).mean() and abs(lasts.mean()) > 5 * abs(firsts.mean())):
        return None
    return Finding(
        "running_total",
        f"the reward only ever {'rises' if moved.mean() > 0 else 'falls'} within an episode, from {firsts.mean():.3g} to "
        f"{lasts.mean():.3g} on average, as a running total does. Have step() return only what that step has earned.",
    )


def quitting_pays(run: Evidence) -> Finding | None:
    """Episodes end in a failure, whose cost is less than that of going on."""
    is_late = run.is_recent | (run.finished & (run.last >= run.last[-11:][0]))
    ends = run.last[is_late & run.terminated[run.last] & ~run.wins & (run.lengths > 1)]
    if len(ends) < max(4, 0.2 * is_late.sum()) or not _lengths_differ([run]) or (run.success_rate or 0) > 0.5:
        return None
    before = np.concatenate([np.arange(end - min(run.time[end], 20), end) for end in ends])
    final, usual, gamma = run.rewards[ends].mean(), run.rewards[before].mean(), run.model.gamma
    going_on = usual / max(1 - gamma, 1e-3)
    # An end that pays no less than the steps before it may be the goal, unless the env says that it is not.
    is_failure = final < 1.2 * usual or bool(run.successes)
    if not (is_failure and going_on < min(final, 0)):
        return None
    return Finding(
        "quitting_pays",
        f"{len(ends)} of the last {is_late.sum()} episodes terminated early, with a last reward of {final:.3g}. The "
        f"steps before that paid {usual:.3g} each, which comes to {going_on:.3g} with gamma={gamma:g}. So it pays the "
        f"agent to end the episode. Give that end a reward of {2 * going_on:.2g}, or add {-2 * usual:.2g} to the reward "
        "of every other step"
        + (f", or set gamma={max(1 - 4 * usual / final, 0):.2f} or less." if final < 10 * usual else "."),
    )


def values(run: Evidence) -> Finding | None:
    """The model's values lie far outside all the discounted returns that were ever seen."""
    if run.values is None or run.model._n_updates < 100 or _has_hindsight(run):
        return None
    from scipy.signal import lfilter  # It is slow to import, and learn's checks have no need of it.

    gamma, rows = run.model.gamma, run.recent[:: -(-len(run.recent) // 500)]
    # An episode that was cut goes on, as far as the values know, at its mean reward.
    rates = np.add.reduceat(run.rewards, run.first) / run.lengths
    tails = np.where(run.terminated[run.last], 0, rates / max(1 - gamma, 1e-3))
    sums = np.append(lfilter([1], [1, -gamma], run.rewards[::-1])[::-1], 0)
    last = run.last[run.episode]
    returns = sums[:-1] + gamma ** (last + 1 - np.arange(len(run))) * (tails[run.episode] - sums[last + 1])
    low, high, found = returns.min(), returns.max(), float(np.mean(run.values(rows)))
    margin = 2 * max(abs(low), abs(high), *np.abs(run.reward_range))
    if not np.ptp(returns) > 1e-6 * margin or low - margin <= found <= high + margin:
        return None
    return Finding(
        "values",
        f"the model values its recent steps at {found:.3g}, but the discounted returns that followed were "
        f"{returns[rows].mean():.3g}, and none in the run lay outside {low:.3g} to {high:.3g}. Its values have "
        f"diverged. Lower gamma ({gamma:g}) or learning_rate, or move the target network more slowly; the defaults do "
        "all three.",
    )
