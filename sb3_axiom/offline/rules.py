"""Candidates that need no training of their own: constant policies, and the best action by a model of the reward."""

from typing import Any

import numpy as np
import torch as th

from sb3_axiom.offline.behaviour import BehaviourPolicy
from sb3_axiom.offline.dataset import Dataset
from sb3_axiom.offline.ridge import OutcomeModel
from sb3_axiom.offline.wording import number
from sb3_axiom.spaces import MASK_KEY

#: How many constant policies are tried, where each costs a fitted Q evaluation and where it does not.
MOST_CONSTANTS, MOST_ONE_STEP_CONSTANTS = 4, 40
#: The quantiles of the logged numbers that are tried as constants.
LEVELS = (0.15, 0.5, 0.85)


def constants(logged: Dataset, behaviour: BehaviourPolicy) -> dict[Any, np.ndarray]:
    """Encoded actions that are always legal, the commonest first, each under its name in the user's terms."""
    codec, actions = logged.action_codec, logged.steps.actions
    n_choices, most = codec.n_branches, MOST_ONE_STEP_CONSTANTS if logged.is_one_step else MOST_CONSTANTS
    if n_choices:
        choices, counts = np.unique(actions[:, :n_choices], axis=0, return_counts=True)
        choices = choices[np.argsort(-counts, kind="stable")]
        if (mask := logged.steps.observations.get(MASK_KEY)) is not None:
            is_always_legal: Any = mask.reshape(len(mask), -1).all(axis=0)
            choices = choices[is_always_legal[choices.astype(int) + codec.offsets[:-1]].all(axis=1)]
        found = [np.median(actions[(actions[:, :n_choices] == x).all(axis=1)], axis=0) for x in choices[:most]]
        if len(choices) > most:  # None of so many need be covered.
            found = [x for x in found if behaviour.overlap(np.broadcast_to(x, actions.shape)).coverage > 0.5]
    else:
        found = [*np.quantile(actions, LEVELS, axis=0).astype(np.float32)]
    return {_name(action, logged): action for action in found}


def _name(action: np.ndarray, logged: Dataset) -> Any:
    codec, codebook = logged.action_codec, logged.log.codebook
    decision = codec.single(codec.decode(action[None]))
    if codebook and codebook.actions:
        decision = codebook.decision(decision)
    elif codec.width == codec.n_branches == 1:
        return int(np.ravel(decision)[0])
    else:
        values = np.append(action[: codec.n_branches] + codec.starts, codec.unscaled(action[None, codec.n_branches :]))
        return ", ".join(map(number, values[np.append(np.ones(codec.n_branches, bool), logged.in_use(action[None]))]))
    if isinstance(decision, dict):
        return ", ".join(
            f"{key} {number(x) if isinstance(x, float) else x}" for key, x in decision.items() if x is not None
        )
    return float(f"{decision:.4g}") if codec.n_parameters else decision


def greedy(model: OutcomeModel, effects: th.Tensor, behaviour: BehaviourPolicy) -> np.ndarray:
    """In each row, the covered action with the largest effect. The model is a sum, so each part is chosen by itself."""
    codec, is_covered = model.logged.action_codec, behaviour.covered_classes()
    actions, worth = np.zeros((len(effects), codec.width), np.float32), np.zeros((len(effects), codec.n_parameters))
    for at in range(codec.n_parameters):
        levels, column = behaviour.levels(at), codec.n_branches + at
        own = effects[:, codec.n_actions + at * model.n_bumps :][:, : model.n_bumps]
        values = np.where(
            is_covered[:, column, : len(levels)], (own @ model.bumps(th.from_numpy(levels).float()).T).numpy(), -np.inf
        )
        actions[:, column], worth[:, at] = levels[values.argmax(axis=1)], values.max(axis=1)
    for at, (start, size) in enumerate(zip(codec.offsets, codec.branches, strict=False)):
        values = effects[:, start : start + size].numpy()
        if codec.ownership is not None:
            values = values + worth @ codec.ownership.T
        actions[:, at] = np.where(is_covered[:, at, :size], values, -np.inf).argmax(axis=1)
    return actions
