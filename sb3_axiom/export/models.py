"""What export needs to know of a model, whether it is ours or SB3's own."""

import copy
from pathlib import PureWindowsPath
from typing import Any

import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.utils import FloatSchedule
from torch.overrides import TorchFunctionMode

from sb3_axiom.algorithms.base import AxiomAlgorithm
from sb3_axiom.algorithms.summary import library_versions, plain
from sb3_axiom.checks import keyword_defaults
from sb3_axiom.envs.normalization import Statistics, statistics_of
from sb3_axiom.envs.pipeline import Pipeline, describe_pipeline
from sb3_axiom.spaces.description import describe

#: Arguments that belong to the machine that trained a model.
LOCAL = ("tensorboard_log", "device", "verbose")


def check_model(caller: str, model: Any) -> None:
    if not isinstance(model, BaseAlgorithm):
        raise TypeError(
            f"{caller} takes a model, not a {type(model).__name__}; load a saved one first, or run: sb3-axiom export PATH"
        )


def pipeline_of(model: BaseAlgorithm) -> Pipeline | None:
    """The wrappers of the model's env, or those that were saved with it. SB3's own ``save`` keeps none."""
    if model.env is None or isinstance(model, AxiomAlgorithm):
        return getattr(model, "env_pipeline", None)
    return describe_pipeline(model.env)


def saved_statistics(model: BaseAlgorithm) -> Statistics | None:
    """The statistics of the env's ``VecNormalize``, or those that were saved with the model."""
    normalizer = model.get_vec_normalize_env()
    return getattr(model, "_saved_statistics", None) if normalizer is None else statistics_of(normalizer)


def model_info(model: BaseAlgorithm) -> dict[str, Any]:
    """``model.info()``, for SB3's own models too, with no path of this machine."""
    info = model.info() if isinstance(model, AxiomAlgorithm) else _stock_info(model)
    return {**info, "hyperparameters": _without_paths(info["hyperparameters"])}


def _stock_info(model: BaseAlgorithm) -> dict[str, Any]:
    names = [name for name in keyword_defaults(type(model), last=BaseAlgorithm) if name not in LOCAL]
    info = {
        "algorithm": type(model).__name__,
        "policy": model.policy_class.__name__,
        "hyperparameters": {name: _constant(getattr(model, name)) for name in names if hasattr(model, name)},
        "observation_space": describe(model.observation_space),
        "action_space": describe(model.action_space, "action"),
        "n_parameters": sum(each.numel() for name, each in model.policy.named_parameters() if "_target." not in name),
        "steps": model.num_timesteps,
        "episodes": model._episode_num if isinstance(model, OffPolicyAlgorithm) else None,  # The others do not count.
        "updates": model._n_updates,
        "versions": library_versions(),
    }
    return plain(info)


def _constant(value: Any) -> Any:
    """The number that SB3 has made a schedule of, or else the value as it is."""
    return getattr(value.value_schedule, "val", value) if isinstance(value, FloatSchedule) else value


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
    policy = getattr(model.policy, "_orig_mod", model.policy)  # Under torch.compile.
    values = [value for module in policy.modules() for value in vars(module).values()]
    left_out = {id(value): None for value in values if isinstance(value, th.optim.Optimizer)}
    with _CopyDetached():
        policy = copy.deepcopy(policy, left_out)
    return policy.cpu().eval().requires_grad_(False)
