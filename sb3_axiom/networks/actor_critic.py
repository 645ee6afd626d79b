"""Networks for actions with continuous parameters."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_axiom.networks.extractors import Encoder
from sb3_axiom.networks.layers import Head, Linear
from sb3_axiom.networks.parts import Part
from sb3_axiom.networks.preprocessing import Tensors
from sb3_axiom.networks.values import ValueNetwork


class Actor(Part):
    """Raw observations to every parameter, in [-1, 1]."""

    optimizer: th.optim.Optimizer
    role = "actor"

    def __init__(self, encoder: Encoder, head: Head) -> None:
        super().__init__()
        self.encoder, self.head = encoder, head

    def preactivations(self, observations: Tensors) -> th.Tensor:
        return self.head(self.encoder(observations)).float()

    def forward(self, observations: Tensors) -> th.Tensor:
        return self.preactivations(observations).tanh()


class SamplingActor(Actor):
    """A Gaussian under a tanh, with a σ that depends on the state."""

    def gaussian(self, hidden: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """The mean and log σ."""
        raise NotImplementedError

    def _hidden(self, observations: Tensors) -> th.Tensor:
        return self.head.hidden(self.encoder(observations))

    def sample(self, observations: Tensors, normal: th.Tensor | None = None) -> "Sample":
        """:param normal: ``[batch, parameters]`` standard normal draws."""
        mean, log_std = self.gaussian(self._hidden(observations))
        return Sample(mean, log_std, th.randn_like(mean) if normal is None else normal)

    def explore(self, observations: Tensors, normal: th.Tensor | None = None) -> th.Tensor:
        return self.sample(observations, normal).parameters

    def forward(self, observations: Tensors, deterministic: bool = False) -> th.Tensor:
        """As in SB3: a draw, or the tanh of the mean."""
        return super().forward(observations) if deterministic else self.explore(observations)

    def action_log_prob(self, observations: Tensors) -> tuple[th.Tensor, th.Tensor]:
        """As in SB3."""
        sample = self.sample(observations)
        return sample.parameters, sample.log_prob()


class GaussianActor(SamplingActor):
    """A layer gives σ."""

    #: SB3's limits of log σ.
    LOG_STD_RANGE = (-20, 2)

    def __init__(self, encoder: Encoder, head: Head) -> None:
        super().__init__(encoder, head)
        self.log_std = Linear(head.output.in_features, head.output.out_features)

    def gaussian(self, hidden: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        return self.head.output(hidden).float(), self.log_std(hidden).float().clamp(*self.LOG_STD_RANGE)


class SmoothActor(SamplingActor):
    """gSDE (Raffin et al. 2021): the noise is the last hidden layer times a random matrix, which is kept for some steps.

    In an update each row has a draw of its own, where SB3 has one matrix for the batch. The expected gradient is the same.
    """

    #: ``[envs, hidden, parameters]``: standard normal draws.
    matrices: th.Tensor

    def __init__(self, encoder: Encoder, head: Head, log_std_init: float, use_expln: bool, clip_mean: float) -> None:
        super().__init__(encoder, head)
        self.use_expln, self.clip_mean = use_expln, clip_mean
        self.log_std = nn.Parameter(th.full(head.output.weight.T.shape, float(log_std_init)))
        self.register_buffer("matrices", th.randn(1, *self.log_std.shape), persistent=False)

    def get_std(self) -> th.Tensor:
        """Of each entry of a matrix."""
        if not self.use_expln:
            return self.log_std.exp()
        return th.where(self.log_std > 0, (self.log_std.relu() + 1e-6).log1p() + 1, self.log_std.clamp(max=0).exp())

    def reset_noise(self, batch_size: int = 1, rng: np.random.Generator | None = None) -> None:
        if len(self.matrices) != batch_size:
            self.matrices = self.matrices.new_empty(batch_size, *self.log_std.shape)
        draws = (rng or np.random).standard_normal(self.matrices.shape)
        self.matrices.copy_(th.from_numpy(draws))

    def _mean(self, hidden: th.Tensor) -> th.Tensor:
        mean = self.head.output(hidden).float()
        return mean.clamp(-self.clip_mean, self.clip_mean) if self.clip_mean else mean

    def preactivations(self, observations: Tensors) -> th.Tensor:
        return self._mean(self._hidden(observations))

    def gaussian(self, hidden: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        return self._mean(hidden), 0.5 * ((hidden.square() @ self.get_std().square()).float() + 1e-6).log()

    def explore(self, observations: Tensors, normal: th.Tensor | None = None) -> th.Tensor:
        hidden = self._hidden(observations)
        matrices = self.matrices if len(self.matrices) == len(hidden) else self.matrices[:1]
        return (self._mean(hidden) + (hidden.unsqueeze(2) * matrices * self.get_std()).sum(dim=1)).tanh()


class Sample:
    """A reparameterised draw from a ``SamplingActor``."""

    def __init__(self, mean: th.Tensor, log_std: th.Tensor, normal: th.Tensor) -> None:
        self.mean, self.log_std, self.normal = mean, log_std, normal
        self.preactivations = mean.addcmul(log_std.exp(), normal)
        self.parameters = self.preactivations.tanh()

    def log_prob(self) -> th.Tensor:
        """``[batch]``: the Gaussian's log-density, less the log of the tanh's slope, which has SB3's floor."""
        gaussian = -0.5 * self.normal.square() - self.log_std - 0.5 * math.log(2 * math.pi)
        # That is 1 − tanh², which written so would be mostly rounding error near the ends of the range.
        slope = 4 * (2 * self.preactivations).sigmoid() * (-2 * self.preactivations).sigmoid()
        return (gaussian - (slope + 1e-6).log()).sum(dim=1)


