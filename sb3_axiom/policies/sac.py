"""The policy that samples its actions."""

import math
from collections.abc import Mapping
from typing import Any

import torch as th
from stable_baselines3.common.type_aliases import Schedule
from torch import nn

from sb3_axiom.networks.actor_critic import GaussianActor
from sb3_axiom.networks.layers import submodule
from sb3_axiom.networks.preprocessing import Tensors
from sb3_axiom.policies.actor_critic import ContinuousPolicy

#: The keys of SB3's ``policy_kwargs`` that act only with gSDE.
SDE_KEYS = ("use_sde", "log_std_init", "use_expln", "clip_mean")
NO_SDE = (
    "is for gSDE, which AxiomSAC does not have; leave it out, and for exploration that keeps its direction give an "
    "Ornstein-Uhlenbeck action_noise, or use SB3's SAC"
)


class SACPolicy(ContinuousPolicy):
    """The policy of ``AxiomSAC``: a Gaussian actor, critics with their targets, and the temperature."""

    actor: GaussianActor = submodule()
    #: What the learned temperature started from; 0 while it is not learned.
    first_ent_coef: th.Tensor
    #: The actor's mean entropy on its last batch.
    entropy: th.Tensor

    actor_class = GaussianActor

    def _build(self, lr_schedule: Schedule) -> None:
        self.actor = self.make_actor()  # type: ignore[assignment]
        self.critic = self.make_critic(self.actor)
        self.critic_target = self.make_target(self.critic)
        self.log_ent_coef = nn.Parameter(th.zeros(1))
        self.register_buffer("first_ent_coef", th.zeros(()))
        self.register_buffer("entropy", th.zeros(()), persistent=False)
        trained = self.critic.networks if self.share_features_extractor else self.critic
        self.actor.optimizer = self.make_optimizer(self.actor.parameters(), lr_schedule)
        self.critic.optimizer = self.make_optimizer(trained.parameters(), lr_schedule)
        # Plain Adam whatever the networks have, as in SB3: decay would pull the temperature towards 1.
        self.ent_coef_optimizer = th.optim.Adam([self.log_ent_coef], lr=lr_schedule(1), fused=True)

    @classmethod
    def check_keywords(cls, policy_kwargs: Mapping[str, Any], noisy: bool) -> None:
        if keys := [key for key in SDE_KEYS if key in policy_kwargs]:
            raise ValueError(f"policy_kwargs[{keys[0]!r}] {NO_SDE}")
        super().check_keywords(policy_kwargs, noisy)

    @th.no_grad()
    def start_temperature(self, first: float | None) -> None:
        """Learn it from ``first``, unless that is where it has come from already."""
        if first and self.first_ent_coef != first:
            self.log_ent_coef.fill_(math.log(first))
        self.first_ent_coef.fill_(first or 0)

    def _rows(self, observations: Tensors, deterministic: bool) -> th.Tensor:
        return self.actor(observations, deterministic)

    def _rescale_values(self, ratio: float) -> None:
        super()._rescale_values(ratio)
        self.log_ent_coef.add_(math.log(ratio))
