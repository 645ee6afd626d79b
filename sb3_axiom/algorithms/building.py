"""From a model's arguments to its parts. Plugins' objects are resolved here, and never in a step."""

import warnings
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.her import HerReplayBuffer

from sb3_axiom import registry
from sb3_axiom.algorithms import defaults
from sb3_axiom.checks import check_names, check_option, suggestion
from sb3_axiom.data import EncodedSteps, Transitions, prepare
from sb3_axiom.data.fingerprints import fingerprints
from sb3_axiom.envs.checked import CheckedEnv
from sb3_axiom.envs.normalization import observation_moments
from sb3_axiom.learner.behaviour import Behaviour
from sb3_axiom.learner.collector import Collector
from sb3_axiom.learner.config import differs
from sb3_axiom.learner.devices import quicker_device
from sb3_axiom.learner.exploration import has_own_sample
from sb3_axiom.learner.inference import Inference
from sb3_axiom.learner.parts import WeakCall, method_of
from sb3_axiom.learner.streams import Streams
from sb3_axiom.learner.updater import Updater
from sb3_axiom.networks.stages import Stages
from sb3_axiom.policies import AxiomPolicy
from sb3_axiom.policies.base import EXTRACTORS
from sb3_axiom.replay import AxiomReplayBuffer
from sb3_axiom.spaces import MASK_KEY, ActionCodec, Arrays, ObservationCodec
from sb3_axiom.spaces.description import choosing_from, describe, refuse_unsized
from sb3_axiom.stock.buffers import StockReplay, is_stock_class, own_class, relabels
from sb3_axiom.stock.defaults import policy_name

_CLASSES = {"discrete": "AxiomDQN or AxiomQRDQN", "continuous": "AxiomTD3 or AxiomSAC", "hybrid": "AxiomHybrid"}
_FOR_BUFFER = (
    *("n_steps", "gamma", "per", "per_alpha", "per_eps"),
    *("demo_fraction", "demo_priority_bonus", "trap_aware", "trap_penalty"),
)
#: What only our own replay buffer does, with the value at which it is off.
_NEED_OUR_BUFFER = {
    "per": False,
    "n_steps": 1,
    "demos": None,
    "traps": None,
    "trap_penalty": 0,
    "reward_terms": None,
    "limits": None,
    "extra_keys": (),
}


class SpaceError(ValueError, AssertionError):
    """An algorithm does not take this kind of action. SB3 asserts that it does, so scripts may catch either."""


# The policy


def policy_class(policy: Any, family: type[AxiomPolicy]) -> tuple[str | None, type[AxiomPolicy]]:
    """A policy's name and class. A class of the user's has no name."""
    policy = policy_name(policy)
    if isinstance(policy, type) and issubclass(policy, family):
        return None, policy
    if not isinstance(policy, str):
        raise ValueError(
            f"policy must be one of {', '.join(EXTRACTORS)} or a subclass of sb3_axiom.policies.{family.__name__}, "
            f"not {policy!r}; a network of your own goes in policy_kwargs['features_extractor_class']"
        )
    if policy not in EXTRACTORS:
        raise ValueError(f"no policy is named {policy!r}; {suggestion(policy, EXTRACTORS)}")
    return policy, family


def take_up_sets(model: Any) -> None:
    """Write ``choose_from`` into the model's spaces, which is where every part learns of it."""
    name, space = model.choose_from, model.observation_space
    if name is not None:
        if (model._axiom.env_pipeline or {}).get("frame_stack"):
            raise ValueError("VecFrameStack would join the rows of different sets; under choose_from, use memory=True")
        model.observation_space, model.action_space = choosing_from(name, space, model.action_space)
    observed = [leaf for leaf in ObservationCodec(describe(space)).sets if leaf.name != name]
    if model.max_rows is not None and not observed:
        raise ValueError(
            "max_rows is for a Sequence that is only observed, and there is none; leave it out. Under choose_from, the size "
            "of the action space is the most rows"
        )
    for leaf in (leaf for leaf in observed if leaf.shape[0] != model.max_rows):
        if model.max_rows is None:
            refuse_unsized(leaf.name)
        if model.env is None:
            raise ValueError(
                f"{leaf.name!r} has {leaf.shape[0]} rows here, and max_rows can change that only with an env"
            )
        raise ValueError(
            f"wrap_env has padded {leaf.name!r} to {leaf.shape[0]} rows; give it max_rows={model.max_rows} too, as in "
            f"make_vec_env(env_id, wrapper_class=wrap_env, wrapper_kwargs=dict(max_rows={model.max_rows}))"
        )