class Critic(Part):
    """Several Q-networks on one encoder, each of the features and the parameters.

    Where each choice has parameters of its own, it is scored in a pass that sees those alone (Bester et al. 2019).

    :param ownership: ``[actions, parameters]``, from ``ActionCodec``; None where all choices share the parameters.
    :param trains_encoder: False where the encoder is the actor's, and only the actor's loss trains it, as in SB3.
    :param gain: The factor on the networks' outputs.
    """

    role = "critic"
    ownership: th.Tensor | None
    optimizer: th.optim.Optimizer

    def __init__(
        self,
        encoder: Encoder,
        networks: Iterable[ValueNetwork],
        ownership: np.ndarray | None = None,
        trains_encoder: bool = True,
        gain: float = 1.0,
    ) -> None:
        super().__init__()
        self.encoder, self.networks, self.trains_encoder = encoder, nn.ModuleList(networks), trains_encoder
        self.gain = gain
        self.register_buffer("ownership", None if ownership is None else th.from_numpy(ownership), persistent=False)

    def features(self, observations: Tensors) -> th.Tensor:
        with th.set_grad_enabled(self.trains_encoder and th.is_grad_enabled()):
            return self.encoder(observations)

    def forward(self, features: Any, choices: th.Tensor, parameters: th.Tensor | None = None) -> Any:
        """``[batch, critics]``: each network's value of the actions.

        Called as in SB3, with observations and actions alone, it gives a column for each network, in reward units.
        """
        if parameters is None:
            return self._in_reward_units(self.of(features, choices[:, :0].long(), choices)).split(1, dim=1)
        if self.ownership is not None:
            parameters = parameters * self.ownership[choices[:, 0]]
        inputs = th.cat([features, parameters], dim=1)
        passes = [network(inputs) for network in self.networks]
        return self._gained(th.cat([x.chosen(choices) if choices.shape[1] else x.means() for x in passes], dim=1))

    def q1_forward(self, observations: Any, actions: th.Tensor) -> th.Tensor:
        """As in SB3."""
        with th.no_grad():
            features = self.encoder(observations)
        return self._in_reward_units(self.scores(features, actions))

    def _gained(self, values: th.Tensor) -> th.Tensor:
        return values if self.gain == 1 else values * self.gain

    def of(self, observations: Tensors, choices: th.Tensor, parameters: th.Tensor) -> th.Tensor:
        """As ``forward``, from raw observations."""
        return self(self.features(observations), choices, parameters)

    def scores(self, features: th.Tensor, parameters: th.Tensor) -> th.Tensor:
        """``[batch, actions]``: the first network's value of every choice."""
        if self.ownership is None:
            return self._gained(self.networks[0](th.cat([features, parameters], dim=1)).means())
        n_actions = len(self.ownership)
        # expand() and a strided slice would do here, but the tract runtime cannot load their export.
        repeated = features.repeat(1, n_actions).reshape(-1, features.shape[1])
        values = self.networks[0](th.cat([repeated, (parameters[:, None] * self.ownership).flatten(0, 1)], 1)).means()
        diagonal = th.arange(0, n_actions * n_actions, n_actions + 1, device=values.device)
        # Pass k's value of choice k.
        return self._gained(values.reshape(-1, n_actions * n_actions).index_select(1, diagonal))
