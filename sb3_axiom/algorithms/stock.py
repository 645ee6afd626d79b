"""SB3's own defaults, and SB3's own saved models, for our classes."""

from typing import TYPE_CHECKING, Any, TypeVar

from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.torch_layers import NatureCNN

from sb3_axiom.algorithms import construction, persistence
from sb3_axiom.checks import check_names

if TYPE_CHECKING:
    from sb3_axiom.algorithms.base import AxiomAlgorithm

Model = TypeVar("Model", bound="AxiomAlgorithm")

#: For each of our classes: the package of the stock policy, and its names for the networks that ours has.
_STOCK = {
    "AxiomDQN": ("stable_baselines3.dqn", {"critic": "q_net"}),
    "AxiomQRDQN": ("sb3_contrib.qrdqn", {"critic": "quantile_net"}),
    "AxiomTD3": ("stable_baselines3.td3", {"critic": "critic", "actor": "actor"}),
    "AxiomDDPG": ("stable_baselines3.td3", {"critic": "critic", "actor": "actor"}),
}


def sb3_arguments(cls: type["AxiomAlgorithm"], policy: Any, given: dict[str, Any]) -> dict[str, Any]:
    """The constructor's arguments, with SB3's defaults where none is given."""
    arguments = cls.sb3_defaults | given
    # Noisy layers and demonstrations, which SB3 lacks, bring their own exploration.
    exploration = {name for name in arguments if name.startswith("exploration_")}
    if given.get("noisy") and exploration.isdisjoint(given):
        arguments = {name: value for name, value in arguments.items() if name not in exploration}
    elif given.get("demos") is not None and "exploration_initial_eps" not in given:
        arguments.pop("exploration_initial_eps", None)
    policy_kwargs = dict(arguments.get("policy_kwargs") or {})
    name, _ = construction.resolve_policy(policy, cls.default_policy)
    is_cnn = policy_kwargs.get("features_extractor_class", NatureCNN if name == "CnnPolicy" else None) is NatureCNN
    if policy_kwargs.get("net_arch") is None:
        is_discrete = cls.action_kind == "discrete"
        policy_kwargs["net_arch"] = (
            ([] if is_cnn else [64, 64]) if is_discrete else ([256, 256] if is_cnn else [400, 300])
        )
    if persistence.family_of(cls) == "AxiomQRDQN" and "optimizer_class" not in policy_kwargs:
        policy_kwargs.setdefault("optimizer_kwargs", {"eps": 0.01 / arguments["batch_size"]})
    return arguments | {"policy_kwargs": policy_kwargs}


def from_sb3(cls: type[Model], path: Any, env: Any, overrides: dict[str, Any]) -> Model:
    check_names(f"{cls.__name__}.from_sb3", overrides, cls.defaults())
    if structural := [name for name in persistence.STRUCTURAL if overrides.get(name)]:
        raise ValueError(f"{structural[0]} would change the network, and from_sb3 keeps the saved one")
    overrides = {name: value for name, value in overrides.items() if name not in persistence.STRUCTURAL}
    if header := persistence.read_header(path):
        raise ValueError(f"{path} was saved by sb3-axiom; open it with {header['family']}.load")
    data, parameters = persistence.read_zip(path, device="cpu")
    package, networks = _STOCK.get(persistence.family_of(cls), (None, {}))
    if not data["policy_class"].__module__.startswith(f"{package}."):
        found = f"{data['policy_class'].__module__}.{data['policy_class'].__name__}"
        raise ValueError(f"{path} holds a {found}, which is not the policy of {cls.__name__}'s counterpart in SB3")
    if data.get("policy_delay", 1) != 1 and "policy_delay" not in cls.defaults():
        raise ValueError(f"{path} holds a TD3 model; use AxiomTD3.from_sb3")

    saved = {name: data[name] for name in cls.defaults() if name in data}
    if saved["replay_buffer_class"] in (ReplayBuffer, DictReplayBuffer, NStepReplayBuffer):
        kept = {key: x for key, x in saved["replay_buffer_kwargs"].items() if key == "handle_timeout_termination"}
        saved |= {"replay_buffer_class": None, "replay_buffer_kwargs": kept}
    saved["action_noise"] = getattr(saved.get("action_noise"), "base_noise", saved.get("action_noise"))
    arguments = sb3_arguments(
        cls, data["policy_class"], {k: x for k, x in saved.items() if k in cls.defaults()} | overrides
    )
    if env is None:
        model = cls.from_spaces(data["policy_class"], data["observation_space"], data["action_space"], **arguments)
    else:
        model = cls(data["policy_class"], env, **arguments)
        _check_same_spaces(model, data)

    for role, name in networks.items():
        online, target, optimizer = model.policy.trained[role]
        for network, prefix in ((online, f"{name}."), (target, f"{name}_target.")):
            # The layers come in the same order, under other names.
            weights = [value for key, value in parameters["policy"].items() if key.startswith(prefix)]
            network.load_state_dict(dict(zip(network.state_dict(), weights, strict=True)))
        state = parameters[f"{name}.optimizer" if "actor" in networks else "policy.optimizer"]["state"]
        optimizer.load_state_dict({"state": state, "param_groups": optimizer.state_dict()["param_groups"]})
    model.num_timesteps = model._lifetime_steps = data["num_timesteps"]
    model._episode_num = model._lifetime_episodes = data["_episode_num"]
    model._n_updates, model.exploration_rate = data["_n_updates"], data.get("exploration_rate", 0.0)
    model._is_fine_tuning = model._keeps_final_exploration = model._n_updates > 0
    return model


def _check_same_spaces(model: "AxiomAlgorithm", data: dict[str, Any]) -> None:
    # SB3 saves images with their channels first, which is also how our features extractors see them.
    saved, ours = data["observation_space"], model.policy.preprocessor.space
    if saved not in (ours, model.observation_space) or data["action_space"] != model.action_space:
        raise ValueError(
            f"the saved model has the spaces {saved} and {data['action_space']}, and the env has "
            f"{model.observation_space} and {model.action_space}"
        )
    if hasattr(saved, "spaces") and list(saved.spaces) != list(model.policy.preprocessor.parts):
        raise ValueError(
            f"the saved model's inputs are {list(saved.spaces)}, in that order, and here they would be "
            f"{list(model.policy.preprocessor.parts)}"
        )
