"""Choosing the engine: the fused one, wherever it computes what the torch engine would."""

import logging
from typing import Any

import torch as th
from torch import nn
from torch.nn.modules import module as torch_module

from sb3_axiom import jit
from sb3_axiom.engines.autograd import TorchEngine
from sb3_axiom.engines.device import DeviceEngine, GraphedEngine
from sb3_axiom.engines.interface import Engine, Learner
from sb3_axiom.networks.extractors import Encoder, only_flattens
from sb3_axiom.policies.base import EXTRACTORS, AxiomPolicy, Trained

_TORCH_LAYERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.Flatten, nn.LayerNorm, nn.ReLU, nn.LeakyReLU, nn.Tanh)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_LEARNER_MATHS = ("compute_target", "critic_loss", "actor_loss")
_POLICY_MATHS = ("outputs", "greedy")


class EngineChoice:
    """Makes a model's engine when it is first needed, and again when it no longer fits the model."""

    def __init__(self, learner: Learner) -> None:
        self.learner = learner
        #: Why "auto" did not take the fused engine.
        self.obstacle: str | None = None
        #: Set it to have the choice reviewed before the engine's next use.
        self.is_stale = True
        self._engine: Engine | None = None
        self._fingerprint: list[int] = []
        self.review()

    def review(self) -> str:
        """Returns the name of the engine to use now."""
        asked = self.learner.engine
        obstacle = None if asked == "torch" else fused_obstacle(self.learner)
        if obstacle and asked == "fused":
            raise ValueError(f"engine='fused' does not apply: {obstacle}; use engine='auto'")
        if obstacle and obstacle != self.obstacle:
            message = f"Using the torch engine, because the fused one does not apply: {obstacle}"
            logging.getLogger("sb3_axiom").info(message)
            if self.learner.verbose >= 1:
                print(message)
        self.obstacle, name = obstacle, "torch" if obstacle or asked == "torch" else "fused"
        if self._engine and (self._engine.name != name or self._fingerprint != _fingerprint(self.learner)):
            self._engine = None
        return name

    def get(self) -> Engine:
        if self._engine is None or self.is_stale:
            name, self.is_stale = self.review(), False
            self._engine = self._engine or _make_engine(self.learner, name)
            self._fingerprint = _fingerprint(self.learner)
        return self._engine

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_engine": None}  # An engine holds views of the weights, which a copy would cut.


def _make_engine(learner: Learner, name: str) -> Engine:
    if name == "torch":
        if learner.policy.device.type == "cpu" and not learner.mixed_precision:
            return TorchEngine(learner)
        return GraphedEngine(learner) if _suits_a_graph(learner) else DeviceEngine(learner)
    from sb3_axiom.engines.fused import FusedEngine  # Importing it loads compiled code.

    return FusedEngine(learner)


def _fingerprint(learner: Learner) -> list[int]:
    """What an engine is tied to."""
    policy = learner.policy
    optimizers = [id(trained.optimizer) for trained in policy.trained.values()]
    addresses = [parameter.data_ptr() for parameter in policy.parameters()]
    return [id(policy), learner.mixed_precision, _suits_a_graph(learner), *optimizers, *addresses]


def _suits_a_graph(learner: Learner) -> bool:
    policy = learner.policy
    if (
        policy.device.type != "cuda"
        or _users_code(learner)
        or policy.features_extractor_class not in EXTRACTORS.values()
    ):
        return False
    return all(not _optimizer_obstacle(x) and x.optimizer.param_groups[0]["fused"] for x in policy.trained.values())


def fused_obstacle(learner: Learner) -> str | None:
    """Why the fused engine does not apply, or None where it does."""
    policy = learner.policy
    if jit.NUMBA_FAILURE:
        return jit.NUMBA_FAILURE
    if policy.device.type != "cpu":
        return f"it runs on the CPU, and the model is on {policy.device}"
    if learner.mixed_precision:
        return "it has no mixed precision"
    obstacles = (_users_code(learner), _layer_obstacle(policy), *map(_optimizer_obstacle, policy.trained.values()))
    return next(filter(None, obstacles), None)


def _users_code(learner: Learner) -> str | None:
    """Code of the user's that an update has to call."""
    for owner, names in ((learner, _LEARNER_MATHS), (learner.policy, _POLICY_MATHS)):
        for name in names:
            if name in vars(owner) or not getattr(type(owner), name).__module__.startswith("sb3_axiom."):
                return f"{type(owner).__name__} overrides {name}"
    if any(getattr(torch_module, f"_global{hooks}") for hooks in _HOOKS):
        return "a hook is registered for all modules"
    for module in learner.policy.modules():
        if any(getattr(module, hooks) for hooks in _HOOKS) or "forward" in vars(module):
            return f"a {type(module).__name__} module has a hook"
    return None


def _layer_obstacle(policy: AxiomPolicy) -> str | None:
    extractors: set[nn.Module] = {policy}
    for module in policy.modules():
        if isinstance(module, Encoder):
            if not only_flattens(module.extractor):
                return f"its networks are dense, and {type(module.extractor).__name__} does more than flatten"
            extractors.update(module.extractor.modules())
        if not (
            module in extractors or type(module) in _TORCH_LAYERS or type(module).__module__.startswith("sb3_axiom.")
        ):
            return f"it has no kernel for {type(module).__name__}"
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
