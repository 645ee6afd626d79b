"""What export needs to know of a model."""

import copy
import warnings
from pathlib import PureWindowsPath
from typing import Any

import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from torch.overrides import TorchFunctionMode

from sb3_axiom.learner.trial import Trial
from sb3_axiom.policies.base import uncompiled
from sb3_axiom.stock.views import view_of


def check_model(caller: str, model: Any) -> None:
    if not isinstance(model, BaseAlgorithm):
        raise TypeError(
            f"{caller} takes a model, not a {type(model).__name__}; load a saved one first, or run: sb3-axiom export PATH"
        )


def model_info(model: BaseAlgorithm) -> dict[str, Any]:
    """``model.info()`` with no path of this machine. It warns of ``limits`` that the policy is not known to keep."""
    info = view_of(model).info()
    if info["hyperparameters"].get("limits"):
        untried = "no trial has checked that this policy keeps its limits; check it with sb3-axiom evaluate"
        if doubt := Trial.from_dict(info["trial"]).doubt() if "trial" in info else untried:
            warnings.warn(doubt, stacklevel=3)
    return {**info, "hyperparameters": _without_paths(info["hyperparameters"])}


def _without_paths(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_paths(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_paths(item) for item in value]
    # A Windows path takes both kinds of separator.
    return PureWindowsPath(value).name if isinstance(value, str) and PureWindowsPath(value).root else value


class _CopyDetached(TorchFunctionMode):
    """Lets ``deepcopy`` take tensors that have a history, such as those that SB3's distributions keep."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].detach().to("cpu", copy=True) if func is th.Tensor.__deepcopy__ else func(*args, **kwargs or {})


def frozen_policy(model: BaseAlgorithm) -> Any:
    """A copy of the policy, on the CPU and in eval mode, so that export cannot touch the model."""
    policy = uncompiled(model.policy)
    values = [value for module in policy.modules() for value in vars(module).values()]
    left_out = {id(value): None for value in values if isinstance(value, th.optim.Optimizer)}
    with view_of(model).at_rest(), _CopyDetached():
        policy = copy.deepcopy(policy, left_out)
    return policy.cpu().eval().requires_grad_(False)
