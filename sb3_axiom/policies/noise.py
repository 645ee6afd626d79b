"""The random numbers of one update or one act, drawn outside the engines so that both see the same."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from sb3_axiom.networks.layers import Dropout, NoisyLinear


class Noise(NamedTuple):
    """Arrays or tensors; None for what a model does not use."""

    #: Every noisy layer's draws, end to end. For acting, only the online networks', which come first.
    weights: Any = None
    #: ``[batch, widths]``: every dropout layer's mask, side by side.
    dropout: Any = None
    #: ``[batch, parameters]``: added to the target actor's output.
    smoothing: Any = None


class NoiseLayout:
    """Which part of a ``Noise`` belongs to which layer."""

    def __init__(self, online: Sequence[nn.Module], targets: Sequence[nn.Module], dropout: float) -> None:
        self.dropout = dropout
        self.noisy: dict[NoisyLinear, slice] = {}
        self.dropped: dict[Dropout, slice] = {}
        self.n_weights = self.n_dropout = 0
        #: What the layers hold now.
        self.current = Noise()
        for layer in nn.ModuleList(online).modules():
            self._place_noisy(layer)
            if isinstance(layer, Dropout):
                self.dropped[layer] = slice(self.n_dropout, self.n_dropout + layer.width)
                self.n_dropout += layer.width
        self.n_online = self.n_weights
        for layer in nn.ModuleList(targets).modules():
            self._place_noisy(layer)

    def _place_noisy(self, layer: nn.Module) -> None:
        if isinstance(layer, NoisyLinear):
            start = self.n_weights
            self.n_weights += layer.in_features + layer.out_features
            self.noisy[layer] = slice(start, self.n_weights)

    def for_acting(self, rng: np.random.Generator) -> Noise:
        return Noise(_factors(rng, self.n_online))

    def for_update(self, rng: np.random.Generator, batch_size: int, smoothing: np.ndarray | None = None) -> Noise:
        keep = None
        if self.n_dropout:
            keep = (rng.random((batch_size, self.n_dropout), np.float32) >= self.dropout) * np.float32(
                1 / (1 - self.dropout)
            )
        return Noise(_factors(rng, self.n_weights), keep, smoothing)

    @contextmanager
    def applied(self, noise: Noise) -> Iterator[None]:
        """Hand tensors to the layers for the length of the block."""
        try:
            self.current = noise
            if noise.weights is not None:
                for layer, part in self.noisy.items():
                    layer.noise = noise.weights[part] if part.stop <= len(noise.weights) else None
            if noise.dropout is not None:
                for dropout, part in self.dropped.items():
                    dropout.keep = noise.dropout[:, part]
            yield
        finally:
            self.current = Noise()
            for layer in self.noisy:
                layer.noise = None
            for dropout in self.dropped:
                dropout.keep = None


def _factors(rng: np.random.Generator, count: int) -> np.ndarray | None:
    if not count:
        return None
    normal = rng.standard_normal(count, np.float32)
    return np.copysign(np.sqrt(np.abs(normal)), normal)
