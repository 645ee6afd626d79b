"""What a model that SB3 or sb3-contrib saved has for one of our classes."""

import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from importlib import import_module
from typing import Any, NamedTuple

import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from torch import nn

from sb3_axiom.checks import check_names
from sb3_axiom.envs.vec import same_space
from sb3_axiom.learner import files, saving
from sb3_axiom.learner.phases import Phase
from sb3_axiom.policies import AxiomPolicy
from sb3_axiom.policies.sac import SDE_KEYS, SACPolicy
from sb3_axiom.stock.defaults import sb3_arguments
from sb3_axiom.stock.old_zips import attributes

COUNTERS = ("num_timesteps", "_episode_num", "_n_updates", "exploration_rate")


class Counterpart(NamedTuple):
    package: str
    name: str
    #: Its names for the networks of our phases.
    networks: dict[str, str]

    def stock_class(self) -> Any:
        return getattr(import_module(self.package), self.name)


_ACTOR_CRITIC = {"critic": "critic", "actor": "actor"}
COUNTERPARTS = {
    "AxiomDQN": Counterpart("stable_baselines3.dqn", "DQN", {"critic": "q_net"}),
    "AxiomQRDQN": Counterpart("sb3_contrib.qrdqn", "QRDQN", {"critic": "quantile_net"}),
    "AxiomTD3": Counterpart("stable_baselines3.td3", "TD3", _ACTOR_CRITIC),
    "AxiomDDPG": Counterpart("stable_baselines3.ddpg", "DDPG", _ACTOR_CRITIC),
    "AxiomSAC": Counterpart("stable_baselines3.sac", "SAC", _ACTOR_CRITIC),
}


def networks_of(family: str, phases: Sequence[Phase]) -> Iterator[tuple[Phase, nn.Module, str]]:
    """Each network and target, with its name in the stock policy. Its layers come in the same order there."""
    for phase in phases:
        for network, suffix in ((phase.network, ""), (phase.target, "_target")):
            if network is not None and (name := COUNTERPARTS[family].networks.get(phase.name)):
                yield phase, network, name + suffix


def optimizer_name(family: str, network: str) -> str:
    return f"{network}.optimizer" if "actor" in COUNTERPARTS[family].networks else "policy.optimizer"


def from_stock(cls: Any, path: Any, env: Any, custom_objects: dict[str, Any], overrides: dict[str, Any]) -> Any:
    """A model of our class ``cls``, from a zip of its counterpart's."""
    if isinstance(path, BaseAlgorithm):
        raise TypeError("from_sb3 takes a saved model; call its save() first, and give that path")
    check_names(f"{cls.__name__}.from_sb3", overrides, cls.defaults())
    policy_kwargs = overrides.pop("policy_kwargs", None)
    structural = {name: overrides.pop(name) for name in cls._schema.structural if name in overrides}
    file = StockFile(path, cls._family, cls.defaults(), custom_objects | overrides)
    data, saved = file.data, file.arguments()
    if changed := [name for name, value in structural.items() if bool(value) != bool(saved.get(name))]:
        raise ValueError(f"{changed[0]} would change the network, and from_sb3 keeps the saved one")
    if any(data["policy_kwargs"].get(key) != value for key, value in (policy_kwargs or {}).items()):
        raise ValueError("policy_kwargs would change the network, and from_sb3 keeps the saved one")
    arguments = sb3_arguments(cls._family, cls.action_kind == "discrete", file.policy_class, saved | overrides)
    if env is None:
        model = cls.from_spaces(file.policy_class, data["observation_space"], data["action_space"], **arguments)
    else:
        model = cls(file.policy_class, env, **arguments)
        file.check_spaces(model.policy)
    if model.policy.action_codec.is_whole.any():
        warnings.warn(
            f"SB3 gave the env fractions, though {model.action_space} holds whole numbers; this model gives whole "
            "numbers, each less than 1 from SB3's action",
            stacklevel=3,
        )
    file.fill(model.policy, model._phases(), keeps_temperature="ent_coef" not in custom_objects | overrides)
    progress = model._axiom.progress
    model.num_timesteps = progress.lifetime_steps = data["num_timesteps"]
    model._episode_num = progress.lifetime_episodes = data["_episode_num"]
    model._n_updates, model.exploration_rate = data["_n_updates"], data.get("exploration_rate", 0.0)
    saving.take_up(model, overrides)
    return model


