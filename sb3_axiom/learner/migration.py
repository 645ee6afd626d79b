"""Earlier versions of the model, checkpoint and safetensors formats. ``policies/old_keys.py`` has their weights' names.

Version 1 stored private attributes in place of a state.
"""

from typing import Any

import torch as th

from sb3_axiom.policies.base import EXTRACTORS
from sb3_axiom.policies.q_policy import QPolicy, QuantilePolicy, gets_default_network

_PROGRESS = {
    "_lifetime_steps": "lifetime_steps",
    "_lifetime_episodes": "lifetime_episodes",
    "_schedule_steps": "rate_end",
    "_anneal_steps": "beta_end",
    "_warmup_start": "warmup_start",
    "_steps_at_last_sync": "last_target_move",
    "_n_offline_updates": "offline_updates",
    "_is_fine_tuning": "is_fine_tuning",
    "_keeps_final_exploration": "keeps_final_exploration",
    "_is_pretrained": "is_pretrained",
    "_had_demos": "had_demos",
    "_scaling_is_due": "scaling_is_due",
}

#: By family: what a file that lacks one of these attributes, being older than it, was saved with.
IMPLIED: dict[str, dict[str, Any]] = {
    "AxiomTD3": {"default_network": {}, "preactivation_penalty": 0.0},
    "AxiomDDPG": {"default_network": {}, "preactivation_penalty": 0.0},
}
#: Today's names of the optimisers that had others up to version 2.
OPTIMIZERS = {"policy.habits.optimizer": "policy.constraints.support.optimizer"}


def progress_of(attributes: dict[str, Any]) -> dict[str, Any]:
    """Take out those that are fields of ``Progress`` now."""
    return {new: attributes.pop(old) for old, new in _PROGRESS.items() if old in attributes}


def take_state(attributes: dict[str, Any]) -> dict[str, Any]:
    """Take the state of version 2 out of the attributes of version 1, in which one that was never set is missing."""
    progress = progress_of(attributes)
    anneals = attributes.pop("_anneals_exploration", True)
    if end := progress.get("beta_end"):
        progress["exploration_end"] = end if anneals else 0
    return {
        "progress": progress,
        "falling_rate": None,
        "policy_name": attributes.pop("policy_name"),
        "env_pipeline": attributes.pop("env_pipeline", None),
        "statistics": attributes.pop("_saved_statistics", None),
    }


def keep_plain(state: dict[str, Any], *attributes: dict[str, Any]) -> None:
    """Put ``plain`` into the ``policy_kwargs`` of a file that has it on, or is older than it, and into their overrides."""
    for each in attributes if state.get("plain", True) else ():
        if "policy_kwargs" in each:
            each["policy_kwargs"] = {"plain": True, **(each["policy_kwargs"] or {})}


def spell_out_network(model: Any) -> None:
    """A file does not describe a default network. Where version 1's is not today's, put it into ``policy_kwargs``."""
    given = model.policy_kwargs
    options = {"features_extractor_class": EXTRACTORS.get(model._axiom.policy_name), **given}
    if not (issubclass(model.policy_class, QPolicy) and gets_default_network(options)):
        return
    network: dict[str, Any] = {"optimizer_class": th.optim.Adam}
    if issubclass(model.policy_class, QuantilePolicy):
        net_arch, head_arch = ([256], [128]) if model.dueling else ([256, 256], [])
        network |= {"net_arch": net_arch, "head_arch": head_arch, "n_quantiles": 200}
    model.policy_kwargs = given | {name: x for name, x in network.items() if given.get(name) is None}
