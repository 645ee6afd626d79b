"""From a loss to new weights in torch, with no loop over parameters and, under a fused Adam, no wait for the device."""

from typing import Any

import torch as th
from torch.optim.adam import adam

from sb3_axiom.engines.interface import Settings
from sb3_axiom.policies.base import Trained

# Loss scaling for float16 (Micikevicius et al. 2018), with the constants of torch's GradScaler.
_FIRST_SCALE, _GROWTH_INTERVAL = 2.0**16, 2000


class Stepping:
    """Backward, clipping and the optimiser's step for one network, and the update of its target."""

    def __init__(self, trained: Trained, mixed_precision: bool) -> None:
        self.optimizer = trained.optimizer
        self.parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
        self.online, self.target = (list(network.parameters()) for network in trained[:2])
        # Batch norm's running statistics, which a target takes over whole.
        self.statistics = [[x for name, x in network.named_buffers() if "running_" in name] for network in trained[:2]]
        device = self.parameters[0].device
        self.scale = th.full((), _FIRST_SCALE, device=device) if mixed_precision else None
        self._n_good_steps = th.zeros((), dtype=th.int32, device=device)

    @property
    def is_fused(self) -> bool:
        """Whether the step is one call to torch's fused Adam, which can decide on the device to skip itself."""
        optimizer, groups = self.optimizer, self.optimizer.param_groups
        is_plain = not (optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks or len(groups) > 1)
        return type(optimizer) in (th.optim.Adam, th.optim.AdamW) and is_plain and bool(groups[0]["fused"])

    def step(self, loss: th.Tensor, settings: Settings, failed: th.Tensor | None = None) -> tuple[th.Tensor, th.Tensor]:
        """Returns the gradient's norm before clipping, and 1 if a value was not finite, so that nothing was changed.

        :param failed: The same from an earlier step of this update.
        """
        for parameter in self.parameters:
            parameter.grad = None
        (loss if self.scale is None else loss * self.scale).backward(
            inputs=[p for p in self.parameters if p.requires_grad]
        )
        with th.no_grad():
            parameters = [parameter for parameter in self.parameters if parameter.grad is not None]
            gradients: list[Any] = [parameter.grad for parameter in parameters]
            if self.scale is not None:
                th._foreach_div_(gradients, self.scale)
            norm = th.linalg.vector_norm(th.stack(th._foreach_norm(gradients)))
            skipped = _is_bad(loss + norm) if failed is None else th.maximum(failed, _is_bad(loss + norm))
            if settings.max_grad_norm is not None:
                th._foreach_mul_(gradients, (settings.max_grad_norm / (norm + 1e-6)).clamp_(max=1))
            if settings.max_grad_value is not None:
                th._foreach_clamp_min_(gradients, -settings.max_grad_value)
                th._foreach_clamp_max_(gradients, settings.max_grad_value)
            self._apply(parameters, gradients, skipped)
            if self.scale is None:
                return norm, skipped
            # An overflow in scaled gradients is routine: the step is skipped and the scale lowered.
            th._amp_update_scale_(self.scale, self._n_good_steps, skipped, 2.0, 0.5, _GROWTH_INTERVAL)
            return norm, _is_bad(loss)

    def _apply(self, parameters: list[th.Tensor], gradients: list[th.Tensor], skipped: th.Tensor) -> None:
        states, group = [self.optimizer.state[parameter] for parameter in parameters], self.optimizer.param_groups[0]
        if not (self.is_fused and all(states)):  # The optimiser's first step makes its state.
            if not skipped.item():
                self.optimizer.step()
            return
        # The function behind `optimizer.step()`, whose bookkeeping takes longer than a small network's step.
        first, second, steps = ([state[name] for state in states] for name in ("exp_avg", "exp_avg_sq", "step"))
        largest = [state["max_exp_avg_sq"] for state in states] if group["amsgrad"] else []
        options = {
            name: group[name] for name in ("lr", "eps", "weight_decay", "decoupled_weight_decay", "amsgrad", "maximize")
        }
        beta1, beta2 = group["betas"]
        # With a tensor for a learning rate, the step is being captured in a CUDA graph.
        options["capturable"] = isinstance(group["lr"], th.Tensor) and group["lr"].is_cuda
        adam(
            parameters,
            gradients,
            first,
            second,
            largest,
            steps,
            fused=True,
            found_inf=skipped,
            beta1=beta1,
            beta2=beta2,
            **options,
        )

    @th.no_grad()
    def sync_target(self, tau: float) -> None:
        th._foreach_lerp_(self.target, self.online, tau)
        if self.statistics[0]:
            th._foreach_copy_(self.statistics[1], self.statistics[0])


def _is_bad(value: th.Tensor) -> th.Tensor:
    """1 for NaN and infinity, and 0 for any other number."""
    return (value * 0).nan_to_num(1.0)
