"""What a model that SB3 or sb3-contrib saved has for one of our classes."""

from collections.abc import Collection, Sequence
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer

from sb3_axiom.learner import files
from sb3_axiom.learner.phases import Phase
from sb3_axiom.policies import AxiomPolicy
from sb3_axiom.policies.sac import SDE_KEYS, SACPolicy

#: For each of our classes: the package of the stock policy, and its names for the networks of our phases.
_COUNTERPARTS: dict[str, tuple[str | None, dict[str, str]]] = {
    "AxiomDQN": ("stable_baselines3.dqn", {"critic": "q_net"}),
    "AxiomQRDQN": ("sb3_contrib.qrdqn", {"critic": "quantile_net"}),
    "AxiomTD3": ("stable_baselines3.td3", {"critic": "critic", "actor": "actor"}),
    "AxiomDDPG": ("stable_baselines3.td3", {"critic": "critic", "actor": "actor"}),
    "AxiomSAC": ("stable_baselines3.sac", {"critic": "critic", "actor": "actor"}),
}


class StockFile:
    """:param family: The class of ours that is to take it."""

    def __init__(self, path: Any, family: str) -> None:
        if header := files.read_header(path):
            raise ValueError(f"{path} was saved by sb3-axiom; open it with {header['family']}.load")
        self.data, self._parameters, self._variables = files.read_zip(path, device="cpu")
        self.policy_class = self.data["policy_class"]
        package, self._networks = _COUNTERPARTS.get(family, (None, {}))
        if not self.policy_class.__module__.startswith(f"{package}."):
            found = f"{self.policy_class.__module__}.{self.policy_class.__name__}"
            raise ValueError(f"{path} holds a {found}, which is not the policy of {family}'s counterpart in SB3")
        if self.data.get("policy_delay", 1) != 1 and family == "AxiomDDPG":
            raise ValueError(f"{path} holds a TD3 model; use AxiomTD3.from_sb3")

    def arguments(self, names: Collection[str]) -> dict[str, Any]:
        saved = {name: self.data[name] for name in names if name in self.data}
        if saved["replay_buffer_class"] in (ReplayBuffer, DictReplayBuffer, NStepReplayBuffer):
            kept = {key: x for key, x in saved["replay_buffer_kwargs"].items() if key == "handle_timeout_termination"}
            saved |= {"replay_buffer_class": None, "replay_buffer_kwargs": kept}
        if "action_noise" in saved:
            saved["action_noise"] = getattr(saved["action_noise"], "base_noise", saved["action_noise"])
        if "use_sde" in saved and not saved["use_sde"]:
            # SB3 keeps settings that lie idle, and puts its own number in the place of "auto".
            saved["policy_kwargs"] = {key: x for key, x in saved["policy_kwargs"].items() if key not in SDE_KEYS}
            idle = [
                "sde_sample_freq",
                "use_sde_at_warmup",
                *["target_entropy"] * ("ent_coef_tensor" in self._variables),
            ]
            saved = {name: value for name, value in saved.items() if name not in idle}
        return saved

    def check_spaces(self, policy: AxiomPolicy) -> None:
        # SB3 saves images with their channels first, which is also how our features extractors see them.
        saved, actions, inputs = self.data["observation_space"], self.data["action_space"], policy.preprocessor
        if saved not in (inputs.space, policy.observation_space) or actions != policy.action_space:
            raise ValueError(
                f"the saved model has the spaces {saved} and {actions}, and the env has {policy.observation_space} and "
                f"{policy.action_space}"
            )
        if isinstance(saved, spaces.Dict) and list(saved.spaces) != list(inputs.parts):
            raise ValueError(
                f"the saved model's inputs are {list(saved.spaces)}, in that order, and here they would be "
                f"{list(inputs.parts)}"
            )

    def fill(self, policy: AxiomPolicy, phases: Sequence[Phase]) -> None:
        """Give the phases' networks, targets and optimisers their saved state."""
        for phase in (phase for phase in phases if phase.name in self._networks):
            name = self._networks[phase.name]
            for network, prefix in ((phase.network, f"{name}."), (phase.target, f"{name}_target.")):
                if network is not None:  # The layers come in the same order, under other names.
                    weights = [value for key, value in self._parameters["policy"].items() if key.startswith(prefix)]
                    network.load_state_dict(dict(zip(network.state_dict(), weights, strict=True)))
            self._fill_optimizer(
                phase.optimizer, f"{name}.optimizer" if "actor" in self._networks else "policy.optimizer"
            )
        if isinstance(policy, SACPolicy) and "log_ent_coef" in self._variables:
            policy.log_ent_coef.data.copy_(self._variables["log_ent_coef"])
            policy.first_ent_coef.fill_(float(self.data["ent_coef"].partition("_")[2] or 1))
            self._fill_optimizer(policy.ent_coef_optimizer, "ent_coef_optimizer")

    def _fill_optimizer(self, optimizer: th.optim.Optimizer, name: str) -> None:
        state = self._parameters[name]["state"]
        optimizer.load_state_dict({"state": state, "param_groups": optimizer.state_dict()["param_groups"]})