def check_spaces(model: Any) -> None:
    owner, name = type(model).__name__, model._axiom.policy_name
    observations = ObservationCodec(describe(model.observation_space))
    actions = ActionCodec(describe(model.action_space, "action"))
    kinds = [model.action_kind] if isinstance(model.action_kind, str) else model.action_kind
    for kind in kinds:
        check_option(f"{owner}.action_kind", kind, tuple(_CLASSES))
    if actions.kind not in kinds:
        raise SpaceError(
            f"{owner} takes {' or '.join(kinds)} actions, and {model.action_space} is {actions.kind}; "
            f"use {_CLASSES[actions.kind]}"
        )
    if not sum(leaf.size for leaf in observations.inputs):
        raise ValueError(f"the observation space {model.observation_space} has nothing to learn from")
    if name in ("MlpPolicy", "CnnPolicy") and not observations.is_plain:
        raise ValueError(f"a Dict or Tuple observation needs MultiInputPolicy, not {name}")
    if observations.mask is not None and observations.mask.size != actions.n_actions:
        raise ValueError(
            f"the observation's {MASK_KEY!r} has {observations.mask.size} entries, and {model.action_space} has "
            f"{actions.n_actions} discrete actions"
        )


def policy(model: Any) -> AxiomPolicy:
    """With its constraints, on the model's device. Where that is left to us, it is chosen here."""
    defaults.follow_spaces(model)
    name = model._axiom.policy_name
    options = ({"features_extractor_class": EXTRACTORS[name]} if name else {}) | model.policy_kwargs
    stages = _stages(model)
    seen = stages.observation_space if stages else model.observation_space
    made = model.policy_class(seen, model.action_space, model.lr_schedule, **options | model._policy_arguments())
    made.set_stages(stages)
    made.set_constraints(_constraint_specs(model, {}))
    if model.reward_scale != "auto":
        made.reward_scale.factor = float(model.reward_scale)
    if model._axiom.picks_device:
        work = None if model._follows_sb3 else made.n_weights() * model.batch_size
        model.device, reason = quicker_device(work, model.engine, model.mixed_precision)
    if model.verbose >= 1:
        print(f"Using {model.device} device{f', {reason}' if model._axiom.picks_device and reason else ''}")
    return made.to(model.device).eval()


def _stage_specs(model: Any) -> list[Any]:
    specs, memory = list(model.observation_stages or ()), model.memory
    if memory == {}:
        raise ValueError("memory={} names no setting; give memory=True or False")
    if memory:
        specs.append("memory" if isinstance(memory, bool | np.bool_) else {"memory": memory})
    if model.max_change is not None or (memory and "move_penalty" in model._schema.arguments):
        specs.append("last_action")
    return specs


def _stages(model: Any) -> Stages | None:
    specs = _stage_specs(model)
    if model.max_change is not None and not ActionCodec(describe(model.action_space, "action")).n_parameters:
        raise ValueError(f"max_change limits a continuous action, and {model.action_space} has only choices")
    if not specs:
        return None
    if model._axiom.policy_name == "CnnPolicy":
        raise ValueError(
            f"{_why_stages(model)} adds features beside the image, and so needs MultiInputPolicy; to remember the images "
            "themselves, use VecFrameStack"
        )
    if relabels(model.replay_buffer_class):
        raise ValueError(
            f"HerReplayBuffer cannot give a new goal to the features of {_why_stages(model)}; leave one out"
        )
    cls = model.replay_buffer_class
    if is_stock_class(cls, model.replay_buffer_kwargs) and not issubclass(cls, DictReplayBuffer):
        raise ValueError(
            f"the features of {_why_stages(model)} are stored beside the observation, which {cls.__name__} cannot do; use "
            "a DictReplayBuffer, or leave replay_buffer_class out"
        )
    return Stages(specs, model.observation_space, model.action_space)


