"""Networks that give a value to each row of a set, for ``choose_from``."""

from typing import Any

import torch as th
from torch import nn
from torch.nn import functional as F

from sb3_axiom.networks.branches import RowChoice
from sb3_axiom.networks.extractors import Encoder
from sb3_axiom.networks.layers import Linear, NoisyLinear, before_last, is_untouched, submodule, training_pass
from sb3_axiom.networks.preprocessing import Tensors
from sb3_axiom.networks.quantiles import Quantiles
from sb3_axiom.networks.rows import RowsInContext
from sb3_axiom.networks.values import ActionValues, QNetwork, ValueNetwork


class RowQNetwork(QNetwork):
    """Raw observations to ``[batch, rows]`` values. A row of padding has the value of choosing none.

    :param values: Serves every row, as it serves every component under ``shared_components``.
    :param state_value: With ``dueling``, the part of each value that comes from the context alone.
    """

    rows: RowsInContext = submodule()

    def __init__(
        self, encoder: Encoder, values: ValueNetwork, rows: RowsInContext, state_value: ValueNetwork | None
    ) -> None:
        super().__init__(encoder, values)
        self.rows, self.state_value, self.n_quantiles = rows, state_value, values.n_quantiles
        #: Gives a factor on all rows' values. How much the choice matters varies far more than which row is best.
        self.stakes = nn.Sequential(Linear(rows.context_dim, 1), nn.Softplus())
        self.branches = RowChoice(self.preprocessor.sets[str(self.preprocessor.chosen)].leaf.shape[:1])

    def forward(self, obs: Any) -> th.Tensor:
        return self.in_units(RowValues(self, obs).means())

    def evaluate(self, observations: Tensors) -> ActionValues:
        return RowValues(self, observations) if is_untouched(self, RowQNetwork) else super().evaluate(observations)


class RowQuantileNetwork(RowQNetwork):
    """Raw observations to ``[batch, quantiles, rows]``."""

    role = "quantile_net"

    def forward(self, obs: Any) -> th.Tensor:
        values = RowValues(self, obs)
        return self.in_units(values.of(values.embeddings).transpose(1, 2))

    def evaluate(self, observations: Tensors) -> ActionValues:
        if is_untouched(self, RowQuantileNetwork):
            return RowValues(self, observations)
        with training_pass():
            return Quantiles(self(observations), self.branches)


class RowValues(ActionValues):
    """One pass, which values only the rows that are asked for. A loss and its target need one row each."""

    def __init__(self, network: RowQNetwork, obs: Any) -> None:
        self.rows, self.layers = network.rows, network.get_submodule(network.role)
        common = network.extract_features(obs) if network.features_dim else None
        self.embeddings, self.context = self.rows(network.preprocessor.rows(obs), common)
        self.stakes = network.stakes(self.context).float()
        #: ``[batch, 1, quantiles]``.
        self.state_value = None if network.state_value is None else network.state_value(self.context).float()[:, None]

    def of(self, embeddings: th.Tensor) -> th.Tensor:
        """``[batch, rows, quantiles]``, for some of the embeddings."""
        values = self.layers(self.rows.join(embeddings, self.context)).float() * self.stakes[:, None]
        return values if self.state_value is None else values + self.state_value

    def means(self, tail: int | None = None) -> th.Tensor:
        layers: Any = self.layers
        last: nn.Module = layers[-1] if is_untouched(layers, ValueNetwork) else layers
        if not (is_untouched(last, Linear) or is_untouched(last, NoisyLinear)):
            return self.of(self.embeddings)[..., :tail].mean(dim=2)
        # The last layer is linear, so it can take the mean of its weights in place of that of its outputs.
        weight, bias = (x[:tail].mean(dim=0, keepdim=True) for x in layers[-1].effective())
        values = F.linear(before_last(layers, self.rows.join(self.embeddings, self.context)), weight, bias).float()[
            ..., 0
        ]
        values = values * self.stakes
        return values if self.state_value is None else values + self.state_value[..., :tail].mean(dim=2)

    def chosen(self, choices: th.Tensor) -> th.Tensor:
        places = choices.clamp(min=0).unsqueeze(2).expand(-1, 1, self.rows.features_dim)
        return self.of(self.embeddings.gather(1, places) * (choices >= 0).unsqueeze(2))[:, 0]
