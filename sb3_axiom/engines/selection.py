"""Whether the fused engine computes the same as the torch engine would, for a given model."""

import torch as th
from torch import nn
from torch.nn.modules import module as torch_module

from sb3_axiom import jit
from sb3_axiom.engines.autograd import TorchEngine
from sb3_axiom.engines.interface import Engine, Learner
from sb3_axiom.networks.extractors import Encoder, only_flattens
from sb3_axiom.policies.base import Trained

_TORCH_LAYERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.Flatten, nn.LayerNorm, nn.ReLU, nn.LeakyReLU, nn.Tanh)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_LEARNER_MATHS = ("compute_target", "critic_loss", "actor_loss")
_POLICY_MATHS = ("outputs", "greedy")


def make_engine(learner: Learner, name: str) -> Engine:
    if name == "torch":
        return TorchEngine(learner)
    from sb3_axiom.engines.fused import FusedEngine  # Importing it loads compiled code.

    return FusedEngine(learner)


def fused_obstacle(learner: Learner) -> str | None:
    """Why the fused engine does not apply, or None where it does."""
    policy = learner.policy
    if jit.NUMBA_FAILURE:
        return jit.NUMBA_FAILURE
    if policy.device.type != "cpu":
        return f"it runs on the CPU, and the model is on {policy.device}"
    if learner.mixed_precision:
        return "it has no mixed precision"
    for owner, names in ((learner, _LEARNER_MATHS), (policy, _POLICY_MATHS)):
        for name in names:
            if name in vars(owner) or not getattr(type(owner), name).__module__.startswith("sb3_axiom."):
                return f"{type(owner).__name__} overrides {name}"
    if any(getattr(torch_module, f"_global{hooks}") for hooks in _HOOKS):
        return "a hook is registered for all modules"
    for trained in policy.trained.values():
        if (
            obstacle := _network_obstacle(trained.online)
            or _network_obstacle(trained.target)
            or _optimizer_obstacle(trained)
        ):
            return obstacle
    return None


def _network_obstacle(network: nn.Module) -> str | None:
    extractors: set[nn.Module] = set()
    for module in network.modules():
        name = type(module).__name__
        if isinstance(module, Encoder):
            if not only_flattens(module.extractor):
                return f"its networks are dense, and {type(module.extractor).__name__} does more than flatten"
            extractors.update(module.extractor.modules())
        if any(getattr(module, hooks) for hooks in _HOOKS) or "forward" in vars(module):
            return f"a {name} module has a hook"
        if not (
            module in extractors or type(module) in _TORCH_LAYERS or type(module).__module__.startswith("sb3_axiom.")
        ):
            return f"it has no kernel for {name}"
    return None


def _optimizer_obstacle(trained: Trained) -> str | None:
    optimizer, parameters = trained.optimizer, list(trained.online.parameters())
    if type(optimizer) not in (th.optim.Adam, th.optim.AdamW):
        return f"it has kernels for Adam and AdamW, and the optimiser is {type(optimizer).__name__}"
    group = optimizer.param_groups[0]
    if len(optimizer.param_groups) > 1 or list(map(id, group["params"])) != list(map(id, parameters)):
        return "the optimiser does not hold the network's parameters as one group"
    if options := [option for option in ("amsgrad", "maximize", "differentiable") if group.get(option)]:
        return f"its Adam has no {options[0]}"
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        return "the optimiser has a hook"
    if any(not p.requires_grad or p._backward_hooks or p.dtype != th.float32 for p in parameters):
        return "a parameter is frozen, has a hook, or is not float32"
    return None