def _why_stages(model: Any) -> str:
    return "memory" if model.memory else "observation_stages" if model.observation_stages else "max_change"


def _constraint_specs(model: Any, current: dict[str, Any]) -> dict[str, Any]:
    """Each gives way to the later ones: ``max_change``, the user's, ``support`` and ``budget``."""
    specs = {} if model.max_change is None else {"max_change": {"max_change": model.max_change}}
    specs |= {str(index): spec for index, spec in enumerate(model.constraints or ())}
    for name in ("support", "budget"):
        if name in model._schema.arguments and (value := getattr(model, name)) is not None:
            specs[name] = {name: value}
    return specs | {name: spec for name, spec in current.items() if name == "support"}  # It has weights.


def replace_constraints(model: Any) -> None:
    """Take up ``constraints``, ``max_change`` or ``budget`` on a live model, or leave it as it was."""
    if model.policy.shared.stages and len(_stage_specs(model)) < len(model.policy.shared.stages.members):
        raise ValueError("this policy was built to see its last action; to lift the limit, give max_change=math.inf")
    before = {name: spec for name, spec in model.policy.constraints.specs.items() if name != "mask"}
    model.policy.set_constraints(_constraint_specs(model, before))
    try:
        if model.env is not None:
            check_env(model.env, model.policy)
    except ValueError:
        model.policy.set_constraints(before)
        raise
    model._axiom.drop_engines()


def check_env(env: VecEnv, policy: AxiomPolicy) -> None:
    """Refuse a ``VecNormalize`` that would spoil the mask, or what a constraint reads."""
    normalizer = CheckedEnv(env, policy.shared.env_codec).vec_normalize
    normalized = [] if normalizer is None else list(observation_moments(normalizer))
    if normalized and policy.shared.stages:
        raise ValueError(
            "a model with memory, max_change or observation_stages takes the observation in the env's units, and "
            "standardises it itself; give VecNormalize norm_obs=False"
        )
    for constraint in policy.constraints.members.values():
        if read := [key for key in normalized if constraint.keys is None or key in constraint.keys]:
            rest = [key for key in normalized if key not in read]
            fix = f"norm_obs_keys={rest}" if rest else "norm_obs=False"
            raise ValueError(f"VecNormalize would normalise {read[0]!r}, which {constraint.purpose}; give it {fix}")


def check_overrides(policy: AxiomPolicy) -> None:
    """Refuse what SB3's loop would call, and ours cannot: the exported file would have to do the same."""
    for name, owner in (("obs_to_tensor", AxiomPolicy), ("scale_action", BasePolicy), ("unscale_action", BasePolicy)):
        if getattr(getattr(policy, name), "__func__", None) is not getattr(owner, name):
            other_way = "a features extractor" if "obs" in name else "a wrapper of the env's actions"
            raise ValueError(f"the policy's {name} has been replaced, and training would not call it; use {other_way}")


# The replay buffer


def rules(model: Any) -> dict[str, Any]:
    """The buffer's arguments that may name a plugin's object."""
    spec = {"info": "is_trap"} if model.traps is None and (model.trap_aware or model.trap_penalty) else model.traps
    limits = [{"limit": {"key": key, "limit": limit}} for key, limit in (model.limits or {}).items()]
    return {
        "traps": None if spec is None else registry.trap_rule(spec),
        "priority_rules": [registry.priority_rule(rule) for rule in model.priority_rules or ()],
        "reward_terms": [registry.reward_term(term) for term in (*(model.reward_terms or ()), *limits)],
    }


def check_named(model: Any) -> None:
    """Raise what looking up the plugins' objects would."""
    rules(model)
    for spec in model.constraints or ():
        registry.action_constraint(spec)
    for spec in _stage_specs(model):
        registry.observation_stage(spec)


