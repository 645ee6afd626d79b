"""A rate limit on continuous actions: the stage that shows the last action, and the constraint that keeps near it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_axiom import ActionConstraint, ObservationStage
from sb3_axiom.networks import Tensors
from sb3_axiom.spaces import LAST_ACTION_KEY

#: As a share of an action's largest size: more than float32 rounds away between one action and the next.
_ROUNDING = 2.0**-20


class LastAction(ObservationStage):
    """Its features are the last action's parameters in [-1, 1], and then 1 where there is no last action."""

    key = LAST_ACTION_KEY

    def setup(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        self.gains = [0.2] * self.action_codec.n_parameters + [0.1]

    def forward(
        self, observations: Tensors, last_action: th.Tensor, state: th.Tensor, is_first: th.Tensor
    ) -> tuple[th.Tensor, th.Tensor]:
        return th.cat([last_action[:, self.action_codec.n_branches :], is_first.float()], dim=1), state


class MaxChange(ActionConstraint):
    """The policy chooses a target, and the action is the nearest to it that is within reach of the last one.

    :param limit: In the env's units: one number, or one for each parameter, with ``inf`` for one that is free.
    """

    keys = ()
    middle: th.Tensor
    half_span: th.Tensor
    reach: th.Tensor

    def __init__(self, limit: float | Sequence[float]) -> None:
        super().__init__()
        self.limit = limit

    def setup(self, policy: Any) -> None:
        codec = policy.action_codec
        low, high, limit = codec.low, codec.high, np.ravel(self.limit)
        if LAST_ACTION_KEY not in (leaf.name for leaf in policy.observation_codec.inputs):
            raise ValueError(
                "max_change needs a policy that sees its last action, and this one was built without; give max_change to "
                "the constructor"
            )
        if len(limit) not in (1, len(low)):
            raise ValueError(f"max_change has {len(limit)} numbers, and an action has {len(low)} continuous ones")
        margin = _ROUNDING * np.maximum(np.abs(low), np.abs(high))
        if (limit < (least := np.maximum(2 * margin, codec.is_whole))).any():
            raise ValueError(
                f"max_change={self.limit!r} would let the action never move; the least is {least.tolist()}"
            )
        reach = np.minimum(limit - margin, 4 * codec.half_span)
        for name, values in (("middle", (high + low) / 2), ("half_span", codec.half_span), ("reach", reach)):
            self.register_buffer(name, th.tensor(values, dtype=th.float32), persistent=False)

    def project(self, observations: Tensors, parameters: th.Tensor) -> th.Tensor:
        seen = observations[LAST_ACTION_KEY]
        last = self.middle + seen[:, :-1] * self.half_span
        nearest = th.minimum(th.maximum(parameters, last - self.reach), last + self.reach)
        return th.where(seen[:, -1:] > 0, parameters, nearest)
