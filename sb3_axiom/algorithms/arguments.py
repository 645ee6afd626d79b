"""What the algorithms' arguments may be, alone and together."""

import math
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from sb3_axiom.checks import (
    check_flag,
    check_integer,
    check_names,
    check_number,
    check_option,
    check_widths,
    keyword_defaults,
)
from sb3_axiom.policies import ActorCriticPolicy, AxiomPolicy
from sb3_axiom.replay import AxiomReplayBuffer
from sb3_axiom.replay.storage import MAX_CAPACITY

Check = Callable[[str, Any], None]

_count, _positive_count = partial(check_integer, low=0), partial(check_integer, low=1)
_share, _positive_share = partial(check_number, high=1), partial(check_number, high=1, above=True)
_size, _positive_size = partial(check_number, high=1e30), partial(check_number, high=1e30, above=True)


def _unless(allowed: Callable[[Any], bool], check: Check) -> Check:
    return lambda name, value: None if allowed(value) else check(name, value)


def _optional(check: Check) -> Check:
    return _unless(lambda value: value is None, check)


def _instance_of(kind: Any, wanted: str) -> Check:
    def check(name: str, value: Any) -> None:
        if not isinstance(value, kind):
            raise ValueError(f"{name} must be {wanted}, not {value!r}")

    return check


def _subclass_of(base: type) -> Check:
    def check(name: str, value: Any) -> None:
        if not (isinstance(value, type) and issubclass(value, base)):
            raise ValueError(
                f"{name} must be a subclass of {base.__name__} (the class, not an instance), not {value!r}"
            )

    return check


def _check_train_freq(name: str, value: Any) -> None:
    count, unit = value if isinstance(value, tuple | list) and len(value) == 2 else (value, "step")
    check_integer(name, count, 1)
    check_option(f"the unit of {name}", getattr(unit, "value", unit), ("step", "episode"))


def _check_buffer_size(name: str, value: Any) -> None:
    check_integer(name, value, 1)
    if value > MAX_CAPACITY:
        raise MemoryError(f"{name}={value:,} needs over {value * 40 / 1e9:,.0f} GB; the limit is {MAX_CAPACITY:,}")


def _is_auto(value: Any) -> bool:
    return isinstance(value, str) and value == "auto"


_mapping = _optional(_instance_of(Mapping, "a dict"))
_list = _optional(_instance_of(list | tuple, "a list"))


def _table(groups: dict[str, Check]) -> dict[str, Check]:
    return {name: check for names, check in groups.items() for name in names.split()}


CHECKS = _table(
    {
        "per double dueling noisy trap_aware normalize_obs mixed_precision optimize_memory_usage": check_flag,
        "learning_starts pretrain_steps": _count,
        "batch_size n_steps target_update_interval policy_delay stats_window_size": _positive_count,
        "per_beta_steps": _optional(_positive_count),
        "seed": _optional(_count),
        "buffer_size": _check_buffer_size,
        "gradient_steps": partial(check_integer, low=-1),
        "train_freq": _check_train_freq,
        "learning_rate": _unless(callable, _size),
        "gamma per_alpha per_beta demo_fraction": _share,
        "exploration_fraction exploration_initial_eps exploration_final_eps": _share,
        "tau risk": _positive_share,
        "demo_priority_bonus trap_penalty margin margin_weight bc_weight target_policy_noise target_noise_clip": _size,
        "per_eps kappa parameter_noise": _positive_size,
        "max_grad_norm max_grad_value": _optional(partial(check_number, high=math.inf, above=True)),
        "reward_scale": _unless(_is_auto, _positive_size),
        "action_noise": _optional(_unless(_is_auto, _instance_of(ActionNoise, 'an SB3 ActionNoise, "auto" or None'))),
        "td_loss": partial(check_option, options=(None, "huber", "mse")),
        "engine": partial(check_option, options=("auto", "fused", "torch")),
        "replay_buffer_class": _optional(_subclass_of(ReplayBuffer)),
        "replay_buffer_kwargs policy_kwargs": _mapping,
        "priority_rules info_keys": _list,
    }
)

POLICY_CHECKS = _table(
    {
        "layer_norm normalize_images shared_components share_features_extractor": check_flag,
        "n_critics": _positive_count,
        "n_quantiles": _optional(_positive_count),
        "head_arch": _optional(check_widths),
        "dropout": partial(check_number, high=0.99),
        "sigma_init": _size,
        "activation_fn": _subclass_of(th.nn.Module),
        "optimizer_class": _unless(callable, _subclass_of(th.optim.Optimizer)),
        "features_extractor_class": _subclass_of(BaseFeaturesExtractor),
        "features_extractor_kwargs optimizer_kwargs": _mapping,
        "scalar_keys": _unless(lambda value: isinstance(value, str), _list),
    }
)

