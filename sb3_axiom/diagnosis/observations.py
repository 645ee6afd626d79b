"""Checks of what the agent sees."""

from itertools import pairwise
from typing import Any

import numpy as np

from sb3_axiom.diagnosis import regression
from sb3_axiom.diagnosis.evidence import Entry, Evidence, Finding, certain

#: The history is the mean action over each of these spans of steps back.
_SPANS = (1, 2, 3, 4, 5, 7, 9, 13, 17, 25, 33)
_MOST_TARGETS = 64


def listed(entries: list[Entry], root: str = "obs") -> str:
    names = list(dict.fromkeys(entry.code(root) for entry in entries))
    return ", ".join(names[:6]) + f" and {len(names) - 6} more" * (len(names) > 6)


def is_frozen(run: Evidence) -> bool:
    """A bandit's observation does not move either, but its episodes have one step, or its space has one point."""
    return not run.moves.any() and run.lengths.mean() > 2 and any((x.leaf.low < x.leaf.high).any() for x in run.inputs)


@certain
def frozen_observation(run: Evidence) -> Finding | None:
    if not is_frozen(run) or run.steps.actions.std(axis=0).max() < 0.1 or _is_bandit(run):
        return None
    resets = "only reset() changes it" if np.ptp(run.observations, axis=0).any() else "nor does reset()"
    return Finding(
        "frozen_observation",
        f"none of {len(run):,} steps changed the observation; {resets}. The agent cannot see what its actions do. Have "
        "step() build the observation from the new state, and return that.",
    )


def _is_bandit(run: Evidence) -> bool:
    """The action decides the reward, for a context that stays, so there is nothing more to see."""
    rows = regression.sample(np.flatnonzero(run.time > 0))
    context = regression.state_features(run, run.observations[rows])
    both = np.hstack([context, regression.action_features(run, rows)])
    past = np.hstack([both, regression.action_features(run, rows - 1), run.rewards[rows - 1, None]])
    without, knowing, remembering = (
        regression.unexplained(regression.expanded(x), run.rewards[rows, None])[0] for x in (context, both, past)
    )
    least = 0.5 if np.ptp(context.astype(float), axis=0).any() else 0.1
    return min(without, 1) - knowing > least and knowing - remembering < max(0.2 * knowing, 0.02)


def stuck_inputs(run: Evidence) -> Finding | None:
    """Inputs that never vary. One or two at a value other than 0 tend to be the plant's settings, and do no harm."""
    plain = [n for n, x in enumerate(run.inputs) if x.is_plain and x.leaf.low[x.index] < x.leaf.high[x.index]]
    # A category, a flag or a count may be waiting for something that the agent has yet to do.
    real = [n for n in plain if run.inputs[n].leaf.kind == "box" and not run.inputs[n].leaf.is_whole]
    both = np.concatenate([run.observations[:, real], run.next_observations[run.last][:, real]])
    stuck = {n: value for n, value, span in zip(real, both[0], np.ptp(both, axis=0), strict=True) if not span}
    if 4 * len(stuck) < len(plain):
        stuck = {n: value for n, value in stuck.items() if not value and len(plain) <= 32}
    if not stuck or is_frozen(run):
        return None
    shown = ", ".join(f"{run.inputs[n].code('obs')} is {value + 0:g}" for n, value in list(stuck.items())[:6])
    return Finding(
        "constant_input",
        f"{shown}{f', and {len(stuck) - 6} more are constant' * (len(stuck) > 6)} in all {len(run):,} steps. If that should "
        "vary, the env does not write it into the observation, or clips or rounds it away. If not, leave it out.",
    )


def hidden_state(run: Evidence) -> Finding | None:
    """The past predicts what happens next, beyond the observation and the action."""
    rows = regression.sample(np.flatnonzero(run.time > 0), 12_000)
    has_memory = getattr(run.model, "memory", False) or getattr(run.model, "observation_stages", None)
    if has_memory or len(rows) < 1500 or any(x.index is None for x in run.inputs) or is_frozen(run):
        return None
    is_real = [x.leaf.kind == "box" and (x.is_plain or len(x.leaf.shape) == 1) for x in run.inputs]
    columns = np.flatnonzero(is_real & (run.moves > 0.05) & ~run.clocks)[:_MOST_TARGETS]
    names = [*(f"the next change in {run.inputs[n].code('obs')}" for n in columns), "the reward"]
    targets = np.column_stack([run.changes[rows][:, columns], run.rewards[rows]])
    now = np.hstack([regression.state_features(run, run.observations[rows]), regression.action_features(run, rows)])
    features = regression.expanded(now)
    without = regression.unexplained(features, targets)
    past = _history(run, rows)
    # With few rows, the past alone does better than its random functions.
    both = (
        np.hstack([features, x]) for x in (regression.standardized(past), regression.expanded(np.hstack([now, past])))
    )
    remembering = np.minimum(*(regression.unexplained(x, targets) for x in both))
    without = without.clip(max=1)
    best = np.where(_is_gain(without, remembering), without - remembering, 0).argmax()
    if not _is_gain(without[best], remembering[best]):
        return None
    # The past also helps a weak model with dynamics that are merely hard, so a stronger one gets a try without it.
    without[best] = min(without[best], regression.unexplained_by_network(now, targets[:, best]))
    if not _is_gain(without[best], remembering[best]):
        return None
    causes = "the reward depends on a target or a count that it does not show, or comes late"
    if best < len(columns):
        causes = "a speed is missing, say, or an action or a reading arrives late"
    return Finding(
        "hidden_state",
        f"the observation and the action explain {1 - without[best]:.0%} of the variance of {names[best]}, and with the "
        f"episode's earlier steps that is {1 - remembering[best]:.0%}. So the observation is not the whole state: {causes}. "
        "Put what is missing into the observation. If earlier observations and actions show it, set memory=True instead.",
    )


def _is_gain(without: Any, remembering: Any) -> Any:
    """Of the shares of a variance that are left: the past explains much of the whole, or nearly all the rest."""
    gain = without - remembering
    return ((gain > 0.2) & (gain > 0.4 * without)) | ((gain > 0.02) & (gain > 0.8 * without))


def _history(run: Evidence, rows: np.ndarray) -> np.ndarray:
    starts = rows - run.time[rows]
    seen = run.observations[:, np.flatnonzero(run.moves)[:_MOST_TARGETS]]
    parts = [seen[rows] - seen[np.maximum(rows - lag, starts)] for lag in (1, 3)]
    parts += [seen[starts], run.rewards[rows - 1, None]]
    for near, far in pairwise(_SPANS):
        lags = range(near, far)
        parts.append(sum(regression.action_features(run, rows - lag) * (rows - lag >= starts)[:, None] for lag in lags))
    return np.hstack(parts)
