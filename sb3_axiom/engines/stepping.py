"""From a loss to new weights in torch, in calls that take all of a network's tensors at once."""

from typing import Any

import torch as th

from sb3_axiom.policies.base import Trained


class Stepping:
    """Backward, clipping and the optimiser's step for one network, and the update of its target."""

    def __init__(self, trained: Trained) -> None:
        self.optimizer = trained.optimizer
        self.online: list[th.Tensor] = list(trained.online.parameters())
        self.target: list[th.Tensor] = list(trained.target.parameters())
        # Batch norm's running statistics, which a target takes over whole.
        self.statistics = [[x for name, x in network.named_buffers() if "running_" in name] for network in trained[:2]]
        self._parameters: list[th.Tensor] = []
        self._gradients: list[Any] = []

    def backward(self, loss: th.Tensor, scale: th.Tensor | None = None) -> th.Tensor:
        """Returns the gradient's norm.

        :param scale: A factor on the loss, which is taken off the gradient again.
        """
        parameters = [p for group in self.optimizer.param_groups for p in group["params"] if p.requires_grad]
        for parameter in parameters:
            parameter.grad = None
        (loss if scale is None else loss * scale).backward(inputs=parameters)
        self._parameters = [parameter for parameter in parameters if parameter.grad is not None]
        self._gradients = [parameter.grad for parameter in self._parameters]
        if scale is not None:
            th._foreach_div_(self._gradients, scale)
        return th.linalg.vector_norm(th.stack(th._foreach_norm(self._gradients)))

    def clip(self, factor: Any, max_value: float | None) -> None:
        if factor is not None:
            th._foreach_mul_(self._gradients, factor)
        if max_value is not None:
            th._foreach_clamp_min_(self._gradients, -max_value)
            th._foreach_clamp_max_(self._gradients, max_value)

    @th.no_grad()
    def apply(self, skip: th.Tensor | None = None) -> None:
        """The optimiser's step.

        :param skip: 1 to change nothing. A fused Adam reads it on the device, so that nobody waits.
        """
        optimizer, groups = self.optimizer, self.optimizer.param_groups
        states, group = [optimizer.state[parameter] for parameter in self._parameters], groups[0]
        is_plain = not (optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks or len(groups) > 1)
        # The optimiser's own first step makes its state.
        if not (type(optimizer) in (th.optim.Adam, th.optim.AdamW) and is_plain and group["fused"] and all(states)):
            if skip is None or not skip.item():
                optimizer.step()
            return
        # The kernel behind `optimizer.step()`, whose bookkeeping takes longer than a small network's step.
        first, second, steps = ([state[name] for state in states] for name in ("exp_avg", "exp_avg_sq", "step"))
        largest = [state["max_exp_avg_sq"] for state in states] if group["amsgrad"] else []
        options = {name: group[name] for name in ("lr", "eps", "weight_decay", "amsgrad", "maximize")}
        options["beta1"], options["beta2"] = group["betas"]
        kernel = th._fused_adamw_ if group["decoupled_weight_decay"] else th._fused_adam_
        th._foreach_add_(steps, 1)
        kernel(self._parameters, self._gradients, first, second, largest, steps, found_inf=skip, **options)
        if skip is not None:
            th._foreach_sub_(steps, [skip] * len(steps))

    @th.no_grad()
    def sync_target(self, tau: float) -> None:
        th._foreach_lerp_(self.target, self.online, tau)
        if self.statistics[0]:
            th._foreach_copy_(self.statistics[1], self.statistics[0])
