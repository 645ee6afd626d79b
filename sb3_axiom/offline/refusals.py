"""Refusing a log from which nothing can be learned or judged."""

import warnings

import numpy as np

from sb3_axiom.data import LogWarning
from sb3_axiom.data.fields import PROBABILITY_KEY
from sb3_axiom.offline.dataset import Dataset

MIN_STEPS = 200
#: On how many rows the inputs are compared with the actions.
N_COMPARED = 5000


def check_log(logged: Dataset) -> None:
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
        if not (steps.rewards[0] and logged.terminates and np.ptp(lengths)):
            raise ValueError(f"{what}, so no action is better than another; check which column holds the rewards")
        warnings.warn(f"{what}, so only the length of an episode counts", LogWarning, stacklevel=4)
    for row in np.flatnonzero((logged.probabilities < 0) | (logged.probabilities > 1))[:1]:
        where = logged.log.origin.at(f"infos/{PROBABILITY_KEY}", row)
        raise ValueError(f"{where} is no probability; give the chance that the step's own action had, as a fraction")
    if logged.probabilities.any() and logged.action_codec.n_parameters:
        raise ValueError(
            "probabilities are those of choices, and this log's action has a number, which has only a density; leave them "
            "out, or list the action's column in categories="
        )
    inputs = logged.log.codebook.inputs if logged.log.codebook else []
    if logged.is_one_step and logged.reward_name in (column.name for column in inputs):
        raise ValueError(
            f"the observation holds the reward's own column, {logged.reward_name!r}, which is not known before deciding; "
            "leave it out of the observations"
        )
    if name := _copy_of_action(logged):
        raise ValueError(
            f"the observation's {name} is a copy of the action's own column, which a policy cannot know before it acts; "
            "leave it out of the observations, or give the previous step's action"
        )


def _copy_of_action(logged: Dataset) -> str | None:
    """The name of an input that equals a parameter, or that is a choice under other labels."""
    codec, leaves, codebook = logged.action_codec, logged.observation_codec.inputs, logged.log.codebook
    rows = np.unique(np.linspace(0, len(logged) - 1, N_COMPARED).astype(int))
    actions = logged.steps.actions[rows]
    parameters = codec.unscaled(actions[:, codec.n_branches :])
    for leaf in leaves:
        values = logged.steps.observations[leaf.name][rows].reshape(len(rows), -1)
        found = [_relabellings(values, choices) for choices in actions[:, : codec.n_branches].T]
        for taken, is_used in zip(parameters.T, logged.in_use(actions).T, strict=True):
            if is_used.any() and (spread := np.ptp(taken[is_used])):
                found.append(np.isclose(values[is_used], taken[is_used, None], 1e-6, 1e-5 * spread).all(axis=0))
        for entry in np.flatnonzero(np.any(found, axis=0))[:1] if found else ():
            if codebook is not None and len(leaves) == 1:
                return repr(codebook.names(leaf.name)[entry])
            return f"{leaf.name!r} at [{entry}]" if leaf.shape else repr(leaf.name)
    return None


def _relabellings(values: np.ndarray, choices: np.ndarray) -> np.ndarray:
    """``[inputs]``: whether each has a value of its own for every choice, or is one of a set of flags for them."""
    _, firsts, kinds = np.unique(choices, return_index=True, return_inverse=True)
    table = values[firsts].astype(float)
    is_fixed = (values == table[kinds]).all(axis=0) & (len(firsts) > 1)
    is_flag = is_fixed & (np.count_nonzero(table, axis=0) == 1)
    is_distinct = is_fixed & np.diff(np.sort(table, axis=0), axis=0).all(axis=0)
    return is_distinct | (is_flag & table[:, is_flag].any(axis=1).all())