def check_buffer_arguments(model: Any) -> None:
    cls, options, replay = model.replay_buffer_class, model.replay_buffer_kwargs or {}, model._axiom.replay
    if cls in (None, AxiomReplayBuffer, HerReplayBuffer):
        known = ["n_sampled_goal", "goal_selection_strategy", "copy_info_dict"] if cls is HerReplayBuffer else []
        check_names("replay_buffer_kwargs, with our buffer,", options, [*known, "handle_timeout_termination"])
    is_stock = is_stock_class(cls, options) if replay is None else isinstance(replay, StockReplay)
    name = (type(replay.buffer) if isinstance(replay, StockReplay) else cls or AxiomReplayBuffer).__name__
    if model.n_steps > 1 and model._follows_sb3 and (is_stock or relabels(cls)):
        warnings.warn(f"n_steps={model.n_steps} has no effect on a {name}, as in SB3", stacklevel=2)
        vars(model)["n_steps"] = 1
    if relabels(cls) and model.n_steps > 1:
        raise ValueError("HerReplayBuffer gives one step a new goal at a time; give n_steps=1, or leave it out")
    for switch, off in _NEED_OUR_BUFFER.items() if is_stock else ():
        if differs(getattr(model, switch), off):
            raise ValueError(
                f"{switch} needs our own replay buffer, not {name}; give {switch}={off}, or leave replay_buffer_class out"
            )
    if replay is not None and model.trap_penalty and not replay.has_trap_rule:
        raise ValueError(
            "trap_penalty cannot be set on this model now, as it has no trap rule; give it to the constructor, or to load()"
        )


def replay_buffer(model: Any) -> ReplayBuffer:
    options = dict(model.replay_buffer_kwargs)
    cls: Any = own_class(model.replay_buffer_class, options) or model.replay_buffer_class
    if not issubclass(cls, AxiomReplayBuffer):
        options |= StockReplay.options(cls, model.policy.action_codec, model.env)
    else:
        if relabels(model.replay_buffer_class):
            options = {name: x for name, x in options.items() if name != "copy_info_dict"} | {"env": model.env}
        own = {name: getattr(model, name) for name in _FOR_BUFFER} | rules(model)
        own["info_keys"] = list(dict.fromkeys([*(model.info_keys or ()), *model.extra_keys]))
        for name in sorted(options.keys() & own):
            warnings.warn(f"replay_buffer_kwargs[{name!r}] has no effect; give {name} to the model", stacklevel=2)
        options |= own
    options |= {"device": model.device, "n_envs": model.n_envs, "optimize_memory_usage": model.optimize_memory_usage}
    return cls(model.buffer_size, model.policy.observation_space, model.action_space, **options)


def connect_buffer(model: Any) -> None:
    """Give the parts the model's ``replay_buffer``, which may have been replaced."""
    buffer, parts, policy = model.replay_buffer, model._axiom, model.policy
    if buffer is None or isinstance(buffer, AxiomReplayBuffer):
        parts.replay = buffer
    else:
        parts.replay = StockReplay(buffer, policy.observation_codec, policy.action_codec, model.gamma)
    if isinstance(buffer, AxiomReplayBuffer):
        buffer.n_steps, buffer.samples_windows = model.n_steps, parts.progress.has_own_n_steps
        buffer.reader.terms.observation_codec = policy.shared.env_codec  # Rules see the env's own observation.
    for part in filter(None, (parts.collector, parts.updater)):
        part.replay = parts.replay


def encoded(model: Any, source: Any, name: str) -> EncodedSteps:
    """Logged steps as the buffer stores them.

    :param name: The argument or the call that gave them.
    """
    (_, steps), stages = _read(model, source, name), model.policy.shared.stages
    return stages.on_log(steps) if stages else steps


def add_log(model: Any, source: Any) -> None:
    """A log that begins where the last one broke off goes on with that episode: its n-step windows, and its memory."""
    parts, stages, (logs, steps) = model._axiom, model.policy.shared.stages, _read(model, source, "add_transitions")
    buffer, is_open = parts.replay.own("add_transitions"), not (logs.terminations[-1] or logs.truncations[-1])

    def place(observations: Arrays, row: int) -> Any:
        return buffer.experience.storage.n_added, [observations[key][row].tobytes() for key in sorted(observations)]

    with model.policy.shared.lock:
        goes_on = parts.open_log is not None and parts.open_log[0] == place(steps.observations, 0)
        state = parts.open_log[1].copy() if goes_on else np.zeros(stages.size if stages else 0, np.float32)
        seen = stages.on_log(steps, state) if stages else steps
        buffer.add_steps(seen._replace(ends=np.append(steps.ends[:-1], not is_open)), goes_on)
        parts.open_log = (place(steps.next_observations, -1), state) if is_open else None
        parts.training_rows.append(fingerprints(steps))
    parts.progress.scaling_is_due = True