#: Arguments that do nothing unless the first is on.
DEPENDENTS = {
    "per": [
        "per_alpha",
        "per_beta",
        "per_beta_steps",
        "per_eps",
        "demo_priority_bonus",
        "trap_aware",
        "priority_rules",
    ],
    "demos": ["demo_fraction", "demo_priority_bonus", "pretrain_steps", "margin", "margin_weight", "bc_weight"],
    "priority_rules": ["info_keys"],
}
#: Arguments that only our own buffer can serve, and their values when off.
NEED_OUR_BUFFER = {"per": False, "n_steps": 1, "demos": None, "traps": None, "trap_penalty": 0}

#: Our arguments that the policy and the buffer are built from. The others may be assigned on a live model.
BUILT_IN = (
    "dueling", "noisy", "normalize_obs", "per", "per_alpha", "per_eps", "demos", "demo_fraction", "demo_priority_bonus",
    "traps", "trap_aware", "priority_rules", "info_keys",
)  # fmt: skip


def differs(value: Any, default: Any) -> bool:
    return value is not default and not (isinstance(value, int | float | str | tuple | list) and value == default)


def check_arguments(values: Mapping[str, Any], defaults: Mapping[str, Any], given: Collection[str]) -> None:
    """Refuse a value out of range, and arguments that contradict each other.

    :param given: The arguments that have just been set, and so must have an effect.
    """
    for name in values.keys() & CHECKS.keys():
        CHECKS[name](name, values[name])
    for switch, dependents in DEPENDENTS.items():
        is_on = values[switch] is not None if switch == "demos" else values[switch]
        for name in dependents:
            must_act = name in given or name in ("trap_aware", "priority_rules")
            if not is_on and must_act and values.get(name) and differs(values[name], defaults[name]):
                fix = "per=True" if switch == "per" else switch
                raise ValueError(f"{name}={values[name]!r} needs {switch}; give {fix}, or leave {name} out")
    buffer_class, buffer_kwargs = values["replay_buffer_class"], values["replay_buffer_kwargs"] or {}
    if buffer_class in (None, AxiomReplayBuffer):
        check_names("replay_buffer_kwargs, with our buffer,", buffer_kwargs, ["handle_timeout_termination"])
    elif not issubclass(buffer_class, AxiomReplayBuffer):
        for name, off in NEED_OUR_BUFFER.items():
            if differs(values[name], off):
                raise ValueError(
                    f"{name} needs our own replay buffer, not {buffer_class.__name__}; give {name}={off}, or leave "
                    "replay_buffer_class out"
                )


def check_policy_kwargs(policy_class: type[AxiomPolicy], policy_kwargs: Mapping[str, Any], noisy: bool) -> None:
    known = keyword_defaults(policy_class, last=AxiomPolicy).keys() - set(policy_class.SET_BY_ALGORITHM)
    if misplaced := policy_kwargs.keys() & set(policy_class.SET_BY_ALGORITHM):
        raise TypeError(f"{misplaced.pop()} is an argument of the algorithm, not a key of policy_kwargs")
    check_names("policy_kwargs", policy_kwargs, known)
    for name in policy_kwargs.keys() & POLICY_CHECKS.keys():
        POLICY_CHECKS[name](f"policy_kwargs[{name!r}]", policy_kwargs[name])
    arch = policy_kwargs.get("net_arch")
    if isinstance(arch, dict) and issubclass(policy_class, ActorCriticPolicy):
        if set(arch) != {"pi", "qf"}:
            raise ValueError(f"as a dict, net_arch must have the keys 'pi' and 'qf', not {list(arch)}")
        for key, widths in arch.items():
            check_widths(f"net_arch[{key!r}]", widths)
    elif arch is not None:
        check_widths("net_arch", arch)
    if "sigma_init" in policy_kwargs and not noisy:
        raise ValueError("policy_kwargs['sigma_init'] needs noisy layers; give noisy=True, or leave sigma_init out")
    if "lr" in (policy_kwargs.get("optimizer_kwargs") or {}):
        raise ValueError("optimizer_kwargs takes no 'lr'; give learning_rate to the algorithm")


def passed_on(local_variables: Mapping[str, Any], keep: Collection[str] = ()) -> dict[str, Any]:
    """A constructor's arguments, from its ``locals()``, so that none can be dropped on the way to the base class.

    :param keep: Those that the constructor has dealt with itself.
    """
    named = {name: x for name, x in local_variables.items() if name not in ("self", "kwargs", "__class__", *keep)}
    return named | local_variables["kwargs"]
