"""Checking ``policy_kwargs``, before there is an env to build the policy for."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch as th
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_axiom import checks
from sb3_axiom.policies.base import AxiomPolicy


def _is_factory(value: Any) -> bool:
    """Whether it is a function or a ``partial``, which may stand for a class."""
    return (
        callable(value)
        and not isinstance(value, type | nn.Module)
        and getattr(value, "__module__", "").partition(".")[0] != "torch"
    )


_CHECKS: dict[str, checks.Check] = {
    **dict.fromkeys(
        ["layer_norm", "normalize_images", "shared_components", "share_features_extractor", "residual", "use_expln"],
        checks.check_flag,
    ),
    "plain": checks.check_flag,
    **dict.fromkeys(["features_extractor_kwargs", "optimizer_kwargs"], checks.mapping),
    "n_critics": checks.positive_count,
    "n_quantiles": checks.optional(checks.positive_count),
    **dict.fromkeys(["head_arch", "row_arch"], checks.optional(checks.check_widths)),
    "dropout": partial(checks.check_number, high=0.99),
    **dict.fromkeys(["sigma_init", "clip_mean"], checks.size),
    "log_std_init": partial(checks.check_number, low=-80, high=80),
    "value_gain": checks.positive_size,
    "activation_fn": checks.unless(_is_factory, checks.subclass_of(nn.Module)),
    "optimizer_class": checks.unless(callable, checks.subclass_of(th.optim.Optimizer)),
    "features_extractor_class": checks.unless(_is_factory, checks.subclass_of(BaseFeaturesExtractor)),
    "scalar_keys": checks.unless(lambda value: isinstance(value, str), checks.listing),
}


def check_policy_kwargs(cls: type[AxiomPolicy], given: Mapping[str, Any], is_noisy: bool) -> None:
    known = cls.own_keywords()
    for name in (given.keys() - known) & {*cls.SET_BY_ALGORITHM, "budget", "constraints", "support"}:
        raise TypeError(f"{name} is an argument of the algorithm, not a key of policy_kwargs")
    checks.check_names("policy_kwargs", given, known)
    for name in given.keys() & _CHECKS.keys():
        _CHECKS[name](f"policy_kwargs[{name!r}]", given[name])
    if given.get("net_arch") is not None:
        cls.check_net_arch(given["net_arch"])
    if "sigma_init" in given and not is_noisy:
        raise ValueError(
            "policy_kwargs['sigma_init'] needs noisy layers; leave it out, or give noisy=True to a class that has it"
        )
    if "lr" in (given.get("optimizer_kwargs") or {}):
        raise ValueError("optimizer_kwargs takes no 'lr'; give learning_rate to the algorithm")