def _read(model: Any, source: Any, name: str) -> tuple[Transitions, EncodedSteps]:
    if model._vec_normalize_env is not None and collector(model).env.normalizer is None:
        raise ValueError(f"{name} needs VecNormalize to be outside every wrapper that changes the observation")
    spaces, codebook = (model.observation_space, model.action_space), model._axiom.codebook
    codec = model.policy.shared.env_codec
    logs = prepare(source, *spaces, codebook).log if codebook else Transitions.load(source)
    if codec.mask is None and isinstance(logs.observations, dict) and MASK_KEY in logs.observations:
        warnings.warn(
            f"{name} has action masks, which a model without them ignores; for from_spaces, take the observation "
            "space from wrap_env(env)",
            stacklevel=3,
        )
    if name == "demos" and (missing := [key for key in model.extra_keys if key not in logs.infos]):
        warnings.warn(f"demos lack the info field {missing[0]!r} of extra_keys, which reads as 0 there", stacklevel=3)
    return logs, logs.encode(codec, model.policy.action_codec, name)


def check_demos(model: Any) -> None:
    """Either they or the constraints may have been replaced."""
    if model.imitates and model.policy.constraints.binds_exploration:
        steps = model.replay_buffer.demos.storage.to_steps()
        advice = "; leave those out, or give them to add_transitions(), which learns from steps without imitating them"
        model.policy.constraints.check_actions(steps.observations, steps.actions, "a demonstration", advice)


# The parts that are built when they are first needed. Each reaches the model's maths through weak calls.


def behaviour(model: Any) -> Behaviour:
    parts = model._axiom
    if parts.behaviour is None:
        explore = WeakCall(model, lambda x, observations, noise: method_of(x, "explore")(observations, noise))
        acting_noise = WeakCall(model, lambda x: x.acting_noise())
        perturb = WeakCall(model, lambda x, *arguments: x.perturb_parameters(*arguments))
        has_parameters = model.policy.action_codec.n_parameters
        parts.behaviour = Behaviour(
            model.policy,
            parts.rng,
            explore,
            acting_noise,
            perturb if has_parameters else None,
            model.engine,
            model.verbose,
        )
        follow_action_space(model)
    return parts.behaviour


def inference(model: Any) -> Inference:
    parts = model._axiom
    if (part := parts.inference) is None:
        part = parts.inference = Inference(behaviour(model), model.engine)
    return part


def follow_action_space(model: Any) -> None:
    if (part := model._axiom.behaviour) is not None:
        part.sample = model.action_space.sample if has_own_sample(model.action_space) else None


def collector(model: Any) -> Collector:
    parts = model._axiom
    if parts.collector is None:
        if model.env is None:
            raise ValueError(
                "the model has no env: give one to load() or set_env(). To learn inside a loop of your own, use live(). To "
                "learn from a log of another policy's steps, and keep close to that policy, use learn_offline()"
            )
        stages = model.policy.shared.stages
        streams = stages and Streams(stages, model.env.num_envs, model.engine, model.verbose)
        if streams:  # Like ``_last_obs``, it outlives the collector and is saved, so an episode under way goes on.
            if np.shape(kept := vars(model).get("_last_state")) == streams.state.shape:
                streams.state[...] = kept
            vars(model)["_last_state"] = streams.state
        parts.collector = Collector(model.env, parts.replay, streams)
    return parts.collector


def updater(model: Any) -> Updater:
    parts = model._axiom
    if parts.updater is None:
        parts.updater = Updater(
            model.policy,
            parts.replay,
            WeakCall(model, lambda x: x._phases()),
            parts.rng,
            noise=WeakCall(model, lambda x: method_of(x, "noise")()),
            set_rates=WeakCall(model, lambda x, optimizers: x._update_learning_rate(optimizers)),
            progress=parts.progress,
            metrics=parts.metrics,
            engine=model.engine,
            mixed_precision=model.mixed_precision,
            verbose=model.verbose,
        )
    return parts.updater
