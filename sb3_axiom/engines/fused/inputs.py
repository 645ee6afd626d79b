"""The fixed arrays that a graph reads, and copying each step's values into them."""

import numpy as np

from sb3_axiom.engines.fused.graph import Graph, Node, zeros
from sb3_axiom.engines.fused.kernels import layers
from sb3_axiom.networks.preprocessing import CLIP, OneHot, Standardized
from sb3_axiom.policies import AxiomPolicy
from sb3_axiom.policies.noise import Noise
from sb3_axiom.replay import Batch
from sb3_axiom.spaces import MASK_KEY, Arrays


class Observations:
    """A batch of observations as flat features and a mask. Emits the preprocessor's work."""

    def __init__(self, graph: Graph, policy: AxiomPolicy, n_rows: int) -> None:
        parts = policy.preprocessor.parts
        self.features = Node(zeros(n_rows, sum(part.width for part in parts.values())))
        self.legal = np.ones((n_rows, max(policy.action_codec.n_actions, 1)), np.bool_)
        self._raw: Arrays = {}
        if mask := policy.observation_codec.mask:
            self._raw[MASK_KEY] = self.legal.reshape(n_rows, *mask.shape)
        start = 0
        for name, part in parts.items():
            leaf = part.leaf
            if isinstance(part, OneHot):
                raw = np.zeros((n_rows, leaf.size), np.int64)
                offsets = start + np.concatenate([[0], np.cumsum(leaf.counts)])
                graph.emit(layers.one_hot, raw, leaf.low.flatten(), offsets, self.features.value)
                self._raw[name] = raw.reshape(n_rows, *leaf.shape)
            else:
                raw = zeros(n_rows, leaf.size)
                # A standardised leaf's statistics are full-sized, so these are views and follow their changes.
                shift, scale = (x.expand(part.shape).contiguous().numpy().ravel() for x in (part.shift, part.scale))
                limit = np.float32(CLIP if isinstance(part, Standardized) else np.inf)
                graph.emit(layers.affine, raw, shift, scale, limit, start, self.features.value)
                shaped = raw.reshape(n_rows, *(part.shape if part.transposes else leaf.shape))
                self._raw[name] = shaped.transpose(0, 2, 3, 1) if part.transposes else shaped
            start += part.width

    def load(self, observations: Arrays) -> None:
        for name, raw in self._raw.items():
            raw[...] = observations[name]


class NoiseInputs:
    """Arrays shaped like a first ``Noise``."""

    def __init__(self, noise: Noise) -> None:
        self.arrays = Noise._make(None if part is None else zeros(*part.shape) for part in noise)
        self._used = [(index, array) for index, array in enumerate(self.arrays) if array is not None]

    def load(self, noise: Noise) -> None:
        for index, array in self._used:
            array[...] = noise[index]


class BatchInputs:
    """Arrays shaped like a first ``Batch``."""

    def __init__(self, graph: Graph, policy: AxiomPolicy, size: int) -> None:
        self.now, self.next = Observations(graph, policy, size), Observations(graph, policy, size)
        self.choices = np.zeros((size, policy.action_codec.n_branches), np.int64)
        self.parameters = zeros(size, policy.action_codec.n_parameters)
        self.rewards, self.terminated, self.discounts, self.weights = (zeros(size) for _ in range(4))
        self.is_demo = np.zeros(size, np.bool_)

    def load(self, batch: Batch) -> None:
        self.now.load(batch.observations)
        self.next.load(batch.next_observations)
        self.choices[...], self.parameters[...], self.is_demo[...] = batch.choices, batch.parameters, batch.is_demo
        self.rewards[...], self.terminated[...] = batch.rewards, batch.terminated
        self.discounts[...], self.weights[...] = batch.discounts, batch.weights
