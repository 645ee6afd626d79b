"""Unlearning a loophole, once a trap penalty has made it worthless.

Values that were learned under the old reward fall by only a share ``1 - gamma`` with each move of the targets, and an agent
that has stopped exploring never sees the real task. So the penalty alone changes little for long.
"""

from typing import Any

from sb3_axiom.policies import AxiomPolicy
from sb3_axiom.replay.saved import TRAP_TERM

#: The steps of ``learn`` over which the old policy shows whether it lives on traps.
WATCHED_STEPS = 500
#: It does if the penalty takes this share of its positive rewards.
_LEAST_SHARE = 0.2
_SHRINKAGE = 0.02


def is_due(model: Any) -> bool:
    """Whether the penalty is new to the values, or at least twice the one that they were learned with."""
    return 0 < model.trap_penalty >= 2 * model._axiom.progress.learned_penalty and model._n_updates > 0


def unlearn(model: Any) -> float:
    """If the last steps lived on traps, shrink the values, which keeps their order, and start exploration again.

    :return: The share of those steps that were traps, or 0 if nothing was done.
    """
    storage, progress = model.replay_buffer.experience.storage, model._axiom.progress
    slots, progress.learned_penalty = storage.newest(WATCHED_STEPS), model.trap_penalty
    traps = storage.amounts[slots, storage.term_names.index(TRAP_TERM)]
    if traps.sum() * model.trap_penalty <= _LEAST_SHARE * storage.rewards[slots].clip(0).sum() or traps.sum() < 3:
        return 0.0
    with model.policy.shared.lock:
        AxiomPolicy.rescale_values(model.policy, _SHRINKAGE)  # Not SAC's own, which would shrink its temperature too.
        model._axiom.forget_weights()
    progress.keeps_final_exploration = False
    progress.exploration_start, progress.exploration_end = model.num_timesteps, model._total_timesteps
    return float(traps.mean())
