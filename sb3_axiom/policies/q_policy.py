"""Policies that act on the values of discrete actions."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.type_aliases import Schedule
from torch import nn

from sb3_axiom.networks.branches import Branches, branches_of
from sb3_axiom.networks.choices import RowQNetwork, RowQuantileNetwork
from sb3_axiom.networks.extractors import CNNS, only_flattens
from sb3_axiom.networks.layers import LayerStyle, is_untouched, submodule, training_pass
from sb3_axiom.networks.preprocessing import Tensors
from sb3_axiom.networks.quantiles import MeanValues, QuantileNetwork
from sb3_axiom.networks.rows import Components, RowsInContext
from sb3_axiom.networks.values import QNetwork, ValueNetwork
from sb3_axiom.policies.base import OPTIMIZER_KEYS, AxiomPolicy, is_as_written
from sb3_axiom.spaces import MASK_KEY

MANY_BRANCHES, MANY_WEIGHTS = 10, 3_000_000


def gets_default_network(options: Mapping[str, Any]) -> bool:
    """Whether a policy with these keywords gets our dense network, at whatever widths."""
    is_convolutional = options.get("features_extractor_class") in CNNS
    return not (is_as_written(options) or is_convolutional or options.get("shared_components"))


class QPolicy(AxiomPolicy):
    """The policy of ``AxiomDQN``.

    :param shared_components: Serve every branch of the action with one small network, which sees that component's
        entries of the observation, the other keys, and a learned embedding.
    """

    q_net: QNetwork = submodule()
    q_net_target: QNetwork = submodule()
    branches: Branches = submodule()

    network_class = QNetwork
    #: Takes its place under ``choose_from``.
    row_network_class = RowQNetwork
    #: Of our dense network: the width of its two layers, and whether they have LayerNorm.
    default_width, default_layer_norm = 128, True

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        *args: Any,
        shared_components: bool = False,
        **kwargs: Any,
    ) -> None:
        is_ours = shared_components or (not args and gets_default_network(kwargs))
        if is_ours and not kwargs.keys() & OPTIMIZER_KEYS:
            # Under LayerNorm, weights that grow learn ever more slowly. And a component's embedding would fit the noise in
            # the few steps that were its own.
            kwargs |= {"optimizer_class": th.optim.AdamW, "optimizer_kwargs": {"weight_decay": 0.1}}
        super().__init__(observation_space, action_space, lr_schedule, *args, **kwargs)
        self.shared_components = shared_components
        self.branches = branches_of(self.action_codec)
        is_by_row = shared_components or self.action_codec.by_row
        if shared_components:
            self._check_components()
        if self.net_arch is None or (is_ours and not is_by_row):
            self.net_arch, head_arch = self._trunk_and_head()
            self.head_arch = head_arch if self.head_arch is None else self.head_arch
            if (self.net_arch or self.head_arch) and not (is_by_row or self.is_convolutional):
                self.layer_norm = kwargs.get("layer_norm", self.default_layer_norm)
                self.style = replace(self.style, layer_norm=self.layer_norm)
        online, target = self.make_q_net(), self.make_q_net()
        self.copy_weights(online, target)
        setattr(self, online.role, online)
        setattr(self, f"{online.role}_target", target)
        self.optimizer = self.make_optimizer(online.parameters(), lr_schedule)
        self.warn_of_idle_options()
        n_weights = self.n_weights()
        if n_weights > MANY_WEIGHTS and self.branches.n_branches >= MANY_BRANCHES and not shared_components:
            warnings.warn(
                f"with an output for each of {self.branches.n_branches} branches, the network has {n_weights:,} weights; if "
                "they are like components, policy_kwargs=dict(shared_components=True) serves them all with one small network",
                stacklevel=2,
            )

    def _trunk_and_head(self) -> tuple[list[int], list[int]]:
        """With ``dueling``, the last of several layers is two heads of half its width, unless both parts are named."""
        if self.shared_components:
            return [16], []
        if self.action_codec.by_row:
            return [32], []
        if self.is_convolutional:
            return [], []
        widths = [self.default_width] * 2 if self.net_arch is None else list(self.net_arch)
        if self.dueling and len(widths) > 1 and (self.net_arch is None or self.head_arch is None):
            return widths[:-1], [(widths[-1] + 1) // 2]
        return widths, []

    def _check_components(self) -> None:
        if self.branches.n_branches < 2 or not self.branches.is_even:
            raise ValueError(
                "shared_components needs a MultiDiscrete or MultiBinary action with several components and the same "
                f"number of actions for each, not {self.action_space}"
            )
        if self.observation_codec.sets:
            raise ValueError(
                "shared_components splits the observation by component, so it takes no Sequence beside them"
            )
        if not only_flattens(self.make_features_extractor()):
            raise ValueError("shared_components splits the observation itself, so it takes no CNN or custom extractor")

    def make_q_net(self) -> QNetwork:
        if self.action_codec.by_row:
            return self.make_row_net(self.row_network_class, self.style, self.dueling, self.n_quantiles)
        encoder, sizes, components = self.make_encoder(), self.branches.sizes, None
        if self.shared_components:
            components, sizes = (
                Components(self.preprocessor, len(sizes), self.row_arch or (), self.row_style),
                sizes[:1],
            )
        n_inputs = (components or encoder).features_dim
        values = ValueNetwork(
            n_inputs, sizes, self.net_arch, self.head_arch or [], self.style, self.dueling, self.n_quantiles
        )
        if self.shared_components:
            # The team's value sums every component's output, which would start far from anything otherwise.
            for layer in values.outputs:
                nn.init.zeros_(layer.weight)
                nn.init.zeros_(layer.bias)
        return self.network_class(encoder, values, components)

    def make_row_net(
        self, cls: type[RowQNetwork], style: LayerStyle, dueling: bool = False, n_quantiles: int = 1
    ) -> RowQNetwork:
        """Under ``choose_from``: a network with ``n_quantiles`` outputs for each row."""
        encoder, n_columns = self.make_encoder(), self.preprocessor.sets[str(self.preprocessor.chosen)].space.shape[1]
        rows = RowsInContext(n_columns, encoder.features_dim, self.row_arch or (), self.row_style)
        values = ValueNetwork(rows.features_dim, [1], self.net_arch, self.head_arch or [], style, False, n_quantiles)
        width = rows.context_dim
        state_value = ValueNetwork(width, [1], [width], [], style, False, n_quantiles) if dueling else None
        return cls(encoder, values, rows, state_value)

    @property
    def networks(self) -> tuple[QNetwork, QNetwork]:
        """The online network, and its target."""
        return self.q_net, self.q_net_target

    def outputs(self, observations: Tensors, quantiles: bool = False) -> Tensors:
        network, _ = self.networks
        scores = network.evaluate(observations).means(network.tail)
        choices = self.branches.greedy(scores, observations.get(MASK_KEY))
        return {"choices": choices, "q_values": scores / self.reward_scale.divisor}

    def _predict(self, observation: Any, deterministic: bool = True) -> th.Tensor:
        network, _ = self.networks
        is_stock = any(is_untouched(network, cls, "_predict") for cls in (self.network_class, self.row_network_class))
        return super()._predict(observation) if is_stock else network._predict(observation, deterministic)


class QuantilePolicy(QPolicy):
    """The policy of ``AxiomQRDQN``.

    :param n_quantiles: How many quantiles describe a return: 32 by default, 16 with ``shared_components``, and
        sb3-contrib's 200 with a CNN or a ``plain`` network.
    """

    quantile_net: QuantileNetwork = submodule()
    quantile_net_target: QuantileNetwork = submodule()
    network_class = QuantileNetwork
    row_network_class = RowQuantileNetwork

    def __init__(self, *args: Any, n_quantiles: int | None = None, risk: float = 1.0, **kwargs: Any) -> None:
        usual = 32 if gets_default_network(kwargs) else 16 if kwargs.get("shared_components") else 200
        self.n_quantiles = n_quantiles or usual
        super().__init__(*args, **kwargs)
        self.risk = risk

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("q_net", "q_net_target"):
            raise AttributeError(f"here {name} only averages the quantiles; replace the layers of quantile_net")
        super().__setattr__(name, value)

    @property
    def risk(self) -> float:
        """The share of the quantiles, from the worst up, whose mean the policy acts on."""
        return vars(self).get("_risk", 1.0)

    @risk.setter
    def risk(self, risk: float) -> None:
        self._risk = risk
        self.quantile_net.tail = self.quantile_net_target.tail = max(1, math.ceil(risk * self.n_quantiles - 1e-9))
        self.note_arguments()

    @property
    def networks(self) -> tuple[QNetwork, QNetwork]:
        return self.quantile_net, self.quantile_net_target

    @property
    def q_net(self) -> MeanValues:  # type: ignore[override]
        return MeanValues(self.quantile_net)

    @property
    def q_net_target(self) -> MeanValues:  # type: ignore[override]
        return MeanValues(self.quantile_net_target)

    def outputs(self, observations: Tensors, quantiles: bool = False) -> Tensors:
        outputs = super().outputs(observations)
        if quantiles:
            with training_pass():
                outputs["quantiles"] = self.quantile_net(observations).transpose(1, 2) / self.reward_scale.divisor
        return outputs
