"""Networks for actions with continuous parameters."""

from collections.abc import Iterable

import numpy as np
import torch as th
from torch import nn

from sb3_axiom.networks.extractors import Encoder
from sb3_axiom.networks.layers import Head, Network
from sb3_axiom.networks.preprocessing import Tensors
from sb3_axiom.networks.values import ValueNetwork


class Actor(Network):
    """Raw observations to every parameter, in [-1, 1]."""

    optimizer: th.optim.Optimizer

    def __init__(self, encoder: Encoder, head: Head) -> None:
        super().__init__()
        self.encoder, self.head = encoder, head

    def preactivations(self, observations: Tensors) -> th.Tensor:
        return self.head(self.encoder(observations)).float()

    def forward(self, observations: Tensors) -> th.Tensor:
        return self.preactivations(observations).tanh()


class Critic(Network):
    """Several Q-networks on one encoder, each of the features and the parameters.

    Where each choice has parameters of its own, it is scored in a pass that sees those alone (Bester et al. 2019).

    :param ownership: ``[actions, parameters]``, from ``ActionCodec``; None where all choices share the parameters.
    :param trains_encoder: False where the encoder is the actor's, and only the actor's loss trains it, as in SB3.
    """

    ownership: th.Tensor | None
    optimizer: th.optim.Optimizer

    def __init__(
        self,
        encoder: Encoder,
        networks: Iterable[ValueNetwork],
        ownership: np.ndarray | None = None,
        trains_encoder: bool = True,
    ) -> None:
        super().__init__()
        self.encoder, self.networks, self.trains_encoder = encoder, nn.ModuleList(networks), trains_encoder
        self.register_buffer("ownership", None if ownership is None else th.from_numpy(ownership), persistent=False)

    def features(self, observations: Tensors) -> th.Tensor:
        with th.set_grad_enabled(self.trains_encoder and th.is_grad_enabled()):
            return self.encoder(observations)

    def forward(self, features: th.Tensor, choices: th.Tensor, parameters: th.Tensor) -> th.Tensor:
        """``[batch, critics]``: each network's value of the actions."""
        if self.ownership is not None:
            parameters = parameters * self.ownership[choices[:, 0]]
        inputs = th.cat([features, parameters], dim=1)
        passes = [network(inputs) for network in self.networks]
        return th.cat([values.chosen(choices) if choices.shape[1] else values.means() for values in passes], dim=1)

    def of(self, observations: Tensors, choices: th.Tensor, parameters: th.Tensor) -> th.Tensor:
        """As ``forward``, from raw observations."""
        return self(self.features(observations), choices, parameters)

    def scores(self, features: th.Tensor, parameters: th.Tensor) -> th.Tensor:
        """``[batch, actions]``: the first network's value of every choice."""
        if self.ownership is None:
            return self.networks[0](th.cat([features, parameters], dim=1)).means()
        n_actions = len(self.ownership)
        # expand() and a strided slice would do here, but the tract runtime cannot load their export.
        repeated = features.repeat(1, n_actions).reshape(-1, features.shape[1])
        values = self.networks[0](th.cat([repeated, (parameters[:, None] * self.ownership).flatten(0, 1)], 1)).means()
        diagonal = th.arange(0, n_actions * n_actions, n_actions + 1, device=values.device)
        return values.reshape(-1, n_actions * n_actions).index_select(1, diagonal)  # Pass k's value of choice k.
