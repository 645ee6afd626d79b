"""Implicit Q-learning (Kostrikov, Nair and Levine 2021): learning from logs without valuing an action that they lack."""

from collections.abc import Sequence
from typing import Any

import torch as th

from sb3_axiom import AxiomAlgorithm, Batch, Loss, Phase, argument, checks, hookimpl
from sb3_axiom.networks import Actor, Branches, Critic, Head, QNetwork, ValueNetwork
from sb3_axiom.policies import AxiomPolicy

MAX_WEIGHT = 100.0


class IQLPolicy(AxiomPolicy):
    """Twin critics, a network for the state's value, and an actor that gives logits or the mean of a Gaussian."""

    def __init__(self, observation_space: Any, action_space: Any, lr_schedule: Any, **kwargs: Any) -> None:
        super().__init__(observation_space, action_space, lr_schedule, **kwargs)
        actions, widths = self.action_codec, [64, 64] if self.net_arch is None else self.net_arch
        self.branches = Branches(actions.branches if actions.n_branches else [1])

        def values(n_inputs: int, sizes: Any) -> ValueNetwork:
            return ValueNetwork(n_inputs, sizes, widths, self.head_arch or [], self.style)

        encoders = [self.make_encoder() for _ in range(3)]
        n_features = encoders[0].features_dim
        twins = [values(n_features + actions.n_parameters, self.branches.sizes) for _ in range(2)]
        self.critic = Critic(encoders[0], twins)
        self.critic_target = self.make_target(self.critic)
        self.value = QNetwork(encoders[1], values(n_features, [1]))
        self.actor = Actor(encoders[2], Head(n_features, widths, actions.n_actions + actions.n_parameters, self.style))
        self.actor.register_parameter("log_std", th.nn.Parameter(th.zeros(actions.n_parameters)))
        self.critic_optimizer = self.make_optimizer(self.critic.parameters(), lr_schedule)
        self.value_optimizer = self.make_optimizer(self.value.parameters(), lr_schedule)
        self.actor_optimizer = self.make_optimizer(self.actor.parameters(), lr_schedule)

    def log_likelihood(self, batch: Batch) -> th.Tensor:
        """``[batch]``: ``log π(a|s)``, but for a constant."""
        if self.action_codec.n_branches:
            logits = self.actor.preactivations(batch.observations)
            legal = self.branches.legal(logits, batch.observations.get("action_mask"))
            return legal.log_softmax(dim=2).gather(2, batch.choices[..., None]).sum(dim=(1, 2))
        log_std = self.actor.get_parameter("log_std").clamp(-5, 2)
        return -(((batch.parameters - self.actor(batch.observations)) / log_std.exp()).square() / 2 + log_std).sum(
            dim=1
        )

    def outputs(self, observations: dict[str, th.Tensor], quantiles: bool = False) -> dict[str, th.Tensor]:
        if not self.action_codec.n_branches:
            return {"parameters": self.actor(observations)}
        logits = self.actor.preactivations(observations)
        return {"choices": self.branches.greedy(logits, observations.get("action_mask")), "logits": logits}


class IQL(AxiomAlgorithm):
    """For discrete or continuous actions. It does not explore: give it logs, and ``pretrain`` it.

    :param expectile: τ. At 0.5, V is the value of the log's own actions; towards 1, that of the best among them.
    :param inverse_temperature: β, on advantages in scaled units. At 0, the actor clones the log.
    """

    expectile: float = argument(0.7, checks.positive_share)
    inverse_temperature: float = argument(3.0, checks.size)
    per: bool = argument(False, checks.check_flag, changes="on load")

    policy: IQLPolicy
    default_policy = IQLPolicy
    action_kind = ("discrete", "continuous")

    def phases(self) -> Sequence[Phase]:
        policy = self.policy
        return [
            Phase("value", self.value_loss, policy.value_optimizer, policy.value),
            Phase("actor", self.actor_loss, policy.actor_optimizer, policy.actor),
            Phase("critic", self.critic_phase, policy.critic_optimizer, policy.critic, policy.critic_target),
        ]

    def advantage(self, batch: Batch) -> th.Tensor:
        """``[batch]``: ``u = min Q_target(s, a) − V(s)``."""
        with th.no_grad():
            q = self.policy.critic_target.of(batch.observations, batch.choices, batch.parameters).amin(dim=1)
        return q - self.policy.value(batch.observations)[:, 0]

    def value_loss(self, batch: Batch) -> Loss:
        """``|τ − 1{u < 0}|·u²``."""
        u = self.advantage(batch)
        return Loss((batch.weights * th.where(u < 0, 1 - self.expectile, self.expectile) * u.square()).mean())

    def actor_loss(self, batch: Batch) -> Loss:
        """``−min(exp(βu), 100)·log π(a|s)``."""
        with th.no_grad():
            weights = (self.inverse_temperature * self.advantage(batch)).exp().clamp(max=MAX_WEIGHT)
        return Loss(-(batch.weights * weights * self.policy.log_likelihood(batch)).mean(), {"weight": weights.mean()})

    def compute_target(self, batch: Batch) -> th.Tensor:
        """``r + γ·V(s')``."""
        return batch.bootstrap(self.policy.value(batch.next_observations))

    def critic_loss(self, batch: Batch, target: th.Tensor) -> Loss:
        errors = self.policy.critic.of(batch.observations, batch.choices, batch.parameters) - target
        return Loss((batch.weights * errors.square().sum(dim=1)).mean(), {}, errors.detach().abs().amax(dim=1))


@hookimpl
def axiom_algorithms() -> dict[str, type]:
    return {"iql": IQL}
