"""The torch engine: the definition of an update, right for any network, optimiser and device."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch as th

from sb3_axiom.engines.interface import Learner, Settings, not_finite
from sb3_axiom.engines.stepping import Stepping
from sb3_axiom.policies.base import as_tensor
from sb3_axiom.policies.noise import Noise
from sb3_axiom.replay import Batch
from sb3_axiom.spaces import Arrays


class TorchEngine:
    name = "torch"

    def __init__(self, learner: Learner) -> None:
        self.learner, self.policy, self.device = learner, learner.policy, learner.policy.device
        self.steps = {role: Stepping(trained) for role, trained in self.policy.trained.items()}

    def act(self, observations: Arrays, noise: Noise) -> np.ndarray:
        return self.policy.act(observations, noise)

    def update(self, batch: Batch, noise: Noise, actor: bool = False) -> tuple[np.ndarray, dict[str, float]]:
        td_errors, metrics = self._update(*self._tensors(batch, noise), actor, self.learner.settings())
        return td_errors.numpy(), {name: value.item() for name, value in metrics.items()}

    def _tensors(self, batch: Batch, noise: Noise) -> tuple[Batch, Noise]:
        def tensor(array: Any) -> Any:
            return None if array is None else as_tensor(array, self.device)

        return batch.map(tensor), Noise._make(map(tensor, noise))

    def _update(
        self, batch: Batch, noise: Noise, actor: bool, settings: Settings
    ) -> tuple[th.Tensor, dict[str, th.Tensor]]:
        with self.policy.noise_layout.applied(noise):
            self.policy.set_training_mode(False)
            with th.no_grad(), self._precision():
                target = self.learner.compute_target(batch)
            if target.shape != (shape := (len(batch.rewards), self.policy.n_quantiles)):
                raise ValueError(f"compute_target must return a tensor of shape {shape}, not {tuple(target.shape)}")
            self.policy.set_training_mode(True)
            with self._precision():
                loss = self.learner.critic_loss(batch, target)
            metrics = {**loss.metrics, "loss": loss.total, "grad_norm": self._step("critic", loss.total, settings)}
            if actor:
                with self._precision():
                    actor_loss = self.learner.actor_loss(batch)
                self._step("actor", actor_loss.total, settings)
                metrics.update(actor_loss.metrics, actor_loss=actor_loss.total)
        assert loss.td_errors is not None
        return loss.td_errors.detach(), metrics

    def _precision(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def _step(self, role: str, loss: th.Tensor, settings: Settings) -> th.Tensor:
        """Backward, clip and step. Returns the gradient's norm before clipping."""
        stepping = self.steps[role]
        norm = stepping.backward(loss)
        size, limit = norm.item(), settings.max_grad_norm
        if not math.isfinite(loss.item() + size):
            raise not_finite(role, loss.item(), size)
        stepping.clip(limit / (size + 1e-6) if limit and size + 1e-6 > limit else None, settings.max_grad_value)
        stepping.apply()
        return norm

    def sync_targets(self, tau: float) -> None:
        for stepping in self.steps.values():
            stepping.sync_target(tau)
