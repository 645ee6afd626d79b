"""The torch engine: the definition of an update, right for any network, optimiser and device."""

import math

import numpy as np
import torch as th

from sb3_axiom.engines.interface import Learner, Loss, Settings, not_finite
from sb3_axiom.policies.base import as_tensor
from sb3_axiom.policies.noise import Noise
from sb3_axiom.replay import Batch
from sb3_axiom.spaces import Arrays


class TorchEngine:
    name = "torch"

    def __init__(self, learner: Learner) -> None:
        self.learner, self.policy, self.device = learner, learner.policy, learner.policy.device
        self.scalers = {
            role: th.amp.GradScaler(self.device.type, enabled=learner.mixed_precision) for role in self.policy.trained
        }

    def _tensor(self, array: np.ndarray) -> th.Tensor:
        return as_tensor(array, self.device)

    def _autocast(self) -> th.autocast:
        # Without the cache, a cast made for a target, under no_grad, is never reused where a gradient is needed.
        return th.autocast(self.device.type, enabled=self.learner.mixed_precision, cache_enabled=False)

    def act(self, observations: Arrays, noise: Noise) -> np.ndarray:
        return self.policy.act(observations, noise)

    def update(self, batch: Batch, noise: Noise, actor: bool = False) -> tuple[np.ndarray, dict[str, float]]:
        learner, settings, batch = self.learner, self.learner.settings(), batch.map(self._tensor)
        with self.policy.perturbed(noise):
            self.policy.set_training_mode(False)
            with th.no_grad(), self._autocast():
                target = learner.compute_target(batch)
            self.policy.set_training_mode(True)
            with self._autocast():
                loss = learner.critic_loss(batch, target)
            metrics = {**loss.metrics, "loss": loss.total, "grad_norm": self._step("critic", loss, settings)}
            if actor:
                with self._autocast():
                    actor_loss = learner.actor_loss(batch)
                self._step("actor", actor_loss, settings)
                metrics.update(actor_loss.metrics, actor_loss=actor_loss.total)
        assert loss.td_errors is not None
        return loss.td_errors.detach().cpu().numpy(), {name: value.item() for name, value in metrics.items()}

    def _step(self, role: str, loss: Loss, settings: Settings) -> th.Tensor:
        """Backward, clip and step. Returns the gradient's norm before clipping."""
        optimizer, scaler = self.policy.trained[role].optimizer, self.scalers[role]
        parameters = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
        for parameter in parameters:
            parameter.grad = None
        scaler.scale(loss.total).backward(inputs=parameters)
        scaler.unscale_(optimizer)
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        norm = th.linalg.vector_norm(th.stack(th._foreach_norm(gradients)))
        # With a scaler, an overflow in the gradients is routine: it skips the step and lowers its scale.
        if not math.isfinite(loss.total.item() + (0 if scaler.is_enabled() else norm.item())):
            self.scalers[role] = th.amp.GradScaler(self.device.type, enabled=scaler.is_enabled())
            raise not_finite(role, loss.total.item(), norm.item())
        if settings.max_grad_norm is not None:
            th._foreach_mul_(gradients, (settings.max_grad_norm / (norm + 1e-6)).clamp(max=1))
        if settings.max_grad_value is not None:
            th._foreach_clamp_min_(gradients, -settings.max_grad_value)
            th._foreach_clamp_max_(gradients, settings.max_grad_value)
        scaler.step(optimizer)
        scaler.update()
        return norm

    @th.no_grad()
    def sync_targets(self, tau: float) -> None:
        for trained in self.policy.trained.values():
            th._foreach_lerp_(list(trained.target.parameters()), list(trained.online.parameters()), tau)
            for source, target in zip(*(_statistics(network) for network in trained[:2]), strict=True):
                target.copy_(source)


def _statistics(network: th.nn.Module) -> list[th.Tensor]:
    """Batch norm's running statistics, which a target takes over whole."""
    return [buffer for name, buffer in network.named_buffers() if "running_" in name]
