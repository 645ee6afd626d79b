"""The modules of ``sb3_axiom.networks``, followed layer by layer on a graph."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from torch import nn

from sb3_axiom.engines.fused import ops
from sb3_axiom.engines.fused.graph import Graph, Node
from sb3_axiom.networks.actor_critic import Actor, Critic
from sb3_axiom.networks.layers import Dropout, Linear, NoisyLinear
from sb3_axiom.networks.values import QNetwork, ValueNetwork
from sb3_axiom.policies import AxiomPolicy
from sb3_axiom.policies.noise import Noise

Weights = tuple[Node, Node]


class Tracer:
    """Emits networks' passes, for as long as their weights do not change.

    :param noise: The arrays that will hold each run's noise.
    :param gradients: Where the gradient of each parameter that is being trained goes.
    """

    def __init__(self, graph: Graph, policy: AxiomPolicy, noise: Noise, gradients: dict[Any, np.ndarray]) -> None:
        self.graph, self.layout, self.noise, self.gradients = graph, policy.noise_layout, noise, gradients
        self._derived: dict[Hashable, Any] = {}

    def _once(self, key: Hashable, derive: Callable[[], Any]) -> Any:
        """Something computed from weights alone. Passes with and without gradients share it."""
        if key not in self._derived:
            with self.graph.tracking(True):
                self._derived[key] = derive()
        return self._derived[key]

    def parameter(self, parameter: Any) -> Node:
        value, grad = parameter.detach().numpy(), self.gradients.get(parameter)
        shape = (len(value), -1)
        return self._once(
            id(parameter), lambda: Node(value.reshape(shape), None if grad is None else grad.reshape(shape))
        )

    def weights(self, layer: Linear) -> Weights:
        weight, bias = self.parameter(layer.weight), self.parameter(layer.bias)
        if not isinstance(layer, NoisyLinear):
            return weight, bias
        noise_in, noise_out = np.split(self.noise.weights[self.layout.noisy[layer]], [layer.in_features])
        return self._once(
            layer,
            lambda: (
                ops.add_noise(self.graph, weight, self.parameter(layer.weight_sigma), noise_out, noise_in),
                ops.add_noise(self.graph, bias, self.parameter(layer.bias_sigma), noise_out, np.ones(1, np.float32)),
            ),
        )

    def advantage_weights(self, network: ValueNetwork) -> Weights:
        """With a value head, centred, so that they give ``A − mean(A)``."""
        weights = self.weights(network.advantage.output)
        if network.value is None:
            return weights
        return self._once(network, lambda: tuple(ops.centre(self.graph, x, offsets_of(network)) for x in weights))

    def averaged(self, weights: Weights, n_quantiles: int, tail: int) -> Weights:
        return self._once(
            (weights, tail), lambda: tuple(ops.average(self.graph, x, n_quantiles, tail) for x in weights)
        )

    def stack(self, stack: nn.Sequential, x: Node) -> Node:
        layers = list(stack)
        while layers:
            layer = layers.pop(0)
            if isinstance(layer, Linear):
                relu = bool(layers) and isinstance(layers[0], nn.ReLU)
                x, layers = ops.linear(self.graph, x, *self.weights(layer), relu), layers[relu:]
            elif isinstance(layer, nn.LayerNorm):
                x = ops.layer_norm(self.graph, x, self.parameter(layer.weight), self.parameter(layer.bias), layer.eps)
            elif isinstance(layer, nn.Tanh):
                x = ops.tanh(self.graph, x)
            elif isinstance(layer, nn.ReLU | nn.LeakyReLU):
                x = ops.leaky_relu(self.graph, x, getattr(layer, "negative_slope", 0.0))
            elif not isinstance(layer, Dropout):
                raise TypeError(f"the fused engine has no kernel for {type(layer).__name__} here; pass engine='torch'")
            elif self.graph.is_tracking:
                x = ops.dropout(self.graph, x, self.noise.dropout, self.layout.dropped[layer].start)
        return x

    def q_network(self, network: QNetwork, features: Node) -> "ActionValues":
        batch = len(features.value)
        if (components := network.components) is not None:
            features = ops.components(
                self.graph, features, components.columns.numpy(), self.parameter(components.embedding)
            )
        return ActionValues(self, network.values, features, batch)

    def preactivations(self, actor: Actor, features: Node) -> Node:
        return ops.linear(self.graph, self.stack(actor.head.hidden, features), *self.weights(actor.head.output))

    def actor(self, actor: Actor, features: Node) -> Node:
        return ops.tanh(self.graph, self.preactivations(actor, features))

    def critic(self, critic: Critic, features: Node, choices: np.ndarray, parameters: Node) -> list[Node]:
        """As ``Critic.forward``, with one column for each network."""
        inputs = ops.join_parameters(self.graph, features, parameters, *ownership_of(critic, choices, parameters))
        passes = [ActionValues(self, network, inputs, len(choices)) for network in critic.networks]
        return [values.chosen(choices) if choices.shape[1] else values.means() for values in passes]

    def scores(self, critic: Critic, features: Node, parameters: Node) -> Node:
        """As ``Critic.scores``."""
        batch, n_passes = len(features.value), 1 if critic.ownership is None else len(critic.ownership)
        owners = np.tile(np.arange(n_passes, dtype=np.int64), batch).reshape(-1, 1)
        inputs = ops.join_parameters(self.graph, features, parameters, *ownership_of(critic, owners, parameters))
        values = ActionValues(self, critic.networks[0], inputs, len(owners))
        return values.means() if critic.ownership is None else ops.reshape(self.graph, values.chosen(owners), batch)


def offsets_of(network: ValueNetwork) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(network.branches.sizes)])


def ownership_of(critic: Critic, choices: np.ndarray, parameters: Node) -> tuple[np.ndarray, np.ndarray]:
    """A table of who owns which parameters, and each row's line in it."""
    if critic.ownership is None:
        return np.ones((1, parameters.value.shape[1]), np.float32), np.zeros((len(choices), 1), np.int64)
    return critic.ownership.numpy(), choices


