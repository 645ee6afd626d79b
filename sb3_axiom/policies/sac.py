"""The policy that samples its actions."""

import math
from typing import Any

import torch as th
from stable_baselines3.common.type_aliases import Schedule
from torch import nn

from sb3_axiom.networks.actors import GaussianActor, SmoothActor
from sb3_axiom.networks.extractors import Encoder
from sb3_axiom.networks.layers import Head, submodule
from sb3_axiom.networks.optimizers import new_optimizer
from sb3_axiom.networks.preprocessing import Tensors
from sb3_axiom.policies.actor_critic import ContinuousPolicy

#: The keys of ``policy_kwargs`` that act only with gSDE.
SDE_KEYS = ("log_std_init", "use_expln", "clip_mean")


class SACPolicy(ContinuousPolicy):
    """The policy of ``AxiomSAC``: a Gaussian actor, critics with their targets, and the temperature.

    :param log_std_init: With ``use_sde``, as are the next two: the first log σ of the noise's matrix.
    :param use_expln: Let σ grow only slowly beyond 1.
    :param clip_mean: The limit of what goes into the tanh, before the noise; 0 for none.
    """

    actor: GaussianActor = submodule()
    #: What the learned temperature started from; 0 while it is not learned.
    first_ent_coef: th.Tensor
    #: The actor's mean entropy on its last batch.
    entropy: th.Tensor
    ent_coef_optimizer: th.optim.Optimizer
    #: The temperature in reward units, while it is not learned.
    fixed_ent_coef: th.Tensor
    OWN_KEYS = (*ContinuousPolicy.OWN_KEYS, "log_ent_coef", "first_ent_coef")

    def __init__(
        self,
        *args: Any,
        use_sde: bool = False,
        log_std_init: float = -3,
        use_expln: bool = False,
        clip_mean: float = 2.0,
        **kwargs: Any,
    ) -> None:
        self.use_sde, self.log_std_init, self.use_expln, self.clip_mean = use_sde, log_std_init, use_expln, clip_mean
        super().__init__(*args, **kwargs)

    def actor_of(self, encoder: Encoder, head: Head) -> GaussianActor:
        if self.use_sde:
            return SmoothActor(encoder, head, self.log_std_init, self.use_expln, self.clip_mean)
        return GaussianActor(encoder, head)

    def reset_noise(self, batch_size: int = 1) -> None:
        """With ``use_sde``, draw a new matrix for each of so many envs."""
        if isinstance(self.actor, SmoothActor):
            self.actor.reset_noise(batch_size)

    def _build(self, lr_schedule: Schedule) -> None:
        self.actor = self.make_actor()  # type: ignore[assignment]
        self.critic = self.make_critic(self.actor)
        self.critic_target = self.make_target(self.critic)
        self.log_ent_coef = nn.Parameter(th.zeros(1))
        self.register_buffer("first_ent_coef", th.zeros(()))
        self.register_buffer("entropy", th.zeros(()), persistent=False)
        self.register_buffer("fixed_ent_coef", th.zeros(()), persistent=False)
        trained = nn.ModuleList(self.critic.q_networks) if self.share_features_extractor else self.critic
        self.actor.optimizer = self.make_optimizer(self.actor.parameters(), lr_schedule)
        self.critic.optimizer = self.make_optimizer(trained.parameters(), lr_schedule)
        # Plain Adam whatever the networks have, as in SB3: decay would pull the temperature towards 1.
        self.ent_coef_optimizer = new_optimizer(th.optim.Adam, [self.log_ent_coef], lr=lr_schedule(1), fused=True)

    @th.no_grad()
    def start_temperature(self, first: float | None) -> None:
        """Learn it from ``first``, unless that is where it has come from already."""
        if first and self.first_ent_coef != first:
            self.log_ent_coef.fill_(math.log(first))
        self.first_ent_coef.fill_(first or 0)

    def outputs(self, observations: Tensors, quantiles: bool = False) -> Tensors:
        return {"parameters": self.actor(observations, deterministic=True)}

    def _predict(self, observation: Any, deterministic: bool = False) -> th.Tensor:
        return super()._predict(observation) if deterministic else self.actor._predict(observation, deterministic)

    def forward(self, observation: Any, deterministic: bool = False) -> th.Tensor:
        return self._predict(observation, deterministic)

    @th.no_grad()
    def rescale_values(self, ratio: float) -> None:
        super().rescale_values(ratio)
        self.log_ent_coef.add_(math.log(ratio))
