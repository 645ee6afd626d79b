"""Munchausen DQN (Vieillard, Pietquin and Geist 2020): soft Q-learning that also rewards the policy's own choices."""

from functools import partial
from typing import Any

import torch as th

from sb3_axiom import AxiomDQN, argument, checks, hookimpl
from sb3_axiom.replay import Batch


class MunchausenDQN(AxiomDQN):
    """``AxiomDQN`` with the paper's target.

    :param temperature: τ, of the softmax policy over the target network's values, in scaled units.
    :param alpha: α, the weight of the taken action's log-probability in the reward.
    :param log_floor: l₀, below which ``τ·log π`` is clipped.
    """

    temperature: float = argument(0.03, checks.positive_size)
    alpha: float = argument(0.9, checks.share)
    log_floor: float = argument(-1.0, partial(checks.check_number, low=-1e30, high=0))

    def __init__(self, *args: Any, double: bool = False, n_steps: int = 1, **kwargs: Any) -> None:
        super().__init__(*args, double=double, n_steps=n_steps, **kwargs)  # type: ignore[misc]

    def validate(self) -> None:
        super().validate()
        if self.double or self.n_steps > 1:
            raise ValueError("Munchausen's target is one step and has no argmax; give double=False and n_steps=1")

    def _legal_values(self, observations: dict[str, th.Tensor]) -> th.Tensor:
        """``[batch, branches, actions]``, with illegal actions too low to count."""
        return self.policy.branches.legal(self.q_net_target(observations), observations.get("action_mask")).clamp(
            min=-1e9
        )

    def compute_target(self, batch: Batch) -> th.Tensor:
        """``r + α·[τ·log π(a|s)] + γ·τ·log Σ exp(Q(s', ·) / τ)``, with the branches' terms summed."""
        tau = self.temperature
        log_policy = (self._legal_values(batch.observations) / tau).log_softmax(dim=2)
        taken = self.policy.branches.places(batch.choices)[..., None]
        bonus = (tau * log_policy.gather(2, taken)).clamp(min=self.log_floor).sum(dim=1)
        soft_value = tau * (self._legal_values(batch.next_observations) / tau).logsumexp(dim=2).sum(dim=1, keepdim=True)
        return self.alpha * bonus + batch.bootstrap(soft_value)


@hookimpl
def axiom_algorithms() -> dict[str, type]:
    return {"munchausen": MunchausenDQN}
