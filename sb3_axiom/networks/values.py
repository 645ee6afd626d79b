"""Networks that give each discrete action a value."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_axiom.networks.base import Network
from sb3_axiom.networks.branches import Branches
from sb3_axiom.networks.extractors import Encoder
from sb3_axiom.networks.layers import Head, Layers, LayerStyle, submodule, training_pass
from sb3_axiom.networks.preprocessing import Tensors
from sb3_axiom.networks.rows import Components
from sb3_axiom.spaces import by_name


class Dueling(nn.Module):
    """``Q = V + A − mean(A)``, from two heads (Wang et al. 2016)."""

    advantage: Head = submodule()
    value: Head = submodule()
    branches: Branches = submodule()

    def __init__(self, advantage: Head, value: Head, branches: Branches) -> None:
        super().__init__()
        self.advantage, self.value, self.branches = advantage, value, branches
        self.width = advantage[-1].out_features

    def join(self, advantages: th.Tensor, state_values: th.Tensor) -> th.Tensor:
        """Each branch carries an equal part of V, so that the chosen entries sum to V plus their advantages."""
        return self.branches.centre(advantages) + state_values / self.branches.n_branches

    def forward(self, hidden: th.Tensor) -> th.Tensor:
        advantages, state_values = self.advantage(hidden).float(), self.value(hidden).float()
        if self.width == self.branches.n_actions:
            return self.join(advantages, state_values)
        return self.join(advantages.reshape(-1, self.branches.n_actions), state_values.reshape(-1, 1)).reshape(
            -1, self.width
        )


class ValueNetwork(Layers):
    """Features to ``[batch, quantiles * actions]`` values, as one ``Sequential``: a trunk, then a head or a ``Dueling``.

    Output ``i * actions + a`` is quantile ``i`` of action ``a``, as in sb3-contrib. A plain Q-network has one quantile,
    and a TD3 critic one action as well.

    :param sizes: The number of actions in each branch.
    """

    def __init__(
        self,
        n_inputs: int,
        sizes: Sequence[int] | np.ndarray,
        net_arch: Sequence[int],
        head_arch: Sequence[int],
        style: LayerStyle,
        dueling: bool = False,
        n_quantiles: int = 1,
    ) -> None:
        trunk = (replace(style, sigma_init=None) if dueling else style).stack(n_inputs, net_arch)
        width, style = style.width_after(n_inputs, net_arch), replace(style, residual=False)
        head = Head(width, head_arch, n_quantiles * int(sum(sizes)), style)
        last = [Dueling(head, Head(width, head_arch, n_quantiles, style), Branches(sizes))] if dueling else head
        super().__init__(*trunk, *last)
        self.sizes, self.n_quantiles, self.trunk_length = [int(size) for size in sizes], n_quantiles, len(trunk)

    @property
    def outputs(self) -> list[nn.Linear]:
        """The last layers, which follow the reward scale. That of the state's value comes last."""
        return last_layers(self)


def last_layers(network: nn.Module) -> list[nn.Linear]:
    """The linear layers that a network ends in."""
    if isinstance(network, Dueling):
        return last_layers(network.advantage) + last_layers(network.value)
    if isinstance(network, nn.Sequential):
        return last_layers(network[-1])
    return [network] if isinstance(network, nn.Linear) else []


class ActionValues:
    """One pass through a Q-network, in the scaled units of training."""

    def __init__(self, values: th.Tensor, branches: Branches) -> None:
        self.values, self.branches = values, branches

    def means(self, tail: int | None = None) -> th.Tensor:
        """``[batch, actions]``: the mean of the first ``tail`` quantiles, or of all."""
        return self.values

    def chosen(self, choices: th.Tensor) -> th.Tensor:
        """``[batch, quantiles]``: the sum over branches of the chosen actions' quantiles."""
        return self.branches.total(self.values, choices)


class QNetwork(Network):
    """Raw observations to ``[batch, actions]`` values. As in SB3, its layers are ``features_extractor`` and ``q_net``."""

    q_net: nn.Module = submodule()
    branches: Branches = submodule()
    role = "q_net"
    #: How many quantiles, from the worst up, it acts on the mean of; None for all.
    tail: int | None = None

    def __init__(self, encoder: Encoder, values: ValueNetwork, components: Components | None = None) -> None:
        super().__init__(encoder)
        self.components = components
        self.branches = Branches(values.sizes * (components.n_components if components else 1))
        self.add_module(self.role, values)

    def inputs(self, obs: Any) -> th.Tensor:
        """What its ``ValueNetwork`` takes: a row for each sample, or for each component of each."""
        features = self.extract_features(obs, self.features_extractor)
        return features if self.components is None else self.components(features)

    def forward(self, obs: Any) -> th.Tensor:
        values = self.q_net(self.inputs(obs)).float()
        return self.in_units(values if self.components is None else values.reshape(-1, self.branches.n_actions))

    def evaluate(self, observations: Tensors) -> ActionValues:
        """A pass, for a loss."""
        with training_pass():
            return ActionValues(self(observations), self.branches)

    def _predict(self, observation: Any, deterministic: bool = True) -> th.Tensor:
        observations = by_name(observation)
        return self.shared.constraints.choose(observations, self.evaluate(observations).means(self.tail)).squeeze(1)
