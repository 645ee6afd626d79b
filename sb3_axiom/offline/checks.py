"""Refusing a log from which nothing can be learned or judged."""

import warnings

import numpy as np

from sb3_axiom.data import LogWarning
from sb3_axiom.offline.logged import Logged

MIN_STEPS = 200


def check_log(logged: Logged) -> None:
    steps = logged.steps
    if len(logged) < MIN_STEPS:
        raise ValueError(
            f"the log is too small: it has {len(logged)} steps, and at least {MIN_STEPS} are needed; a clear answer "
            "usually takes thousands"
        )
    if not np.ptp(steps.actions, axis=0).any():
        raise ValueError(
            "the log has only one action, the same on every step, so it cannot show what another would do; check which "
            "column holds the actions, or log a period in which they vary"
        )
    if not np.ptp(steps.rewards):
        lengths = np.diff(np.flatnonzero(steps.ends), prepend=-1)
        what = f"the log's reward is constant, {steps.rewards[0]:g} on every step"
        if not (steps.rewards[0] and logged.per_episode and np.ptp(lengths)):
            raise ValueError(f"{what}, so no action is better than another; check which column holds the rewards")
        warnings.warn(f"{what}, so only the length of an episode counts", LogWarning, stacklevel=4)
    if name := _copy_of_action(logged):
        raise ValueError(
            f"the observation's {name} is a copy of the action's own column, which a policy cannot know before it acts; "
            "leave it out of the observations, or give the previous step's action"
        )


def _copy_of_action(logged: Logged) -> str | None:
    """The name of an input that an action can be read from by a change of units alone."""
    observations, actions, codec = logged.steps.observations, logged.steps.actions, logged.action_codec
    rows = np.unique(np.linspace(0, len(logged) - 1, 5000).astype(int))
    taken = actions[rows].astype(float)
    # A label comes as one input for each of its values.
    labels = [taken[:, [branch]] == np.arange(n) for branch, n in enumerate(codec.branches) if n > 2]
    targets = _standardized(np.concatenate([taken, *labels], axis=1))
    for leaf in logged.observation_codec.inputs:
        values = observations[leaf.name].reshape(len(logged), -1)
        is_alike = np.abs(targets.T @ _standardized(values[rows].astype(float))) / len(rows) > 1 - 1e-7
        entries, start = [np.flatnonzero(is_alike[: codec.width].any(axis=0))], codec.width
        for label in labels:
            matches, start = is_alike[start : start + label.shape[1]], start + label.shape[1]
            if matches[label.any(axis=0)].any(axis=1).all():
                entries.append(np.flatnonzero(matches.any(axis=0)))
        for entry in np.concatenate(entries)[:1]:
            if logged.log.codebook is not None:
                return repr(logged.log.codebook.names()[entry])
            return f"{leaf.name!r} at [{entry}]" if leaf.shape else repr(leaf.name)
    return None


def _standardized(values: np.ndarray) -> np.ndarray:
    spread = values.std(axis=0)
    return (values - values.mean(axis=0)) / np.where(spread > 0, spread, 1)
