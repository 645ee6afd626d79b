"""Dense layers, and the two whose randomness is handed to them: noisy layers and dropout.

Neither draws its own random numbers or looks at the module's train or eval mode. That lets both engines run one update
on the same draws, and keeps ``predict`` from switching exploration off.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch as th
from torch import nn
from torch.nn import functional as F


class Linear(nn.Linear):
    """A linear layer that can say which weights it is using."""

    def effective(self) -> tuple[th.Tensor, th.Tensor]:
        return self.weight, self.bias


class NoisyLinear(Linear):
    """A linear layer with learned, factorised Gaussian noise on its weights (Fortunato et al. 2018).

    ``weight`` and ``bias`` are the means, and are used alone while ``noise`` is None.
    """

    #: ``[in_features + out_features]`` draws of ``sign(x)·sqrt(|x|)``, with x standard normal.
    noise: th.Tensor | None = None

    def __init__(self, in_features: int, out_features: int, sigma_init: float) -> None:
        super().__init__(in_features, out_features)  # torch's uniform ±1/sqrt(fan_in) is also the paper's.
        sigma = sigma_init / math.sqrt(in_features)
        self.weight_sigma = nn.Parameter(th.full_like(self.weight, sigma))
        self.bias_sigma = nn.Parameter(th.full_like(self.bias, sigma))

    def effective(self) -> tuple[th.Tensor, th.Tensor]:
        if self.noise is None:
            return self.weight, self.bias
        noise_in, noise_out = self.noise.split([self.in_features, self.out_features])
        weight = th.addcmul(self.weight, self.weight_sigma, th.outer(noise_out, noise_in))
        return weight, th.addcmul(self.bias, self.bias_sigma, noise_out)

    def forward(self, inputs: th.Tensor) -> th.Tensor:
        return F.linear(inputs, *self.effective())


class Dropout(nn.Module):
    """Dropout in the passes that compute gradients; targets and acting go without."""

    #: ``[batch, width]``: 0 or ``1 / (1 - p)``. Where a sample has several rows, they share its mask.
    keep: th.Tensor | None = None

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def forward(self, inputs: th.Tensor) -> th.Tensor:
        if self.keep is None or not th.is_grad_enabled():
            return inputs
        return (inputs.view(len(self.keep), -1, self.width) * self.keep[:, None]).view_as(inputs)


@dataclass(frozen=True)
class LayerStyle:
    """How a network's layers are built."""

    activation_fn: type[nn.Module] = nn.ReLU
    layer_norm: bool = False
    dropout: bool = False
    #: None for layers without noise.
    sigma_init: float | None = None

    def linear(self, n_inputs: int, n_outputs: int) -> Linear:
        return (
            Linear(n_inputs, n_outputs)
            if self.sigma_init is None
            else NoisyLinear(n_inputs, n_outputs, self.sigma_init)
        )

    def stack(self, n_inputs: int, widths: Sequence[int]) -> nn.Sequential:
        """Hidden layers: linear, then LayerNorm, the activation and dropout."""
        layers: list[nn.Module] = []
        for fan_in, width in zip([n_inputs, *widths], widths, strict=False):
            layers.append(self.linear(fan_in, width))
            layers += [nn.LayerNorm(width)] if self.layer_norm else []
            layers.append(self.activation_fn())
            layers += [Dropout(width)] if self.dropout else []
        return nn.Sequential(*layers)


class Head(nn.Module):
    """Hidden layers and a linear output."""

    def __init__(self, n_inputs: int, widths: Sequence[int], n_outputs: int, style: LayerStyle) -> None:
        super().__init__()
        self.hidden = style.stack(n_inputs, widths)
        self.output = style.linear([n_inputs, *widths][-1], n_outputs)

    def forward(self, inputs: th.Tensor) -> th.Tensor:
        return self.output(self.hidden(inputs))