class ActionValues:
    """As ``sb3_axiom.networks.values.ActionValues``."""

    def __init__(self, tracer: Tracer, network: Any, features: Node, batch: int) -> None:
        self.tracer, self.graph, self.network, self.batch = tracer, tracer.graph, network, batch
        trunk = tracer.stack(network.trunk, features)
        self.hidden = tracer.stack(network.advantage.hidden, trunk)
        self.value_hidden = None if network.value is None else tracer.stack(network.value.hidden, trunk)
        self._means: dict[int, Node] = {}

    def _row_means(self, tail: int) -> Node:
        tracer, network = self.tracer, self.network
        if tail not in self._means:
            weights = tracer.averaged(tracer.advantage_weights(network), network.n_quantiles, tail)
            means = ops.linear(self.graph, self.hidden, *weights)
            if self.value_hidden is not None:
                weights = tracer.averaged(tracer.weights(network.value.output), network.n_quantiles, tail)
                value = ops.linear(self.graph, self.value_hidden, *weights)
                means = ops.add_column(self.graph, means, value, 1 / network.branches.n_branches)
            self._means[tail] = means
        return self._means[tail]

    def means(self, tail: int | None = None) -> Node:
        return ops.reshape(self.graph, self._row_means(tail or self.network.n_quantiles), self.batch)

    def chosen(self, choices: np.ndarray) -> Node:
        graph, network = self.graph, self.network
        choices = choices.reshape(len(self.hidden.value), -1)
        if network.n_quantiles == 1:
            return ops.sum_groups(graph, ops.pick(graph, self._row_means(1), choices, offsets_of(network)), self.batch)
        rows = ops.chosen(graph, self.hidden, *self.tracer.advantage_weights(network), choices, offsets_of(network))
        if self.value_hidden is not None:
            rows = ops.add(
                graph, rows, ops.linear(graph, self.value_hidden, *self.tracer.weights(network.value.output))
            )
        return ops.sum_groups(graph, rows, self.batch)
