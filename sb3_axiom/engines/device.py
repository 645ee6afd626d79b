"""The torch engine for a GPU: mixed precision, one wait for the device in an update, and CUDA graphs."""

import operator
import warnings
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch as th

from sb3_axiom.engines.autograd import TorchEngine
from sb3_axiom.engines.interface import Learner, Settings, not_finite
from sb3_axiom.policies.base import as_tensor
from sb3_axiom.policies.noise import Noise
from sb3_axiom.replay import Batch

#: Ordinary updates before a capture, in which the libraries and the optimiser make their state.
N_WARM_UPS = 3
# Loss scaling for float16 (Micikevicius et al. 2018), with the constants of torch's GradScaler.
FIRST_SCALE, GROWTH_INTERVAL = 2.0**16, 2000


class DeviceEngine(TorchEngine):
    """Takes on the device each decision that ``TorchEngine`` takes in Python, and reads all results back at once."""

    def __init__(self, learner: Learner) -> None:
        super().__init__(learner)
        roles = self.steps if learner.mixed_precision else ()
        self._scales = {role: th.full((), FIRST_SCALE, device=self.device) for role in roles}
        self._n_good_steps = {role: th.zeros((), dtype=th.int32, device=self.device) for role in roles}
        self._checks: dict[str, th.Tensor] = {}

    def update(self, batch: Batch, noise: Noise, actor: bool = False) -> tuple[np.ndarray, dict[str, float]]:
        names, results = self._run(batch, noise, actor)
        numbers = results.cpu().numpy()
        metrics = dict(zip(names, numbers[: len(names)].tolist(), strict=True))
        for role, loss in (("critic", "loss"), ("actor", "actor_loss"))[: 1 + actor]:
            norm = metrics.pop(f"{role} norm")
            if metrics.pop(f"{role} failed"):
                raise not_finite(role, metrics[loss], norm)
        return numbers[len(names) :], metrics

    def _run(self, batch: Batch, noise: Noise, actor: bool) -> tuple[list[str], th.Tensor]:
        return self._packed(*self._tensors(batch, noise), actor, self.learner.settings())

    def _packed(self, batch: Batch, noise: Noise, actor: bool, settings: Settings) -> tuple[list[str], th.Tensor]:
        """An update with one tensor out: the figures with the given names, then the TD errors."""
        self._checks = {}
        td_errors, metrics = self._update(batch, noise, actor, settings)
        metrics |= self._checks
        with th.no_grad():
            return list(metrics), th.cat([th.stack(list(metrics.values())), td_errors])

    def _precision(self) -> AbstractContextManager[Any]:
        # Without the cache, a cast made for a target, under no_grad, is never reused where a gradient is needed.
        return th.autocast(self.device.type, cache_enabled=False) if self._scales else nullcontext()

    def _step(self, role: str, loss: th.Tensor, settings: Settings) -> th.Tensor:
        stepping, scale, limit = self.steps[role], self._scales.get(role), settings.max_grad_norm
        norm, loss = stepping.backward(loss, scale), loss.detach()
        failed = skip = _is_bad(loss + norm)
        if role == "actor":
            skip = th.maximum(skip, self._checks["critic failed"])
        stepping.clip(None if limit is None else (limit / (norm + 1e-6)).clamp(max=1), settings.max_grad_value)
        stepping.apply(skip)
        if scale is not None:  # An overflow in scaled gradients is routine: the step is skipped and the scale lowered.
            th._amp_update_scale_(scale, self._n_good_steps[role], failed, 2.0, 0.5, GROWTH_INTERVAL)
            failed = _is_bad(loss)
        self._checks |= {f"{role} norm": norm, f"{role} failed": failed}
        return norm


def _is_bad(value: th.Tensor) -> th.Tensor:
    """1 for NaN and infinity, and 0 for any other number."""
    return (value * 0).nan_to_num(1.0)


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


class GraphedEngine(DeviceEngine):
    """Replays the update as a CUDA graph, which would freeze any Python code of the user's: for our own maths only."""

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
            return self._packed(self._inputs.batch, self._inputs.noise, actor, settings)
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
                self._graphs[actor] = (graph, *self._packed(self._inputs.batch, self._inputs.noise, actor, settings))
        except RuntimeError as error:
            self._captures = False
            self._graphs.clear()
            warnings.warn(f"the update could not be captured as a CUDA graph, and runs without: {error}", stacklevel=2)
        finally:
            for group, rate in zip(self._groups, rates, strict=True):
                group["lr"] = rate
