"""A stock policy's greedy forward pass, in a form that can be traced."""

import warnings
from typing import Any

import numpy as np
import torch as th
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from sb3_contrib.qrdqn.policies import QRDQNPolicy
from stable_baselines3.common.policies import ActorCriticPolicy, BaseModel
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_axiom.spaces import ActionCodec, Description


def outputs(policy: Any, observations: Any, actions: ActionCodec) -> dict[str, th.Tensor]:
    if isinstance(policy, RecurrentActorCriticPolicy):
        raise ValueError("a recurrent policy cannot be exported: the file has no input for its hidden state")
    if not actions.n_branches:
        return {"parameters": policy._predict(observations, deterministic=True).flatten(1)}
    if isinstance(policy, DQNPolicy):
        return {"q_values": policy.q_net(observations)}
    if isinstance(policy, QRDQNPolicy):
        quantiles = policy.quantile_net(observations)
        return {"q_values": quantiles.mean(dim=1), "quantiles": quantiles.transpose(1, 2)}
    if not isinstance(policy, ActorCriticPolicy | MaskableActorCriticPolicy):
        raise ValueError(f"a {type(policy).__name__} with discrete actions cannot be exported")
    features = BaseModel.extract_features(policy, observations, policy.pi_features_extractor)
    logits = policy.action_net(policy.mlp_extractor.forward_actor(features))
    if actions.leaves[0].kind == "binary" and isinstance(policy, ActorCriticPolicy):
        logits = th.stack([-logits, logits], dim=2).flatten(1)  # One logit for each bit, as a choice of two.
    return {"logits": logits}


def with_fractions(actions: Description) -> Description:
    """An action space as SB3's own policies treat it: they do not round to a Box's whole numbers."""
    is_whole = actions["type"] == "Box" and np.dtype(actions["dtype"]).kind != "f"
    return {**actions, "dtype": "float32"} if is_whole else actions


def from_zero(space: Description) -> Description:
    """A space as SB3's own policies treat it."""
    if space["type"] == "Dict":
        return {**space, "spaces": [[key, from_zero(part)] for key, part in space["spaces"]]}
    if not np.any(space.get("start", 0)):
        return space
    warnings.warn(
        f"SB3 ignores the start={space['start']} of a {space['type']} space, so the file counts from 0 too",
        stacklevel=2,
    )
    return {**space, "start": np.zeros_like(space["start"]).tolist()}
