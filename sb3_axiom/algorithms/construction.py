"""Building a model's policy and replay buffer from its arguments and its spaces."""

from typing import TYPE_CHECKING, Any

from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.her import HerReplayBuffer

from sb3_axiom.checks import suggestion
from sb3_axiom.policies import AxiomPolicy
from sb3_axiom.policies.base import EXTRACTORS
from sb3_axiom.replay import AxiomReplayBuffer
from sb3_axiom.spaces import MASK_KEY, ActionCodec, ObservationCodec
from sb3_axiom.spaces.description import describe

if TYPE_CHECKING:
    from sb3_axiom.algorithms.base import AxiomAlgorithm

_CLASSES = {"discrete": "AxiomDQN or AxiomQRDQN", "continuous": "AxiomTD3 or AxiomDDPG", "hybrid": "AxiomHybrid"}
_BUFFER_ARGUMENTS = "n_steps gamma per per_alpha per_eps demo_fraction demo_priority_bonus trap_aware trap_penalty"


def resolve_policy(policy: Any, family: type[AxiomPolicy]) -> tuple[str | None, type[AxiomPolicy]]:
    """A policy's name and class. A class of the user's has no name; one of SB3's own stands for the name it has there."""
    if isinstance(policy, type) and issubclass(policy, family):
        return None, policy
    is_stock = isinstance(policy, type) and policy.__module__.startswith(("stable_baselines3.", "sb3_contrib."))
    if is_stock and issubclass(policy, BasePolicy):
        policy = policy.__name__ if policy.__name__ in EXTRACTORS else "MlpPolicy"
    if not isinstance(policy, str):
        raise ValueError(
            f"policy must be one of {', '.join(EXTRACTORS)} or a subclass of sb3_axiom.policies.{family.__name__}, not "
            f"{policy!r}; a network of your own goes in policy_kwargs['features_extractor_class']"
        )
    if policy not in EXTRACTORS:
        raise ValueError(f"no policy is named {policy!r}; {suggestion(policy, EXTRACTORS)}")
    return policy, family


def check_spaces(model: "AxiomAlgorithm") -> None:
    observations = ObservationCodec(describe(model.observation_space))
    actions = ActionCodec(describe(model.action_space, "action"))
    if actions.kind != model.action_kind:
        raise ValueError(
            f"{type(model).__name__} takes {model.action_kind} actions, and {model.action_space} is {actions.kind}; "
            f"use {_CLASSES[actions.kind]}"
        )
    if not sum(leaf.size for leaf in observations.inputs):
        raise ValueError(f"the observation space {model.observation_space} has nothing to learn from")
    if model.policy_name in ("MlpPolicy", "CnnPolicy") and not observations.is_plain:
        raise ValueError(f"a Dict or Tuple observation needs MultiInputPolicy, not {model.policy_name}")
    if observations.mask is not None and observations.mask.size != actions.n_actions:
        raise ValueError(
            f"the observation's {MASK_KEY!r} has {observations.mask.size} entries, and {model.action_space} has "
            f"{actions.n_actions} discrete actions"
        )


def make_policy(model: "AxiomAlgorithm") -> AxiomPolicy:
    extractor = {"features_extractor_class": EXTRACTORS[model.policy_name]} if model.policy_name else {}
    options = {**extractor, **model.policy_kwargs, **model._policy_arguments()}
    policy = model.policy_class(model.observation_space, model.action_space, model.lr_schedule, **options)
    assert isinstance(policy, AxiomPolicy)
    return policy.to(model.device)


def make_buffer(model: "AxiomAlgorithm") -> ReplayBuffer:
    buffer_class, options = model.replay_buffer_class or AxiomReplayBuffer, dict(model.replay_buffer_kwargs)
    if issubclass(buffer_class, AxiomReplayBuffer):
        options |= {name: getattr(model, name) for name in _BUFFER_ARGUMENTS.split()}
        options |= {**model._make_rules(), "info_keys": model.info_keys or ()}
    elif model.policy.action_codec.is_nested:
        raise ValueError(f"{buffer_class.__name__} cannot store Tuple or Dict actions; leave replay_buffer_class out")
    elif issubclass(buffer_class, HerReplayBuffer):
        options["env"] = model.env
    buffer = buffer_class(
        model.buffer_size,
        model.observation_space,
        model.action_space,
        device=model.device,
        n_envs=model.n_envs,
        optimize_memory_usage=model.optimize_memory_usage,
        **options,
    )
    # A model that was loaded only to predict may come from a larger machine.
    if isinstance(buffer, AxiomReplayBuffer) and (model.env is not None or not model._lifetime_steps):
        buffer.check_memory()
    return buffer
