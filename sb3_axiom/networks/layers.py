"""Dense layers, and the two whose randomness is handed to them: noisy layers and dropout.

Neither draws its own random numbers or looks at the module's train or eval mode. That lets every engine run one update
on the same draws, and keeps ``predict`` from switching exploration off.
"""

import math
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any

import torch as th
from torch import nn
from torch.nn import functional as F

_NO_PASS: Mapping[nn.Module, th.Tensor] = MappingProxyType({})
#: Each layer's draws for the pass under way in this thread.
LAYER_NOISE: ContextVar[Mapping[nn.Module, th.Tensor]] = ContextVar("layer_noise", default=_NO_PASS)


def is_in_engine() -> bool:
    """Whether this thread is inside an update, or is acting for training."""
    return LAYER_NOISE.get() is not _NO_PASS


#: The submodules of SB3's networks and policies.
_SB3_NAMES = {"features_extractor", "q_net", "quantile_net", "quantile_net_target", "mu", "q_networks", "qf0", "qf1"}


class _Submodule:
    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, module: Any, owner: type) -> Any:
        try:
            return self if module is None else module._modules[self.name]
        except KeyError:
            raise AttributeError(self.name) from None


def submodule() -> Any:
    """Declares one on a class. Python otherwise finds it only after a failed look-up, which is ten times as slow."""
    return _Submodule()


class Network(nn.Module):
    """One of ours that stands where SB3 has one of its own, whose submodules have other names."""

    def __setattr__(self, name: str, value: Any) -> None:
        is_lost = name in _SB3_NAMES and isinstance(value, nn.Module | list)
        if (
            is_lost
            and not isinstance(getattr(type(self), name, None), _Submodule)
            and type(self).__module__.startswith("sb3_axiom.")
        ):
            raise AttributeError(
                f"{type(self).__name__} would ignore this {name!r}; its parts are {list(self._modules)}. "
                "Give a network of your own as policy_kwargs['features_extractor_class']"
            )
        super().__setattr__(name, value)


class Linear(nn.Linear):
    """A linear layer that can say which weights it is using."""

    def effective(self) -> tuple[th.Tensor, th.Tensor]:
        return self.weight, self.bias


class NoisyLinear(Linear):
    """A linear layer with learned, factorised Gaussian noise on its weights (Fortunato et al. 2018).

    ``weight`` and ``bias`` are the means, and are used alone unless it is handed ``in_features + out_features`` draws of
    ``sign(x)·sqrt(|x|)``, with x standard normal.
    """

    def __init__(self, in_features: int, out_features: int, sigma_init: float) -> None:
        super().__init__(in_features, out_features)  # torch's uniform ±1/sqrt(fan_in) is also the paper's.
        sigma = sigma_init / math.sqrt(in_features)
        self.weight_sigma = nn.Parameter(th.full_like(self.weight, sigma))
        self.bias_sigma = nn.Parameter(th.full_like(self.bias, sigma))

    def effective(self) -> tuple[th.Tensor, th.Tensor]:
        if (noise := LAYER_NOISE.get().get(self)) is None:
            return self.weight, self.bias
        noise_in, noise_out = noise.split([self.in_features, self.out_features])
        weight = th.addcmul(self.weight, self.weight_sigma, th.outer(noise_out, noise_in))
        return weight, th.addcmul(self.bias, self.bias_sigma, noise_out)

    def forward(self, inputs: th.Tensor) -> th.Tensor:
        return F.linear(inputs, *self.effective())


class Dropout(nn.Module):
    """Dropout in the passes that compute gradients; targets and acting go without.

    It is handed a ``[batch, width]`` mask of 0 and ``1 / (1 - p)``. Where a sample has several rows, they share its mask.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def forward(self, inputs: th.Tensor) -> th.Tensor:
        if (keep := LAYER_NOISE.get().get(self)) is None or not th.is_grad_enabled():
            return inputs
        return (inputs.view(len(keep), -1, self.width) * keep[:, None]).view_as(inputs)


class Residual(nn.Sequential):
    """Layers whose output is added to their input."""

    def forward(self, inputs: th.Tensor) -> th.Tensor:
        return inputs + super().forward(inputs)


@dataclass(frozen=True)
class LayerStyle:
    """How a network's layers are built."""

    activation_fn: type[nn.Module] = nn.ReLU
    layer_norm: bool = False
    dropout: bool = False
    #: None for layers without noise.
    sigma_init: float | None = None
    residual: bool = False

    def linear(self, n_inputs: int, n_outputs: int) -> Linear:
        return (
            Linear(n_inputs, n_outputs)
            if self.sigma_init is None
            else NoisyLinear(n_inputs, n_outputs, self.sigma_init)
        )

    def width_after(self, n_inputs: int, widths: Sequence[int]) -> int:
        """How many outputs ``stack`` has."""
        return widths[0 if self.residual else -1] if widths else n_inputs

    def stack(self, n_inputs: int, widths: Sequence[int]) -> nn.Sequential:
        """Hidden layers: linear, then LayerNorm, the activation and dropout."""
        if self.residual and widths:
            return self._residual_stack(n_inputs, *widths)
        layers: list[nn.Module] = []
        for fan_in, width in zip([n_inputs, *widths], widths, strict=False):
            layers.append(self.linear(fan_in, width))
            layers += [nn.LayerNorm(width)] if self.layer_norm else []
            layers.append(self.activation_fn())
            layers += [Dropout(width)] if self.dropout else []
        return nn.Sequential(*layers)

    def _residual_stack(self, n_inputs: int, width: int, *inner_widths: int) -> nn.Sequential:
        """A linear layer to ``width``, a block for each inner width, and a LayerNorm (Lee et al. 2024)."""
        first, inside = self.linear(n_inputs, width), replace(self, residual=False, layer_norm=False)
        blocks = [Residual(nn.LayerNorm(width), *inside.stack(width, [x]), self.linear(x, width)) for x in inner_widths]
        return nn.Sequential(first, *blocks, nn.LayerNorm(width))


class Head(nn.Module):
    """Hidden layers and a linear output."""

    hidden: nn.Sequential = submodule()
    output: Linear = submodule()

    def __init__(self, n_inputs: int, widths: Sequence[int], n_outputs: int, style: LayerStyle) -> None:
        super().__init__()
        self.hidden = style.stack(n_inputs, widths)
        self.output = style.linear(style.width_after(n_inputs, widths), n_outputs)

    def forward(self, inputs: th.Tensor) -> th.Tensor:
        return self.output(self.hidden(inputs))
