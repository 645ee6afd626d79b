"""Policies for actions with continuous parameters, with or without a discrete choice."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.torch_layers import get_actor_critic_arch
from stable_baselines3.common.type_aliases import Schedule

from sb3_axiom.checks import check_widths
from sb3_axiom.networks.actors import Actor
from sb3_axiom.networks.branches import Branches
from sb3_axiom.networks.critics import Critic
from sb3_axiom.networks.extractors import Encoder
from sb3_axiom.networks.layers import Head, submodule
from sb3_axiom.networks.preprocessing import Tensors
from sb3_axiom.networks.values import ValueNetwork
from sb3_axiom.policies.base import OPTIMIZER_KEYS, AxiomPolicy, is_as_written
from sb3_axiom.spaces import MASK_KEY


def _as_in_sb3(net_arch: Any) -> Any:
    """SB3 takes a list or a dict, and no tuple."""
    return net_arch if isinstance(net_arch, dict) else list(net_arch)


class ContinuousPolicy(AxiomPolicy):
    """An actor, and critics that judge its parameters. ``net_arch`` may be ``dict(pi=[...], qf=[...])``, as in SB3.

    :param n_critics: How many Q-networks there are. The algorithm's ``pessimism`` says how their values are joined.
    :param share_features_extractor: Give the critics the actor's features extractor.
    :param residual: Build the critics of residual blocks (Lee et al. 2024). Their first width is then that of a linear
        layer, and each further one is that inside a block. Blocks hold LayerNorms, so by default there are none with
        ``layer_norm=False``, nor with fewer than two widths.
    :param value_gain: The factor on the critics' outputs. A value is the sum of many rewards, and a network whose last
        hidden layer is normalised would take thousands of updates to grow that large.
    :param default_network: From the algorithm: the keywords that apply unless they are given.
    """

    actor: Actor = submodule()
    critic: Critic = submodule()
    critic_target: Critic = submodule()

    default_arch = (256, 256)

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        *args: Any,
        n_critics: int = 2,
        share_features_extractor: bool = False,
        residual: bool | None = None,
        value_gain: float | None = None,
        default_network: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        usual = {} if args or is_as_written(kwargs) else dict(default_network or {})
        if kwargs.keys() & OPTIMIZER_KEYS:
            usual = {key: value for key, value in usual.items() if key not in OPTIMIZER_KEYS}
        if (named := kwargs.get("net_arch")) is not None and not any(get_actor_critic_arch(_as_in_sb3(named))):
            usual.pop("layer_norm", None)  # There is no hidden layer to normalise.
        usual_gain, usual_residual = usual.pop("value_gain", 1.0), usual.pop("residual", False)
        kwargs = usual | {key: value for key, value in kwargs.items() if value is not None or key not in usual}
        super().__init__(observation_space, action_space, lr_schedule, *args, **kwargs)
        self.n_critics, self.share_features_extractor = n_critics, share_features_extractor
        self.value_gain = value_gain or usual_gain
        #: With no choice to make, a critic scores one action.
        self.branches = Branches(self.action_codec.branches if self.action_codec.n_branches else [1])
        self.net_arch = _as_in_sb3(self.default_arch if self.net_arch is None else self.net_arch)
        has_block = len(get_actor_critic_arch(self.net_arch)[1]) > 1
        self.residual = usual_residual and self.layer_norm and has_block if residual is None else residual
        self._build(lr_schedule)
        self.warn_of_idle_options()

    def _build(self, lr_schedule: Schedule) -> None:
        """Make the networks. As in SB3, each carries its optimiser."""
        raise NotImplementedError

    @classmethod
    def check_net_arch(cls, net_arch: Any) -> None:
        if not isinstance(net_arch, dict):
            return super().check_net_arch(net_arch)
        if set(net_arch) != {"pi", "qf"}:
            raise ValueError(f"as a dict, net_arch must have the keys 'pi' and 'qf', not {list(net_arch)}")
        for key, widths in net_arch.items():
            check_widths(f"net_arch[{key!r}]", widths)

    def make_actor(self) -> Actor:
        encoder, (widths, _) = self.make_encoder(), get_actor_critic_arch(self.net_arch)
        style = replace(self.style, sigma_init=None)
        return self.actor_of(encoder, Head(encoder.features_dim, widths, self.action_codec.n_parameters, style))

    def actor_of(self, encoder: Encoder, head: Head) -> Actor:
        return Actor(encoder, head)

    def make_critic(self, actor: Actor) -> Critic:
        is_shared = self.share_features_extractor
        encoder = Encoder(self.preprocessor, actor.features_extractor) if is_shared else self.make_encoder()
        n_inputs, (_, widths) = (
            encoder.features_dim + self.action_codec.n_parameters,
            get_actor_critic_arch(self.net_arch),
        )
        if self.residual and len(widths) < 2:
            raise ValueError(
                f"residual critics need a width for the stream and one for each block, and net_arch gives {list(widths)}; "
                "give two or more, such as [128, 128]"
            )
        style = replace(self.style, residual=self.residual)
        networks = [
            ValueNetwork(n_inputs, self.branches.sizes, widths, self.head_arch or [], style, self.dueling)
            for _ in range(self.n_critics)
        ]
        return Critic(encoder, networks, self.action_codec.ownership, not is_shared, self.value_gain)

    def outputs(self, observations: Tensors, quantiles: bool = False) -> Tensors:
        return {"parameters": self.actor(observations)}


class ActorCriticPolicy(ContinuousPolicy):
    """The policy of ``AxiomTD3`` and ``AxiomDDPG``: the actor has a target too."""

    actor_target: Actor = submodule()

    def _build(self, lr_schedule: Schedule) -> None:
        self.actor, self.actor_target = self.make_actor(), self.make_actor()
        self.critic, self.critic_target = self.make_critic(self.actor), self.make_critic(self.actor_target)
        for network, target in ((self.actor, self.actor_target), (self.critic, self.critic_target)):
            self.copy_weights(network, target)
        self.actor.optimizer = self.make_optimizer(self.actor.parameters(), lr_schedule)
        self.critic.optimizer = self.make_optimizer(self.critic.parameters(), lr_schedule)


class HybridPolicy(ActorCriticPolicy):
    """The policy of ``AxiomHybrid``: the actor gives every choice its parameters, and the first critic chooses."""

    default_arch = (128, 128)

    def outputs(self, observations: Tensors, quantiles: bool = False) -> Tensors:
        parameters = self.constraints.project(observations, self.actor(observations))
        scores = self.critic.scores(self.critic.features(observations), parameters)
        choices = self.branches.greedy(scores, observations.get(MASK_KEY))
        return {"choices": choices, "parameters": parameters, "q_values": scores / self.reward_scale.divisor}
