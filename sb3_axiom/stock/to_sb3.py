"""One of our models as SB3's own."""

import copy
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecEnv

from sb3_axiom.checks import keyword_defaults
from sb3_axiom.learner.offline import absent_env
from sb3_axiom.learner.progress import FallingRate
from sb3_axiom.networks.extractors import GridExtractor
from sb3_axiom.networks.preprocessing import LEAF_KEY
from sb3_axiom.policies.sac import SDE_KEYS
from sb3_axiom.spaces import MASK_KEY
from sb3_axiom.stock.from_sb3 import COUNTERPARTS, COUNTERS, networks_of, optimizer_name

#: What changes the network or how it acts, with the value at which it does not.
_SWITCHES: dict[str, Any] = {
    **dict.fromkeys(["dueling", "noisy", "layer_norm", "shared_components", "residual"], False),
    **{"dropout": 0, "risk": 1, "value_gain": 1, "scalar_keys": []},
}
_SHARED_KEYS = ("net_arch", "activation_fn", "features_extractor_kwargs", "normalize_images", "optimizer_class")
_FAMILY_KEYS = ("n_quantiles", "n_critics", "share_features_extractor")


def _obstacle(model: Any) -> str | None:
    policy = model.policy
    for leaf in policy.observation_codec.sets:
        return f"the set of rows {leaf.name!r}"
    for name, off in _SWITCHES.items():
        if (value := getattr(policy, name, off)) != off:
            return f"{name}={value!r}"
    for name in ("support", "budget", "constraints", "observation_stages", "memory", "max_change"):
        if name in model.defaults() and getattr(model, name) is not None and getattr(model, name) is not False:
            return f"{name}={getattr(model, name)!r}"
    if policy.head_arch:
        return f"head_arch={policy.head_arch}"
    if policy.preprocessor.has_statistics:
        return "normalize_obs=True"
    if policy.action_codec.is_whole.any():
        return f"actions that are rounded to the whole numbers of {model.action_space}"
    if any(isinstance(x, GridExtractor) and x.is_padded for x in policy.modules()):
        return "a padded convolution, which policy_kwargs=dict(plain=True) leaves out"
    if policy.observation_codec.mask is not None:
        return f"an {MASK_KEY}"
    is_stock = isinstance(model.action_space, spaces.Discrete | spaces.Box) and not policy.action_codec.starts.any()
    if not is_stock or any(leaf.low.any() for leaf in policy.observation_codec.inputs if leaf.kind == "discrete"):
        return f"the spaces {model.observation_space} and {model.action_space}"
    return None


def _blank(model: Any, cls: Any) -> Any:
    """A stock model with the same settings."""
    policy, env = model.policy, model.env
    names = keyword_defaults(cls, last=cls).keys() & model.defaults().keys()
    arguments = {name: getattr(model, name) for name in names} | {
        "seed": None
    }  # It would seed the caller's generators.
    if "action_noise" in arguments and not isinstance(model.action_noise, ActionNoise):
        arguments["action_noise"] = None
    if model.learning_starts == "auto":
        del arguments["learning_starts"]
    if isinstance(model.learning_rate, FallingRate):
        arguments["learning_rate"] = model.learning_rate.end
    if arguments.get("max_grad_norm", 0) is None and cls.__name__ == "DQN":
        arguments["max_grad_norm"] = float("inf")
    has_own = {name for name in _FAMILY_KEYS if name in policy.keywords()}
    has_own |= {*SDE_KEYS} if getattr(policy, "use_sde", False) else set()
    options = {name: getattr(policy, name) for name in (*_SHARED_KEYS, *has_own, "optimizer_kwargs")}
    extractor: type[BaseFeaturesExtractor] = policy.features_extractor_class
    options |= {} if extractor.__module__.startswith("sb3_axiom.") else {"features_extractor_class": extractor}
    name = (
        "MultiInputPolicy"
        if policy.observation_codec.is_dict
        else "CnnPolicy"
        if policy.is_convolutional
        else "MlpPolicy"
    )
    given: VecEnv = env or absent_env(model.observation_space, model.action_space)
    stock = cls(name, given, **arguments | {"policy_kwargs": copy.copy(options)})
    stock.env, stock.seed = stock.env if env else None, model.seed
    return stock


@th.no_grad()
def to_stock(model: Any) -> Any:
    family = model._family
    if obstacle := f"a class like {family}" if family not in COUNTERPARTS else _obstacle(model):
        raise ValueError(f"SB3 has no model with {obstacle}; export_onnx and save_safetensors take any of ours")
    stock = _blank(model, COUNTERPARTS[family].stock_class())
    # SB3's values are in reward units. Its optimisers are copied too, unless that changes their scale.
    factor, policy = model.policy.reward_scale.factor, model.policy
    weights = copy.deepcopy(policy.state_dict())
    try:
        policy.rescale_values(1 / factor)
        for phase, network, name in networks_of(family, model._phases()):
            theirs = stock.policy.get_submodule(name)
            ours = [x for key, x in network.state_dict().items() if not LEAF_KEY.search(key)]
            if [x.shape for x in ours] != [x.shape for x in theirs.state_dict().values()]:
                raise ValueError(
                    f"SB3 has no model with this features extractor, {policy.features_extractor_class.__name__} on "
                    f"{model.observation_space}; give policy_kwargs a features_extractor_class that SB3 can use too"
                )
            theirs.load_state_dict(dict(zip(theirs.state_dict(), ours, strict=True)))
            if network is phase.network and factor == 1:
                _copy_state(phase.optimizer, stock, optimizer_name(family, name))
        if getattr(stock, "log_ent_coef", None) is not None:
            stock.log_ent_coef.copy_(policy.log_ent_coef)
            _copy_state(policy.ent_coef_optimizer, stock, "ent_coef_optimizer")
        elif hasattr(stock, "ent_coef_tensor"):
            stock.ent_coef_tensor.copy_(policy.fixed_ent_coef)
    finally:
        policy.load_state_dict(weights)
    for name in COUNTERS:
        setattr(stock, name, getattr(model, name))
    return stock


def _copy_state(optimizer: th.optim.Optimizer, stock: Any, name: str) -> None:
    state = {"state": copy.deepcopy(optimizer.state_dict()["state"])}
    stock.set_parameters({name: stock.get_parameters()[name] | state}, exact_match=False, device=stock.device)
