"""SB3's own defaults and policy classes, for our algorithms."""

import warnings
from collections.abc import Mapping
from typing import Any

from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import NatureCNN

from sb3_axiom.policies.base import EXTRACTORS

_OFF = {"per": False, "normalize_obs": False, "reward_scale": 1.0, "gamma": 0.99, "n_steps": 1}
_CHOICES = {"double": False, "dueling": False, "noisy": False}
_Q_LEARNING = _OFF | _CHOICES | {
    "buffer_size": 1_000_000,
    "learning_starts": 100,
    "batch_size": 32,
    "tau": 1.0,
    "train_freq": 4,
    "target_update_interval": 10_000,
    "exploration_initial_eps": 1.0,
}  # fmt: skip
_ACTOR_CRITIC = _OFF | {
    "learning_rate": 1e-3,
    "buffer_size": 1_000_000,
    "learning_starts": 100,
    "batch_size": 256,
    "tau": 0.005,
    "train_freq": 1,
    "gradient_steps": 1,
    "action_noise": None,
    "pessimism": 1.0,
}
_BY_FAMILY: dict[str, dict[str, Any]] = {
    "AxiomDQN": _Q_LEARNING
    | {"learning_rate": 1e-4, "exploration_fraction": 0.1, "exploration_final_eps": 0.05, "td_loss": "huber"},
    "AxiomQRDQN": _Q_LEARNING
    | {
        "learning_rate": 5e-5,
        "exploration_fraction": 0.005,
        "exploration_final_eps": 0.01,
        "max_grad_norm": None,
        "kappa": 1.0,
    },
    "AxiomTD3": _ACTOR_CRITIC | {"preactivation_penalty": 0.0, "policy_delay": 2},
    "AxiomDDPG": _ACTOR_CRITIC | {"preactivation_penalty": 0.0},
    "AxiomSAC": _ACTOR_CRITIC
    | {"learning_rate": 3e-4, "ent_coef": "auto", "target_entropy": "auto", "policy_delay": 1, "actor_pessimism": 1.0},
    "AxiomHybrid": _ACTOR_CRITIC | _CHOICES,
}
#: With ``risk``, in place of sb3-contrib's Huber threshold of 1, which narrows the learned distribution.
_KAPPA_FOR_RISK = 0.01


def sb3_defaults(family: str) -> dict[str, Any]:
    """SB3's value for each argument whose default is another here. Our additions are off."""
    return dict(_BY_FAMILY.get(family, _OFF))


def policy_name(policy: Any) -> Any:
    """One of SB3's own policy classes stands for the name that it has there. Anything else is returned as it is."""
    is_stock = isinstance(policy, type) and policy.__module__.startswith(("stable_baselines3.", "sb3_contrib."))
    if is_stock and issubclass(policy, BasePolicy):
        return policy.__name__ if policy.__name__ in EXTRACTORS else "MlpPolicy"
    return policy


def sb3_arguments(family: str, is_discrete: bool, policy: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """A constructor's arguments, with SB3's defaults where none is given."""
    for_risk = {"kappa": _KAPPA_FOR_RISK} if given.get("risk", 1) != 1 else {}
    arguments = {**sb3_defaults(family), **for_risk, **given}
    # Noisy layers and demonstrations, which SB3 lacks, bring their own exploration.
    exploration = {name for name in sb3_defaults(family) if name.startswith("exploration_")}
    if given.get("noisy") and exploration.isdisjoint(given):
        arguments |= {"exploration_initial_eps": 0.0, "exploration_final_eps": 0.0} if exploration else {}
    elif given.get("demos") is not None and "exploration_initial_eps" not in given:
        arguments |= {"exploration_initial_eps": arguments["exploration_final_eps"]} if exploration else {}
    policy_kwargs = {"plain": True, **(arguments.get("policy_kwargs") or {})}
    if family == "AxiomSAC" and policy_kwargs.get("use_sde") == arguments.get("use_sde", False):
        del policy_kwargs["use_sde"]  # SB3 writes it into the caller's own dict.
    if isinstance(arch := policy_kwargs.get("net_arch"), dict) and {"pi", "qf", "vf"} <= arch.keys():
        warnings.warn(
            "net_arch['vf'] has no effect, as in SB3: there is no network for the state's value", stacklevel=3
        )
        policy_kwargs["net_arch"] = {key: widths for key, widths in arch.items() if key != "vf"}
    usual = NatureCNN if policy_name(policy) == "CnnPolicy" else None
    is_cnn = policy_kwargs.get("features_extractor_class", usual) is NatureCNN
    if policy_kwargs.get("net_arch") is None:
        for_parameters = [256, 256] if is_cnn or family == "AxiomSAC" else [400, 300]
        policy_kwargs["net_arch"] = ([] if is_cnn else [64, 64]) if is_discrete else for_parameters
    if family == "AxiomQRDQN" and "optimizer_class" not in policy_kwargs:
        policy_kwargs.setdefault("optimizer_kwargs", {"eps": 0.01 / arguments["batch_size"]})
    return arguments | {"policy_kwargs": policy_kwargs}
