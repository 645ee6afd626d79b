"""One update, from tensors to tensors. This is the function that the engines run, and so the only copy of it."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from itertools import islice
from typing import Any

import torch as th

from sb3_axiom.learner.gradient_step import GradientStep
from sb3_axiom.learner.noise import NoiseLayout
from sb3_axiom.learner.phases import Loss, Phase
from sb3_axiom.networks.preprocessing import Tensors
from sb3_axiom.policies import AxiomPolicy
from sb3_axiom.replay import Batch

#: Results that are not logged. A phase's own two follow its name.
TD_ERRORS, FAILED, TOTAL, NORM = "TD errors", "has failed", " loss", " norm"
#: For each phase, whether it runs, and whether its target moves afterwards.
Plan = tuple[tuple[bool, bool], ...]


class Update:
    """Runs the phases. It is made anew when their networks or optimisers change."""

    def __init__(
        self,
        policy: AxiomPolicy,
        phases: Callable[[], Sequence[Phase]],
        noise: Callable[[], Mapping[str, int]] = dict,
        mixed_precision: bool = False,
        is_recorded: bool = True,
    ) -> None:
        self.policy, self.phases, self.noise, self.mixed_precision = policy, phases, noise, mixed_precision
        now = phases()
        if len({phase.name for phase in now}) != len(now) or not now:
            raise ValueError(f"phases() must give phases with different names, not {[phase.name for phase in now]}")
        self.steps = [GradientStep(phase.optimizer, mixed_precision, is_recorded) for phase in now]
        online = [phase.network for phase in now if phase.network is not None]
        targets = [phase.target for phase in now if phase.target is not None]
        self.noise_layout = NoiseLayout(online, targets, policy.dropout)
        #: Of the gradient's norm, and of each of its entries.
        self.clipping: tuple[float | None, float | None] = None, None

    def run(self, plan: Plan, numbers: th.Tensor, *fields: Any) -> Tensors:
        """Once a loss or a gradient is not finite, nothing more is changed.

        :param numbers: ``tau``, and the learning rate of each group of parameters.
        """
        batch, failed = Batch(*fields), False
        results: Tensors = {}
        self.noise()  # So that an engine watches what it reads, as it does for the phases.
        phases, values = self.phases(), iter(numbers.unbind())
        tau = next(values)
        try:
            with self.noise_layout.applied(batch.noise), th.enable_grad():
                for phase, step, (is_due, _) in zip(phases, self.steps, plan, strict=True):
                    rates = list(islice(values, len(step.groups)))
                    if is_due:
                        loss = self._loss(phase, batch)
                        norm, failed = step.step(loss.total, rates, *self.clipping, failed)
                        results |= {**loss.metrics, phase.name + TOTAL: loss.total, phase.name + NORM: norm}
                        if loss.td_errors is not None:
                            results.setdefault(TD_ERRORS, loss.td_errors)
        finally:
            self.policy.set_training_mode(False)
        if failed is not False:
            results[FAILED] = th.as_tensor(failed)
        if moved := [phase for phase, (_, moves) in zip(phases, plan, strict=True) if moves]:
            _move(moved, tau if failed is False else tau - tau * failed)
        return {
            name: x.detach().float() if x.requires_grad or x.dtype != th.float32 else x for name, x in results.items()
        }

    def _loss(self, phase: Phase, batch: Batch) -> Loss:
        self.policy.set_training_mode(True)
        # Without the cache, a cast made for a target, under no_grad, is never reused where a gradient is needed.
        with th.autocast(self.policy.device.type, cache_enabled=False) if self.mixed_precision else nullcontext():
            loss = phase.loss(batch)
        if not isinstance(loss, Loss):
            raise TypeError(f"the loss of phase {phase.name!r} must return a Loss, not a {type(loss).__name__}")
        for name, value in (("total", loss.total), *loss.metrics.items()):
            if not isinstance(value, th.Tensor) or value.numel() != 1:
                raise ValueError(f"in the Loss of phase {phase.name!r}, {name} must be a tensor with one number")
        # A bare constant is how a phase sits an update out.
        is_detached = not loss.total.requires_grad and (loss.metrics or loss.td_errors is not None)
        if is_detached and any(x.requires_grad for x in phase.optimizer.param_groups[0]["params"]):
            warnings.warn(f"the loss of phase {phase.name!r} has no gradient, so it trains nothing", stacklevel=1)
        return loss._replace(total=loss.total.view(())) if loss.total.dim() else loss

    def move_targets(self, tau: th.Tensor) -> Tensors:
        _move([phase for phase in self.phases() if phase.target_every is None], tau)
        return {}


@th.no_grad()
def _move(phases: Sequence[Phase], tau: th.Tensor) -> None:
    for phase in phases:
        if phase.network is None or phase.target is None:
            continue
        online, target = list(phase.network.parameters()), list(phase.target.parameters())
        th._foreach_lerp_(target, online, [tau] * len(online))  # type: ignore[arg-type, list-item]
        # Batch norm's running statistics, which a target takes over whole.
        for (name, own), other in zip(phase.target.named_buffers(), phase.network.buffers(), strict=True):
            if "running_" in name:
                own.copy_(other)