class StockFile:
    """
    :param family: The class of ours that is to take it.
    :param names: That one's arguments.
    :param replacements: For saved attributes.
    """

    def __init__(self, path: Any, family: str, names: Collection[str], replacements: Mapping[str, Any]) -> None:
        if header := files.read_header(path):
            raise ValueError(f"{path} was saved by sb3-axiom; open it with {header['family']}.load")
        self._family, self._names = family, names
        _, self._parameters, self._variables = files.read_zip(path, device="cpu", load_data=False)
        with files.open_zip(path) as archive:
            wanted = {*names, *COUNTERS, "observation_space", "action_space", "policy_class"}
            self.data = attributes(archive.read("data"), wanted, replacements)
        self.policy_class = self.data["policy_class"]
        package = COUNTERPARTS[family].package.replace("ddpg", "td3") if family in COUNTERPARTS else None
        if not self.policy_class.__module__.startswith(f"{package}."):
            found = f"{self.policy_class.__module__}.{self.policy_class.__name__}"
            raise ValueError(f"{path} holds a {found}, which is not the policy of {family}'s counterpart in SB3")
        if self.data.get("policy_delay", 1) != 1 and family == "AxiomDDPG":
            raise ValueError(f"{path} holds a TD3 model; use AxiomTD3.from_sb3")

    def arguments(self) -> dict[str, Any]:
        saved = {name: self.data[name] for name in self._names if name in self.data}
        if saved.get("replay_buffer_class") in (None, ReplayBuffer, DictReplayBuffer, NStepReplayBuffer):
            kept = {
                key: x
                for key, x in (saved.get("replay_buffer_kwargs") or {}).items()
                if key == "handle_timeout_termination"
            }
            saved |= {"replay_buffer_class": None, "replay_buffer_kwargs": kept}
        # Since SB3 2.0, goals are always drawn with the batch, from episodes of any length.
        gone = ("online_sampling", "max_episode_length", "env")
        saved["replay_buffer_kwargs"] = {key: x for key, x in saved["replay_buffer_kwargs"].items() if key not in gone}
        if "use_sde" in saved:
            # SB3 keeps settings that lie idle, and puts its own number in the place of "auto".
            idle = ["use_sde", *(() if saved["use_sde"] else (*SDE_KEYS, "sde_sample_freq", "use_sde_at_warmup"))]
            idle += ["target_entropy"] * (not isinstance(saved["ent_coef"], str))
            saved["policy_kwargs"] = {key: x for key, x in saved["policy_kwargs"].items() if key not in idle}
            saved = {name: value for name, value in saved.items() if name not in idle[1:]}
        return saved

    def check_spaces(self, policy: AxiomPolicy) -> None:
        # SB3 saves images with their channels first, which is also how our features extractors see them.
        saved, actions, inputs = self.data["observation_space"], self.data["action_space"], policy.preprocessor
        if (
            not any(same_space(saved, x) for x in (inputs.space, policy.observation_space))
            or actions != policy.action_space
        ):
            raise ValueError(
                f"the saved model has the spaces {saved} and {actions}, and the env has {policy.observation_space} and "
                f"{policy.action_space}"
            )
        if isinstance(saved, spaces.Dict) and list(saved.spaces) != list(inputs.parts):
            raise ValueError(
                f"the saved model's inputs are {list(saved.spaces)}, in that order, and here they would be "
                f"{list(inputs.parts)}"
            )

    def fill(self, policy: AxiomPolicy, phases: Sequence[Phase], keeps_temperature: bool) -> None:
        """Give the phases' networks, targets and optimisers their saved state."""
        for phase, network, name in networks_of(self._family, phases):
            weights = [value for key, value in self._parameters["policy"].items() if key.startswith(f"{name}.")]
            network.load_state_dict(dict(zip(network.state_dict(), weights, strict=True)))
            if network is phase.network:
                self._fill_optimizer(phase.optimizer, optimizer_name(self._family, name))
        if not (isinstance(policy, SACPolicy) and keeps_temperature):
            return
        if "ent_coef_tensor" in self._variables:
            policy.fixed_ent_coef.fill_(float(self._variables["ent_coef_tensor"]))
        elif "log_ent_coef" in self._variables:
            policy.log_ent_coef.data.copy_(self._variables["log_ent_coef"])
            policy.first_ent_coef.fill_(float(self.data["ent_coef"].partition("_")[2] or 1))
            self._fill_optimizer(policy.ent_coef_optimizer, "ent_coef_optimizer")

    def _fill_optimizer(self, optimizer: th.optim.Optimizer, name: str) -> None:
        state = self._parameters[name]["state"]
        optimizer.load_state_dict({"state": state, "param_groups": optimizer.state_dict()["param_groups"]})
