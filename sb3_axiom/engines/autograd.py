"""The torch engine: the definition of an update, right for any network, optimiser and device."""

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
        self.steps = {role: Stepping(trained, learner.mixed_precision) for role, trained in self.policy.trained.items()}

    def act(self, observations: Arrays, noise: Noise) -> np.ndarray:
        return self.policy.act(observations, noise)

    def update(self, batch: Batch, noise: Noise, actor: bool = False) -> tuple[np.ndarray, dict[str, float]]:
        names, results = self._run(batch, noise, actor)
        numbers = results.cpu().numpy()  # The update's one wait for the device.
        metrics = dict(zip(names, numbers[: len(names)].tolist(), strict=True))
        if metrics.pop("failed"):
            raise not_finite("critic", metrics["loss"], metrics["grad_norm"])
        actor_norm = metrics.pop("actor_grad_norm", 0.0)
        if metrics.pop("actor_failed", False):
            raise not_finite("actor", metrics["actor_loss"], actor_norm)
        return numbers[len(names) :], metrics

    def _run(self, batch: Batch, noise: Noise, actor: bool) -> tuple[list[str], th.Tensor]:
        def tensor(array: Any) -> Any:
            return None if array is None else as_tensor(array, self.device)

        return self._update(batch.map(tensor), Noise._make(map(tensor, noise)), actor, self.learner.settings())

    def _update(self, batch: Batch, noise: Noise, actor: bool, settings: Settings) -> tuple[list[str], th.Tensor]:
        """Tensors in, and one tensor out: the figures with the given names, then the TD errors."""
        with self.policy.noise_layout.applied(noise):
            self.policy.set_training_mode(False)
            with th.no_grad(), self._autocast():
                target = self.learner.compute_target(batch)
            self.policy.set_training_mode(True)
            with self._autocast():
                loss = self.learner.critic_loss(batch, target)
            norm, failed = self.steps["critic"].step(loss.total, settings)
            metrics = {**loss.metrics, "loss": loss.total, "grad_norm": norm, "failed": failed}
            if actor:
                with self._autocast():
                    actor_loss = self.learner.actor_loss(batch)
                norm, failed = self.steps["actor"].step(actor_loss.total, settings, failed)
                metrics.update(
                    actor_loss.metrics, actor_loss=actor_loss.total, actor_grad_norm=norm, actor_failed=failed
                )
        assert loss.td_errors is not None
        with th.no_grad():
            return list(metrics), th.cat([th.stack(list(metrics.values())), loss.td_errors])

    def _autocast(self) -> AbstractContextManager[Any]:
        # Without the cache, a cast made for a target, under no_grad, is never reused where a gradient is needed.
        return th.autocast(self.device.type, cache_enabled=False) if self.learner.mixed_precision else nullcontext()

    def sync_targets(self, tau: float) -> None:
        for stepping in self.steps.values():
            stepping.sync_target(tau)
