"""Networks that give each discrete action the quantiles of its return."""

from typing import Any

import torch as th
from torch import nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from sb3_axiom.native.operations import operation
from sb3_axiom.networks.branches import Branches
from sb3_axiom.networks.extractors import Encoder
from sb3_axiom.networks.layers import Head, Linear, NoisyLinear, before_last, is_untouched, submodule, training_pass
from sb3_axiom.networks.preprocessing import Tensors
from sb3_axiom.networks.rows import Components
from sb3_axiom.networks.values import ActionValues, Dueling, QNetwork, ValueNetwork


class QuantileNetwork(QNetwork):
    """Raw observations to ``[batch, quantiles, actions]``. As in sb3-contrib, its layers are ``quantile_net``."""

    quantile_net: nn.Module = submodule()
    #: Those of one component.
    own_branches: Branches = submodule()
    role = "quantile_net"

    def __init__(self, encoder: Encoder, values: ValueNetwork, components: Components | None = None) -> None:
        super().__init__(encoder, values, components)
        self.n_quantiles, self.own_branches = values.n_quantiles, Branches(values.sizes)
        self.n_components = components.n_components if components else 1

    def forward(self, obs: Any) -> th.Tensor:
        values = self.quantile_net(self.inputs(obs)).float()
        if self.components is not None:
            values = values.reshape(-1, self.n_components, self.n_quantiles, self.own_branches.n_actions).transpose(
                1, 2
            )
        return self.in_units(values.reshape(-1, self.n_quantiles, self.branches.n_actions))

    def evaluate(self, observations: Tensors) -> "Quantiles":
        if is_untouched(self, QuantileNetwork) and is_untouched(self.quantile_net, ValueNetwork):
            last = self.quantile_net[-1]  # type: ignore[index]
            if is_untouched(last, Dueling) and is_untouched(last.advantage, Head):
                last = last.advantage[-1]
            if is_untouched(last, Linear) or is_untouched(last, NoisyLinear):
                return FactoredQuantiles(self, self.inputs(observations))
        with training_pass():
            return Quantiles(self(observations), self.branches)


class MeanValues(nn.Module):
    """A ``QuantileNetwork`` behind the call of a ``QNetwork``, so that a loss can be written for either."""

    def __init__(self, network: QNetwork) -> None:
        super().__init__()
        self.network = network

    def __getattr__(self, name: str) -> Any:
        network = super().__getattr__("network")
        return network if name == "network" else getattr(network, name)

    def forward(self, observations: Any) -> th.Tensor:
        """``[batch, actions]``."""
        with self.network.units_for(observations):
            return self.network.in_units(self.network.evaluate(observations).means())


class Quantiles(ActionValues):
    """One pass through a ``QuantileNetwork``, in the scaled units of training."""

    def means(self, tail: int | None = None) -> th.Tensor:
        return self.values[:, :tail].mean(dim=1)

    def chosen(self, choices: th.Tensor) -> th.Tensor:
        return (self.values * self.branches.one_hot(choices)[:, None]).sum(dim=2)


class FactoredQuantiles(Quantiles):
    """The same from what goes into the last layers, with no ``[batch, quantiles, actions]`` tensor.

    Those are linear, so the means need only their weights averaged over quantiles, and the chosen actions' quantiles
    only the hidden units pooled by action.
    """

    def __init__(self, network: QuantileNetwork, inputs: th.Tensor) -> None:
        layers: Any = network.quantile_net
        self.branches, self.n_components = network.own_branches, network.n_components
        self.hidden, last = before_last(layers, inputs), layers[-1]
        self.dueling = last if isinstance(last, Dueling) else None
        if self.dueling is not None:
            trunk, self.hidden, last = self.hidden, before_last(last.advantage, self.hidden), last.advantage[-1]
            #: ``[rows, quantiles]``.
            self.state_value = self.dueling.value(trunk).float()
        weight, bias = last.effective()
        shape = (network.n_quantiles, self.branches.n_actions)
        self.weight, self.bias = weight.view(*shape, -1), bias.view(shape)

    def means(self, tail: int | None = None) -> th.Tensor:
        values = F.linear(self.hidden, self.weight[:tail].mean(dim=0), self.bias[:tail].mean(dim=0)).float()
        if self.dueling is not None:
            values = self.dueling.join(values, self.state_value[:, :tail].mean(dim=1, keepdim=True))
        return values if self.n_components == 1 else values.reshape(-1, self.n_components * self.branches.n_actions)

    def chosen(self, choices: th.Tensor) -> th.Tensor:
        by_component = (choices.shape[0], self.n_components, -1)
        choices = choices if self.n_components == 1 else choices.reshape(len(self.hidden), -1)
        selector = self.branches.one_hot(choices)
        selector = (selector if self.dueling is None else self.branches.centre(selector)).view(by_component)
        if self.n_components > 1:
            pooled = selector.transpose(1, 2) @ self.hidden.view(by_component)  # [batch, actions, hidden]
            team = F.linear(pooled.flatten(1), self.weight.flatten(1)).float()
        else:
            weight = self.weight if self.dueling is None else self.branches.centre(self.weight)
            actions = choices + self.branches.offsets
            team = ChosenQuantiles.apply(self.hidden.float(), weight.flatten(0, 1), actions, len(weight))
        team = team + F.linear(selector.sum(dim=1), self.bias).float()
        return team if self.dueling is None else team + self.state_value.view(by_component).sum(dim=1)


def _pooled(hidden: th.Tensor, actions: th.Tensor, n_actions: int) -> tuple[th.Tensor, th.Tensor]:
    """``[rows, actions, 1]``, with 1 where the row chose the action; and the hidden units times that, side by side."""
    selector = hidden.new_zeros(len(hidden), n_actions).scatter_(1, actions, 1.0).unsqueeze(2)
    return selector, (selector * hidden.unsqueeze(1)).flatten(1)


@operation("(Tensor hidden, Tensor weight, Tensor actions, int n_quantiles) -> Tensor")
def chosen(hidden: th.Tensor, weight: th.Tensor, actions: th.Tensor, n_quantiles: int) -> th.Tensor:
    _, pooled = _pooled(hidden, actions, len(weight) // n_quantiles)
    return (pooled @ weight.view(n_quantiles, -1).T).to(hidden.dtype)


@operation("(Tensor hidden, Tensor weight, Tensor actions, Tensor gradient) -> (Tensor, Tensor)")
def chosen_backward(hidden: th.Tensor, weight: th.Tensor, actions: th.Tensor, gradient: th.Tensor) -> Any:
    n_quantiles = gradient.shape[1]
    selector, pooled = _pooled(hidden, actions, len(weight) // n_quantiles)
    spread = (gradient @ weight.view(n_quantiles, -1)).view(len(hidden), -1, hidden.shape[1])
    return (spread * selector).sum(dim=1), (gradient.T @ pooled).view_as(weight)


class ChosenQuantiles(th.autograd.Function):
    """``[rows, quantiles]``: the sum over a row's ``actions`` of their quantiles, with no bias.

    Row ``i * n_actions + a`` of the weight is quantile i of action a.
    """

    @staticmethod
    def forward(context: Any, hidden: th.Tensor, weight: th.Tensor, actions: th.Tensor, n_quantiles: int) -> th.Tensor:
        tensors = hidden.contiguous(), weight.contiguous(), actions.contiguous()
        context.save_for_backward(*tensors)
        return th.ops.sb3_axiom.chosen(*tensors, n_quantiles)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: th.Tensor) -> Any:
        return *th.ops.sb3_axiom.chosen_backward(*context.saved_tensors, gradient.contiguous()), None, None
