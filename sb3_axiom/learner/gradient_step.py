"""From a loss to new weights, with no value read by Python on the way, so that an engine can record it."""

import math
from collections.abc import Sequence
from typing import Any

import torch as th
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

# Loss scaling for float16 (Micikevicius et al. 2018), with the constants of torch's GradScaler.
FIRST_SCALE, GROWTH_INTERVAL = 2.0**16, 2000

#: True or False; or a tensor that holds 1 or 0, where Python must not look.
Flag = Any

_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")


class GradientStep:
    """Backward, clipping and the step, for one optimiser. Adam's step is torch's kernel, called without its wrapping.

    It reads the optimiser's parameters, options and state at each step, so they may change at any time.
    """

    def __init__(self, optimizer: th.optim.Optimizer, mixed_precision: bool, is_recorded: bool = True) -> None:
        self.optimizer, self._global_hooks = optimizer, (_global_optimizer_pre_hooks, _global_optimizer_post_hooks)
        self._gradients: dict[th.Tensor, th.Tensor] = {}
        device = self.groups[0][0].device
        #: On a CPU, and with nothing recording, a decision is several times cheaper in Python than in tensors.
        self._reads = not (is_recorded or mixed_precision) and device.type == "cpu"
        self._scale = th.full((), FIRST_SCALE, device=device) if mixed_precision else None
        self._one = th.ones((), device=device)
        self._n_good_steps = th.zeros((), dtype=th.int32, device=device)
        if self.obstacle is None:
            self._prepare(self._trainable())
        with th.enable_grad():  # torch 2.16 imports modules at the first call, which would spoil a recording.
            th.autograd.grad((one := th.ones((), requires_grad=True)) * one, one)

    @staticmethod
    def key_of(optimizer: th.optim.Optimizer) -> Any:
        """What a ``GradientStep``, and the choice of an engine for it, are tied to."""
        is_hooked = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
        return id(optimizer), len(optimizer.param_groups), bool(is_hooked), "step" in optimizer.__dict__

    @property
    def groups(self) -> list[list[th.Tensor]]:
        return [group["params"] for group in self.optimizer.param_groups]

    @property
    def state(self) -> Any:
        return self.optimizer.state

    @property
    def obstacle(self) -> str | None:
        """Why the optimiser's own ``step`` must be called, which cannot be recorded."""
        optimizer = self.optimizer
        if type(optimizer) not in (th.optim.Adam, th.optim.AdamW):
            return f"it records the step of Adam and AdamW, and the optimiser is {type(optimizer).__name__}"
        if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks or any(self._global_hooks):
            return "the optimiser has a hook"
        if "step" in vars(optimizer) or "zero_grad" in vars(optimizer):
            return "the optimiser's step or zero_grad is wrapped, perhaps by a learning-rate scheduler"
        for group in optimizer.param_groups:
            # Before torch 2.13, the kernel for Apple's GPUs takes a step that it was told to skip.
            has_kernel = [(x.is_cpu or (x.is_cuda and group["fused"])) and not x.is_complex() for x in group["params"]]
            if group["differentiable"] or not all(has_kernel):
                return "torch has no fused Adam for these parameters and options"
            if any([x._post_accumulate_grad_hooks for x in group["params"]]):  # noqa: C419
                return "a parameter has a hook on its accumulated gradient"
        return None

    def _trainable(self) -> list[th.Tensor]:
        return [parameter for group in self.groups for parameter in group if parameter.requires_grad]

    def _prepare(self, parameters: list[th.Tensor]) -> None:
        """Give each a ``grad`` that stays at one address, and Adam's state.

        torch's kernel walks these as flat memory, so they must all be laid out as the parameter is.
        """
        optimizer, gradients = self.optimizer, self._gradients
        is_amsgrad = any(group["amsgrad"] for group in optimizer.param_groups)
        for parameter in parameters:
            state, gradient = optimizer.state[parameter], gradients.get(parameter)
            if gradient is None or not _is_laid_out_as(parameter, gradient):
                parameter.grad = gradients[parameter] = gradient = th.zeros_like(parameter)
            if not state:
                state["step"] = th.zeros((), device=parameter.device)
                state.update({name: th.zeros_like(gradient) for name in _MOMENTS[: 2 + is_amsgrad]})
            shape, strides = gradient.shape, gradient.stride()
            for name in filter(state.__contains__, _MOMENTS):
                if (moment := state[name]).shape != shape:
                    shapes = f"{tuple(shape)}, and its optimiser's state {tuple(moment.shape)}"
                    raise ValueError(f"a parameter now has the shape {shapes}; delete optimizer.state[parameter]")
                if moment.stride() != strides:
                    state[name] = th.empty_like(gradient).copy_(moment)

    def step(
        self,
        loss: th.Tensor,
        rates: Sequence[th.Tensor],
        max_norm: float | None,
        max_value: float | None,
        failed: Flag,
    ) -> tuple[th.Tensor, Flag]:
        """Returns the gradient's norm before clipping, and whether that or the loss is not finite, or ``failed`` was set.

        :param rates: One for each group of parameters.
        """
        is_adam = self.obstacle is None
        used = (self._backward if is_adam else self._ordinary_backward)(
            loss if self._scale is None else loss * self._scale
        )
        gradients = list(used.values())
        loss = loss.detach()
        if self._scale is not None and gradients:
            th._foreach_div_(gradients, self._scale)
        norm = th.linalg.vector_norm(th.stack(th._foreach_norm(gradients))) if gradients else loss.new_zeros(())
        size, value = (norm.item(), loss.item()) if self._reads else (norm, loss)
        skip = _is_bad(value + size, failed)
        if gradients and skip is not True:
            if max_norm is not None and (not self._reads or size + 1e-6 > max_norm):
                factor: Any = max_norm / (size + 1e-6)
                th._foreach_mul_(gradients, factor if self._reads else factor.clamp_(max=1))
            if max_value is not None:
                th._foreach_clamp_min_(gradients, -max_value)
                th._foreach_clamp_max_(gradients, max_value)
            if is_adam:
                self._adam(used, rates, skip)
            elif not skip:
                self._ordinary_step()
        if self._scale is None:
            return norm, skip
        # An overflow in scaled gradients is routine: the step is skipped and the scale lowered.
        th._amp_update_scale_(self._scale, self._n_good_steps, skip, 2.0, 0.5, GROWTH_INTERVAL)
        return norm, _is_bad(loss, failed)

    def _backward(self, loss: th.Tensor) -> dict[th.Tensor, th.Tensor]:
        """The parameters that the loss depends on, with their gradients. Where all are frozen there are none."""
        parameters = self._trainable() if loss.requires_grad else []
        self._prepare(parameters)
        found = th.autograd.grad(loss, parameters, allow_unused=True) if parameters else ()
        used = {x: self._gradients[x] for x, gradient in zip(parameters, found, strict=True) if gradient is not None}
        if used:
            th._foreach_copy_(list(used.values()), [x.to_dense() if x.is_sparse else x for x in found if x is not None])
        return used

    def _ordinary_backward(self, loss: th.Tensor) -> dict[th.Tensor, th.Tensor]:
        """As SB3 does it, through the calls that a user may have wrapped or hooked."""
        self._gradients.clear()
        self.optimizer.zero_grad()
        if loss.requires_grad and (parameters := self._trainable()):
            loss.backward(inputs=parameters)
        used = {x: x.grad.to_dense() for group in self.groups for x in group if x.grad is not None}
        for parameter, gradient in used.items():
            parameter.grad = gradient
        return used

    @th.no_grad()
    def _adam(self, used: dict[th.Tensor, th.Tensor], rates: Sequence[th.Tensor], skip: Flag) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            if not (parameters := [parameter for parameter in group["params"] if parameter in used]):
                continue
            states = [self.optimizer.state[parameter] for parameter in parameters]
            first, second, steps = ([state[name] for state in states] for name in ("exp_avg", "exp_avg_sq", "step"))
            largest = [state["max_exp_avg_sq"] for state in states] if group["amsgrad"] else []
            gradients = [used[parameter] for parameter in parameters]
            # A parameter with gaps in its memory, such as a slice of a larger tensor, is stepped as a copy.
            dense = [x if x.stride() == y.stride() else x.clone() for x, y in zip(parameters, gradients, strict=True)]
            th._foreach_add_(steps, [self._one if skip is False else 1 - skip] * len(steps))
            (th._fused_adamw_ if group["decoupled_weight_decay"] else th._fused_adam_)(
                dense, gradients, first, second, largest, steps, lr=rate,
                beta1=group["betas"][0], beta2=group["betas"][1], weight_decay=group["weight_decay"], eps=group["eps"],
                amsgrad=group["amsgrad"], maximize=group["maximize"], found_inf=None if skip is False else skip,
            )  # fmt: skip
            for parameter, stepped in zip(parameters, dense, strict=True):
                if stepped is not parameter:
                    parameter.copy_(stepped)

    def _ordinary_step(self) -> None:
        for group in [group for group in self.optimizer.param_groups if group.get("fused")]:
            moments = [self.state.get(x, {}).get("exp_avg", x) for x in group["params"]]
            group["fused"] = all(x.is_contiguous() for x in (*group["params"], *moments))  # See _prepare.
        self.optimizer.step()


def _is_bad(value: Any, failed: Flag) -> Flag:
    """Whether a value is NaN or infinite, or ``failed`` is set."""
    if isinstance(value, float):
        return failed or not math.isfinite(value)
    zero = value.float() * 0
    return (zero if failed is False else zero + failed).nan_to_num_(1.0)


def _is_laid_out_as(tensor: th.Tensor, other: th.Tensor) -> bool:
    """Whether ``other`` is as ``th.zeros_like(tensor)`` would be."""
    is_alike = tensor.shape == other.shape and tensor.dtype is other.dtype and tensor.is_cpu is other.is_cpu
    return is_alike and (tensor.stride() == other.stride() or th.empty_like(tensor).stride() == other.stride())
