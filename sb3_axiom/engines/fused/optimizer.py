"""Adam on one flat array, which the torch modules and the torch optimiser's state view."""

import math
from collections.abc import Sequence

import numpy as np
import torch as th

from sb3_axiom.engines.fused.graph import zeros
from sb3_axiom.engines.interface import Settings, not_finite
from sb3_axiom.jit import vector_kernel
from sb3_axiom.policies.base import Trained

# A dead unit's moments decay into denormal numbers, which are many times slower to compute with. Below this they are 0.
TINY = np.float32(1e-30)


class FlatOptimizer:
    """Moves a network's weights, its target's and its optimiser's moments into flat arrays, and updates them there.

    Saving, loading, export and the torch engine see the same tensors as before.
    """

    def __init__(self, role: str, trained: Trained) -> None:
        self.role, self.optimizer = role, trained.optimizer
        parameters = list(trained.online.parameters())
        # Each parameter starts on a cache line. The gaps stay 0.
        self._starts = np.cumsum([0, *(-(-parameter.numel() // 16) * 16 for parameter in parameters)])
        self.weights, self.targets = self._adopt(parameters), self._adopt(list(trained.target.parameters()))
        states = [self.optimizer.state[parameter] for parameter in parameters]
        self.steps = np.array([float(state.get("step", 0)) for state in states], np.float32)
        for index, (parameter, state) in enumerate(zip(parameters, states, strict=True)):
            state["step"] = th.from_numpy(self.steps[index : index + 1].reshape(()))
            for name in ("exp_avg", "exp_avg_sq"):
                state.setdefault(name, th.zeros_like(parameter))
        self.first, self.second = (self._adopt([state[name] for state in states]) for name in ("exp_avg", "exp_avg_sq"))
        self.gradient = zeros(len(self.weights))
        self.gradients = dict(zip(parameters, self._views(self.gradient, parameters), strict=True))
        self._state = self.optimizer.state

    def _views(self, flat: np.ndarray, tensors: Sequence[th.Tensor]) -> list[np.ndarray]:
        return [
            flat[start : start + x.numel()].reshape(x.shape) for start, x in zip(self._starts, tensors, strict=False)
        ]

    def _adopt(self, tensors: Sequence[th.Tensor]) -> np.ndarray:
        flat = zeros(self._starts[-1])
        for tensor, view in zip(tensors, self._views(flat, tensors), strict=True):
            view[...] = tensor.detach().numpy()
            tensor.data = th.from_numpy(view)
        return flat

    @property
    def is_current(self) -> bool:
        """False once ``optimizer.load_state_dict`` has put other tensors in place of the views."""
        return self.optimizer.state is self._state

    def step(self, settings: Settings, loss: np.ndarray, norm_metric: np.ndarray) -> None:
        """Clip the gradient and apply it, with the torch optimiser's hyperparameters as they are now."""
        norm = norm_metric[0] = _norm(self.gradient)
        if not math.isfinite(norm + loss.item()):
            raise not_finite(self.role, loss.item(), norm)
        group = self.optimizer.param_groups[0]
        rate, decay, (beta1, beta2) = float(group["lr"]), float(group["weight_decay"]), group["betas"]
        shrink, decay = (1 - rate * decay, 0.0) if group["decoupled_weight_decay"] else (1.0, decay)
        scale = 1.0 if settings.max_grad_norm is None else min(1.0, settings.max_grad_norm / (norm + 1e-6))
        limit = math.inf if settings.max_grad_value is None else float(settings.max_grad_value)
        _adam(
            self.weights, self.gradient, self.first, self.second, self.steps,
            scale, limit, rate, float(beta1), float(beta2), float(group["eps"]), decay, shrink,
        )  # fmt: skip

    def sync_target(self, tau: float) -> None:
        if tau == 1:
            self.targets[:] = self.weights
        else:
            _polyak(self.weights, float(tau), self.targets)


@vector_kernel
def _norm(values: np.ndarray) -> float:
    total = 0.0
    for start in range(0, len(values), 4096):
        block, partial = values[start : start + 4096], np.float32(0)
        for i in range(len(block)):
            partial += block[i] * block[i]
        total += float(partial)
    return math.sqrt(total)


@vector_kernel
def _adam(
    weights: np.ndarray, gradient: np.ndarray, first: np.ndarray, second: np.ndarray, steps: np.ndarray,
    scale: float, limit: float, rate: float, beta1: float, beta2: float, eps: float, decay: float, shrink: float,
) -> None:  # fmt: skip
    for i in range(len(steps)):
        steps[i] += 1
    f4, correction = np.float32, math.sqrt(1 - beta2 ** float(steps[0]))
    size, floor = f4(rate * correction / (1 - beta1 ** float(steps[0]))), f4(eps * correction)
    new1, new2, high, low, factor = f4(1 - beta1), f4(1 - beta2), f4(limit), f4(-limit), f4(scale)
    for i in range(len(weights)):
        g = factor * gradient[i]
        g = (high if g > high else low if g < low else g) + f4(decay) * weights[i]
        m, v = first[i] + new1 * (g - first[i]), second[i] + new2 * (g * g - second[i])
        m, v = f4(0) if abs(m) < TINY else m, f4(0) if v < TINY else v
        w = f4(shrink) * weights[i] - size * m / (np.sqrt(v) + floor)
        first[i], second[i], weights[i] = m, v, f4(0) if abs(w) < TINY else w


@vector_kernel
def _polyak(weights: np.ndarray, tau: float, targets: np.ndarray) -> None:
    for i in range(len(weights)):
        target = targets[i] + np.float32(tau) * (weights[i] - targets[i])
        targets[i] = np.float32(0) if abs(target) < TINY else target
