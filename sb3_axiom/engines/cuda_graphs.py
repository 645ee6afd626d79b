"""The torch engine's update, replayed as a CUDA graph: one launch in place of hundreds."""

import operator
import warnings
from typing import Any

import numpy as np
import torch as th

from sb3_axiom.engines.autograd import TorchEngine
from sb3_axiom.engines.interface import Learner, Settings
from sb3_axiom.policies.base import as_tensor
from sb3_axiom.policies.noise import Noise
from sb3_axiom.replay import Batch

#: Ordinary updates before a capture, in which the libraries and the optimiser make their state.
N_WARM_UPS = 3


class StaticInputs:
    """A batch and its noise at fixed addresses on a device, filled through pinned memory so that no copy stalls."""

    def __init__(self, batch: Batch, noise: Noise, device: th.device) -> None:
        self._pairs: list[tuple[np.ndarray, th.Tensor, th.Tensor]] = []

        def place(array: Any) -> Any:
            if array is None:
                return None
            host = as_tensor(array, th.device("cpu")).clone()
            host = host.pin_memory() if device.type == "cuda" else host
            self._pairs.append((host.numpy(), host, th.empty_like(host, device=device)))
            return self._pairs[-1][2]

        self.batch, self.noise = batch.map(place), Noise._make(map(place, noise))

    def load(self, batch: Batch, noise: Noise) -> None:
        """The last copy is over, since each update ends by waiting for the device."""
        arrays: list[np.ndarray] = []
        batch.map(arrays.append)
        arrays += [part for part in noise if part is not None]
        for array, (staging, host, target) in zip(arrays, self._pairs, strict=True):
            staging[...] = array
            target.copy_(host, non_blocking=True)


class GraphedEngine(TorchEngine):
    """For a model whose update is all ours, so that no Python code of the user's is frozen into the graph."""

    def __init__(self, learner: Learner) -> None:
        super().__init__(learner)
        self._rates = th.zeros(len(self.steps), device=self.device)
        self._captures = self.device.type == "cuda"
        self._key: Any = None
        self._states: list[Any] = []

    def _run(self, batch: Batch, noise: Noise, actor: bool) -> tuple[list[str], th.Tensor]:
        settings, optimizers = self.learner.settings(), [stepping.optimizer for stepping in self.steps.values()]
        self._groups = [optimizer.param_groups[0] for optimizer in optimizers]
        frozen = [(group["betas"], group["eps"], group["weight_decay"]) for group in self._groups]
        # Loading an optimiser's state puts other tensors, in another dict, in place of those that a graph has.
        key, states = (len(batch.rewards), settings, frozen), [optimizer.state for optimizer in optimizers]
        if key != self._key or any(map(operator.is_not, states, self._states)):
            self._key, self._states, self._inputs = key, states, StaticInputs(batch, noise, self.device)
            self._graphs: dict[bool, tuple[Any, list[str], th.Tensor]] = {}
            self._n_runs = {False: 0, True: 0}
        self._inputs.load(batch, noise)
        self._n_runs[actor] += 1
        if self._captures and actor not in self._graphs and self._n_runs[actor] > N_WARM_UPS:
            self._capture(actor, settings)
        if actor not in self._graphs:
            return self._update(self._inputs.batch, self._inputs.noise, actor, settings)
        for rate, group in zip(self._rates, self._groups, strict=True):
            rate.fill_(group["lr"])
        graph, names, results = self._graphs[actor]
        graph.replay()
        return names, results

    def _capture(self, actor: bool, settings: Settings) -> None:
        """Record an update, which runs nothing. The graph reads its learning rates from a tensor."""
        rates, graph = [group["lr"] for group in self._groups], th.cuda.CUDAGraph()
        try:
            for group, rate in zip(self._groups, self._rates, strict=True):
                group["lr"] = rate
            with th.cuda.device(self.device), th.cuda.graph(graph):
                self._graphs[actor] = (graph, *self._update(self._inputs.batch, self._inputs.noise, actor, settings))
        except RuntimeError as error:
            self._captures = False
            self._graphs.clear()
            warnings.warn(f"the update could not be captured as a CUDA graph, and runs without: {error}", stacklevel=2)
        finally:
            for group, rate in zip(self._groups, rates, strict=True):
                group["lr"] = rate
