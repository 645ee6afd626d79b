"""Gathering the evidence from a model and its replay buffer."""

from functools import partial
from typing import Any

import numpy as np
import torch as th

from sb3_axiom.data import EncodedSteps, Transitions
from sb3_axiom.data.recording import normalized
from sb3_axiom.diagnosis.evidence import Evidence
from sb3_axiom.envs.normalization import reward_unit
from sb3_axiom.networks.layers import training_pass
from sb3_axiom.replay.buffer import AxiomReplayBuffer
from sb3_axiom.replay.storage import ENDED, TERMINATED, Storage
from sb3_axiom.spaces import ActionCodec, ObservationCodec
from sb3_axiom.spaces.description import describe
from sb3_axiom.stock.views import is_axiom

#: Of a longer run, the oldest quarter of so many steps is read, and the newest three quarters.
_MOST_STEPS = 200_000
#: Large observations make that fewer.
_MOST_NUMBERS = 40_000_000
#: One of SB3's buffers can only be read whole.
_MOST_STOCK_NUMBERS = 250_000_000


def evidence_of(model: Any, most_steps: int = _MOST_STEPS) -> Evidence:
    """Of an off-policy model, ours or a stock one."""
    buffer, is_ours = getattr(model, "replay_buffer", None), is_axiom(type(model))
    if is_ours and model._axiom.progress.is_offline:
        raise ValueError(
            "a diagnosis needs steps that the agent took itself; to judge a model from a log, use estimate()"
        )
    if buffer is None or not getattr(buffer, "n_transitions", buffer.size()):
        raise ValueError(
            f"a diagnosis reads the replay buffer, and this {type(model).__name__} has no steps in one; call learn() first, "
            "or load a checkpoint or a saved buffer, since save() leaves the steps out"
        )
    if isinstance(buffer, AxiomReplayBuffer) and is_ours:
        with model.policy.shared.lock:
            run = _of_storage(buffer.experience.storage, model, most_steps)
            run.demos = _of_storage(buffer.demos.storage, model, most_steps) if buffer.demos else None
        run.values = partial(_values, model, run.steps)
    else:
        run = _of_stock_buffer(buffer, model)
    run.model, run.successes = model, [bool(x) for x in model.ep_success_buffer or ()]
    return run


def _of_storage(storage: Storage, model: Any, most: int) -> Evidence:
    buffer, size = model.replay_buffer, storage.size
    most = min(most, max(_MOST_NUMBERS // sum(x.size for x in buffer.observation_codec.leaves), 100))
    kept = np.arange(size) if size <= most else np.r_[: most // 4, size - most + most // 4 : size]
    slots = storage.in_order()[kept]
    steps = storage.to_steps(slots)
    steps.ends[np.diff(kept, append=-1) != 1] = True
    rewards = storage.rewards[:size] - storage.amounts[:size] @ np.array([x.price for x in buffer.reward_terms])
    return Evidence(
        steps._replace(rewards=rewards[slots]),
        (storage.links[slots, ENDED] == 1) & ~steps.terminated,
        model.policy.shared.env_codec,
        model.policy.action_codec,
        (rewards.min(), rewards.max()),
        bool(storage.links[:size, TERMINATED].any()),
        costs=[(x, storage.amounts[slots, n]) for n, x in enumerate(buffer.reward_terms) if x.limit is not None],
    )


def _of_stock_buffer(buffer: Any, model: Any) -> Evidence:
    codecs = ObservationCodec(describe(model.observation_space)), ActionCodec(describe(model.action_space, "action"))
    if buffer.size() * buffer.n_envs * sum(x.size for x in codecs[0].leaves) > _MOST_STOCK_NUMBERS:
        raise ValueError(f"this {type(buffer).__name__} is too large to copy for a diagnosis; use a lower buffer_size")
    steps = Transitions.load(buffer).encode(*codecs, "replay_buffer")
    rewards, truncated = steps.rewards, steps.ends & ~steps.terminated
    truncated[-1] = False
    return Evidence(steps, truncated, *codecs, (rewards.min(), rewards.max()), bool(steps.terminated.any()))


def _values(model: Any, steps: EncodedSteps, rows: np.ndarray) -> np.ndarray:
    policy, statistics = model.policy, model.vec_normalize_statistics()
    arrays = {key: values[rows] for key, values in steps.observations.items()}
    actions = th.from_numpy(steps.actions[rows]).to(policy.device)
    choices, parameters = actions.tensor_split([policy.action_codec.n_branches], dim=1)
    with policy.between_updates(), th.no_grad(), training_pass():
        policy.set_training_mode(False)
        observations = policy.to_tensors(normalized(arrays, statistics) if statistics else arrays)
        if hasattr(policy, "critic"):
            values = policy.critic.of(observations, choices.long(), parameters).mean(1) / policy.reward_scale.factor
        else:
            values = policy.branches.total(policy.outputs(observations)["q_values"], choices.long())
    return values.cpu().numpy().ravel() * reward_unit(statistics)
