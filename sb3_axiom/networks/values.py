"""Networks that give each discrete action a value, or the quantiles of one."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch as th
from torch import nn
from torch.nn import functional as F

from sb3_axiom.networks.branches import Branches
from sb3_axiom.networks.chosen import ChosenQuantiles
from sb3_axiom.networks.extractors import Encoder
from sb3_axiom.networks.layers import Head, LayerStyle, Linear, is_in_engine, submodule
from sb3_axiom.networks.parts import Part
from sb3_axiom.networks.preprocessing import OneHot, Preprocessor, Tensors


class ValueNetwork(nn.Module):
    """Features to action values: a trunk, an advantage head and, if dueling, a value head (Wang et al. 2016).

    The advantage head's output ``i * actions + a`` is quantile ``i`` of action ``a``, as in sb3-contrib. A plain
    Q-network has one quantile, and a TD3 critic one action as well.
    """

    branches: Branches = submodule()
    trunk: nn.Sequential = submodule()
    advantage: Head = submodule()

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
        super().__init__()
        self.branches, self.n_quantiles = Branches(sizes), n_quantiles
        self.trunk = (replace(style, sigma_init=None) if dueling else style).stack(n_inputs, net_arch)
        width, style = style.width_after(n_inputs, net_arch), replace(style, residual=False)
        self.advantage = Head(width, head_arch, n_quantiles * self.branches.n_actions, style)
        self.value = Head(width, head_arch, n_quantiles, style) if dueling else None

    @property
    def outputs(self) -> list[Linear]:
        return [head.output for head in (self.advantage, self.value) if head is not None]

    def forward(self, features: th.Tensor, n_components: int = 1) -> "ActionValues":
        """:param n_components: How many adjacent rows of ``features`` belong to one sample."""
        return ActionValues(self, self.trunk(features), n_components)


class ActionValues:
    """A pass through a ``ValueNetwork``, up to its last layers.

    Those are linear, so the means need only their weights averaged over quantiles, and the chosen actions' quantiles
    only the hidden units pooled by action: training never builds a ``[batch, actions, quantiles]`` tensor.
    """

    def __init__(self, network: ValueNetwork, trunk: th.Tensor, n_components: int) -> None:
        self.network, self.branches, self.n_components = network, network.branches, n_components
        self.hidden = network.advantage.hidden(trunk)
        #: ``[rows, quantiles]``, if dueling.
        self.state_value = None if network.value is None else network.value(trunk).float()
        self._values: th.Tensor | None = None
        self._weights: tuple[th.Tensor, th.Tensor] | None = None

    def _last_layer(self) -> tuple[th.Tensor, th.Tensor]:
        """``[quantiles, actions, hidden]`` and ``[quantiles, actions]``."""
        self._weights = self._weights or self.network.advantage.output.effective()
        shape = (self.network.n_quantiles, self.branches.n_actions)
        return self._weights[0].view(*shape, -1), self._weights[1].view(shape)

    def _dueling(self, advantages: th.Tensor, state_value: th.Tensor) -> th.Tensor:
        # Each branch carries an equal part of V, so that the chosen entries sum to V plus their advantages.
        return self.branches.centre(advantages) + state_value / self.branches.n_branches

    def means(self, tail: int | None = None) -> th.Tensor:
        """``[batch, actions]``: the mean of the first ``tail`` quantiles, or of all."""
        if self.network.n_quantiles > 1:
            return self._means(tail)
        if self._values is None:
            self._values = self._means(tail)
        return self._values

    def _means(self, tail: int | None) -> th.Tensor:
        if self.network.n_quantiles == 1:
            values = self.network.advantage.output(self.hidden).float()
        else:
            weight, bias = self._last_layer()
            values = F.linear(self.hidden, weight[:tail].mean(dim=0), bias[:tail].mean(dim=0)).float()
        if self.state_value is not None:
            values = self._dueling(values, self.state_value[:, :tail].mean(dim=1, keepdim=True))
        return values if self.n_components == 1 else values.reshape(-1, self.n_components * self.branches.n_actions)

    def chosen(self, choices: th.Tensor) -> th.Tensor:
        """``[batch, quantiles]``: the sum over branches of the chosen actions' quantiles."""
        batch, n_actions = choices.shape[0], self.branches.n_actions
        choices = choices if self.n_components == 1 else choices.reshape(len(self.hidden), -1)
        if self.network.n_quantiles == 1:
            values = self.means()
            values = self.branches.pick(values.view(-1, n_actions) if self.n_components > 1 else values, choices)
            return values if values.numel() == batch else values.view(batch, -1).sum(dim=1, keepdim=True)
        weight, bias = self._last_layer()
        selector = self.branches.one_hot(choices)
        if self.state_value is not None:
            selector = self.branches.centre(selector)
        selector = selector.view(batch, self.n_components, n_actions)
        if self.n_components > 1:
            pooled = selector.transpose(1, 2) @ self.hidden.view(
                batch, self.n_components, -1
            )  # [batch, actions, hidden]
            team = F.linear(pooled.flatten(1), weight.flatten(1)).float()
        else:
            weight = weight if self.state_value is None else self.branches.centre(weight)
            actions = choices + self.branches.offsets
            team = ChosenQuantiles.apply(self.hidden.float(), weight.flatten(0, 1), actions, len(weight))
        team = team + F.linear(selector.sum(dim=1), bias).float()
        return (
            team if self.state_value is None else team + self.state_value.view(batch, self.n_components, -1).sum(dim=1)
        )

    def quantiles(self) -> th.Tensor:
        """``[batch, actions, quantiles]``, for inspection and export."""
        n_quantiles, n_actions = self.network.n_quantiles, self.branches.n_actions
        values = self.network.advantage.output(self.hidden).float().reshape(-1, n_actions)
        if self.state_value is not None:
            values = self._dueling(values, self.state_value.reshape(-1, 1))
        values = values.reshape(-1, n_quantiles, n_actions).transpose(1, 2)
        return values.reshape(-1, self.n_components * n_actions, n_quantiles)


class Components(nn.Module):
    """Flat features as one row for each component: its own entries, those common to all, and a learned embedding."""

    EMBEDDING_DIM = 4
    columns: th.Tensor

    def __init__(self, preprocessor: Preprocessor, n_components: int) -> None:
        super().__init__()
        tables, start, any_own = [], 0, False
        for name, part in preprocessor.parts.items():
            columns = np.arange(start, start + part.width)
            start += part.width
            if part.leaf.shape[:1] != (n_components,) or part.leaf.is_image:
                tables.append(np.tile(columns, (n_components, 1)))
                continue
            if isinstance(part, OneHot) and np.ptp(part.leaf.counts.reshape(n_components, -1), axis=0).any():
                raise ValueError(f"shared_components needs the same number of values for each component in {name!r}")
            tables.append(columns.reshape(n_components, -1))
            any_own = True
        if not any_own:
            shapes = {name: part.leaf.shape for name, part in preprocessor.parts.items()}
            raise ValueError(
                f"shared_components needs an observation with one entry or row for each of the action's {n_components} "
                f"components, but its shapes are {shapes}"
            )
        self.register_buffer("columns", th.from_numpy(np.concatenate(tables, axis=1)), persistent=False)
        self.embedding = nn.Parameter(0.1 * th.randn(n_components, self.EMBEDDING_DIM))
        self.n_components, self.features_dim = n_components, self.columns.shape[1] + self.EMBEDDING_DIM

    def forward(self, features: th.Tensor) -> th.Tensor:
        own = features.index_select(1, self.columns.flatten()).reshape(-1, *self.columns.shape)
        # Repeated and not expanded, since the tract runtime cannot load the export of that.
        return th.cat([own, self.embedding.repeat(own.shape[0], 1, 1)], dim=2).reshape(-1, self.features_dim)


class QNetwork(Part):
    """Raw observations to action values."""

    values: ValueNetwork = submodule()
    role = "q_net"

    def __init__(self, encoder: Encoder, values: ValueNetwork, components: Components | None = None) -> None:
        super().__init__()
        self.encoder, self.components, self.values = encoder, components, values

    def evaluate(self, observations: Tensors) -> ActionValues:
        features = self.encoder(observations)
        if self.components is None:
            return self.values(features)
        return self.values(self.components(features), self.components.n_components)

    def forward(self, observations: Tensors) -> th.Tensor:
        """``[batch, actions]``: mean values, in the scaled units of training for a loss, and otherwise in reward units."""
        return self._as_asked(self.evaluate(observations).means(), observations)


class QuantileNetwork(QNetwork):
    """As sb3-contrib calls a ``QNetwork``."""

    def forward(self, observations: Tensors) -> th.Tensor:
        """``[batch, quantiles, actions]``, in reward units. A loss gets what a ``QNetwork`` gives."""
        if is_in_engine():
            return super().forward(observations)
        return self._in_reward_units(self.evaluate(observations).quantiles().transpose(1, 2))
