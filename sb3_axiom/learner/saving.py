"""What a model stores, and how it comes back: its arguments, its declared state and its weights."""

import pickle
import warnings
from collections.abc import Callable, Collection, Iterable
from dataclasses import asdict
from functools import partial, wraps
from typing import TYPE_CHECKING, Any

import numpy as np
import torch as th
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.save_util import data_to_json, json_to_data, load_from_pkl, recursive_getattr, save_to_pkl
from stable_baselines3.common.utils import get_system_info

from sb3_axiom.checks import check_names
from sb3_axiom.envs.normalization import hand_over, restore_statistics
from sb3_axiom.envs.vec import fitted_env
from sb3_axiom.files import PathLike
from sb3_axiom.learner import files, migration, own_layers, own_state
from sb3_axiom.learner.contest import Contest
from sb3_axiom.learner.optimizer_state import load_in_place
from sb3_axiom.learner.parts import method_of
from sb3_axiom.learner.progress import FallingRate, Progress
from sb3_axiom.learner.race import Race
from sb3_axiom.learner.summary import plain
from sb3_axiom.learner.trial import Selection, Trial
from sb3_axiom.policies.base import uncompiled
from sb3_axiom.replay import AxiomReplayBuffer
from sb3_axiom.replay.hindsight import HindsightBuffer
from sb3_axiom.spaces import Codebook
from sb3_axiom.spaces.description import has_other_rows

#: SB3's names for the optimisers that we keep in the policy.
_AS_IN_SB3 = {f"policy.{name}": name for name in ("actor.optimizer", "critic.optimizer", "ent_coef_optimizer")}
_CONTESTS: dict[str, type[Contest]] = {"race": Race, "selection": Selection}

if TYPE_CHECKING:
    from builtins import classmethod as makes_a_model
else:

    class makes_a_model(classmethod):
        """A ``classmethod`` that warns when it is called on a model, since it looks as if it loaded into that."""

        def __get__(self, model: Any, cls: type | None = None) -> Callable[..., Any]:
            method = super().__get__(model, cls)
            if model is None:
                return method

            @wraps(method)
            def warned(*args: Any, **kwargs: Any) -> Any:
                call = f"model = {type(model).__name__}.{method.__name__}(path)"
                warnings.warn(
                    f"{method.__name__}() gives a new model, and leaves this one as it is; write {call}, or use "
                    "model.set_parameters(path) to load into this one",
                    stacklevel=2,
                )
                return method(*args, **kwargs)

            return warned


def set_up(model: Any) -> None:
    """Call ``_setup_model``, and note what that gave: a value that is still the same when saving is made anew on loading."""
    before = own_state.plain_attributes(model)
    model._setup_model()
    model._axiom.as_built = {name: x for name, x in own_state.plain_attributes(model).items() if name not in before}
    model._axiom.layers = own_layers.describe(model.policy)


def declared_state(model: Any) -> dict[str, Any]:
    """All that files store of the learner beside its arguments, SB3's own attributes and the weights, as JSON."""
    parts, now = model._axiom, own_state.plain_attributes(model)
    return {
        "progress": asdict(parts.progress),
        # Among the attributes it is only a number.
        "falling_rate": [rate.start, rate.end] if isinstance(rate := model.learning_rate, FallingRate) else None,
        "policy_name": parts.policy_name,
        "plain": model.policy.plain,
        "env_pipeline": parts.env_pipeline,
        "statistics": model.vec_normalize_statistics(),
        "trial": (trial := parts.trial_of(model.policy)) and {"policy": parts.tried, "result": asdict(trial)},
        "codebook": parts.codebook and parts.codebook.to_dict(),
        "layer_settings": own_layers.changed_settings(model.policy, parts.layers),
        "as_built": [name for name, value in parts.as_built.items() if name in now and now[name] == value],
    } | ({"prices": {key: term.state_dict() for key, term in limits.items()}} if (limits := _limits(model)) else {})


def _limits(model: Any) -> dict[str, Any]:
    """Their reward terms, by key."""
    terms = getattr(model._axiom.replay, "reward_terms", ())
    return {term.name: term for term in terms if term.name in (model.limits or ()) and term.limit is not None}


def optimizer_names(model: Any) -> list[str]:
    """Where the optimisers of its phases lie, as paths from the model."""
    owners = {"": model} | dict(uncompiled(model.policy).named_modules(prefix="policy"))
    paths = {id(x): f"{path}.{name}".lstrip(".") for path, owner in owners.items() for name, x in vars(owner).items()}
    phases = model._phases()
    if lost := [phase.name for phase in phases if id(phase.optimizer) not in paths]:
        raise ValueError(f"the optimiser of phase {lost[0]!r} would not be saved; make it an attribute of the policy")
    names = dict.fromkeys(paths[id(phase.optimizer)] for phase in phases)
    return [_AS_IN_SB3[name] if name in _AS_IN_SB3 and hasattr(model, name.split(".")[1]) else name for name in names]


def save(
    model: Any,
    path: Any,
    exclude: Iterable[str] | None = None,
    include: Iterable[str] | None = None,
    is_checkpoint: bool = False,
) -> None:
    parts = model._axiom
    with model.policy.shared.lock:
        swapped = own_layers.swapped(model.policy, parts.layers)
        header = {
            "class": plain(type(model)),
            "family": model._family,
            "info": method_of(model, "info")(),
            "state": declared_state(model),
            "frozen": [name for name, x in uncompiled(model.policy).named_parameters() if not x.requires_grad],
            "layers": data_to_json({"swapped": swapped}) if swapped else None,
            "optimizers": own_state.describe_optimizers(model, optimizer_names(model)),
        }
        if parts.training_rows:  # Not in the declared state, which files that are shipped hold too.
            header["training_rows"] = np.concatenate(parts.training_rows)
        checkpoint = None
        if is_checkpoint:
            generators = files.generator_states((parts.rng, parts.predict_rng), model.device)
            checkpoint = {"buffer": parts.replay.state_dict(), "generators": generators}
            checkpoint |= {name: (x := getattr(parts, name)) and x.state_dict() for name in (*_CONTESTS, "imitation")}
        write = partial(own_state.write_zip, model, exclude=exclude or (), include=include or ())
        files.write_model(path, write, header, checkpoint)


def load(
    cls: Any,
    path: Any,
    env: Any,
    device: th.device | str,
    custom_objects: dict[str, Any],
    print_system_info: bool,
    force_reset: bool,
    overrides: dict[str, Any],
) -> Any:
    check_names(f"{cls.__name__}.load", overrides, cls.defaults())
    header = _header_for(cls, path)
    overrides = {name: value for name, value in custom_objects.items() if name in cls.defaults()} | overrides
    if print_system_info:
        print("== CURRENT SYSTEM INFO ==")
        get_system_info()
    # The saved switches are read as they are, to be compared. Saved policy_kwargs may be what does not unpickle.
    replaced = {
        name: x for name, x in custom_objects.items() if name == "policy_kwargs" or name not in cls._schema.structural
    }
    data, parameters, variables = files.read_zip(
        path, device="cpu", custom_objects=replaced, print_system_info=print_system_info
    )
    data.setdefault("fade_imitation", False)  # The file is older than it.
    if force_reset and env is not None:
        data["_last_obs"] = None
    model = restore(cls, data, header.get("state"), env, device, overrides)
    model._axiom.training_rows = [header["training_rows"]] if "training_rows" in header else []
    if header.get("layers"):
        own_layers.swap_in(model.policy, json_to_data(header["layers"])["swapped"])
    parameters = _with_current_names(model, parameters)
    own_state.restore_optimizers(model, header.get("optimizers", {}), parameters)
    try:
        model.set_parameters(parameters, device=model.device)
    except RuntimeError as error:
        settings = ", ".join(
            f"{name}={x!r:.60}" for name, x in ({"policy_kwargs": model.policy_kwargs} | overrides).items()
        )
        raise ValueError(f"the saved weights do not fit {settings}: {error}") from error
    for name in model._get_torch_save_params()[1]:  # Loose tensors.
        if variables.get(name) is not None:
            recursive_getattr(model, name).data = variables[name].data.to(model.device)
    freeze(model, header.get("frozen", ()))
    take_up(model, overrides)
    return model


def _header_for(cls: Any, path: Any) -> dict[str, Any]:
    header, lineage = files.read_header(path), [base.__name__ for base in cls.__mro__]
    if header is None:
        raise ValueError(f"{path} was not saved by sb3-axiom; for a model of SB3's own, use {cls.__name__}.from_sb3")
    if header["family"] not in lineage:
        raise ValueError(f"{path} holds an {header['family']}; load it with that class, not {cls.__name__}")
    if header["class"].rpartition(".")[2] not in lineage and not header["class"].startswith("sb3_axiom.compat."):
        warnings.warn(
            f"{path} was saved by {header['class']}; as an {cls.__name__} it may train differently", stacklevel=4
        )
    return header


def restore(
    cls: Any, data: dict[str, Any], state: dict[str, Any] | None, env: Any, device: Any, overrides: dict[str, Any]
) -> Any:
    """A model from saved attributes and a ``declared_state``. Its weights come next, and then ``take_up``."""
    is_version_1, state = not state, state or migration.take_state(data)
    data = migration.IMPLIED.get(cls._family, {}) | data
    migration.keep_plain(state, data, overrides)
    if state["falling_rate"]:
        data["learning_rate"] = FallingRate(*state["falling_rate"])
    for name in overrides.keys() & cls._schema.structural & data.keys():
        if plain(overrides[name] or {}) != plain(data[name] or {}):
            raise ValueError(f"{name} shapes the weights and cannot change on loading: the model has {data[name]!r}")
    model = cls(state["policy_name"] or data["policy_class"], None, device=device, _init_setup_model=False)
    vars(model).update(data | overrides)
    parts = model._axiom
    parts.progress, parts.env_pipeline = Progress(**state["progress"]), state["env_pipeline"]
    parts.progress.learned_penalty = state["progress"].get("learned_penalty", data.get("trap_penalty", 0.0))
    parts.saved_statistics, parts.progress.sought = state["statistics"], []
    parts.codebook = Codebook.from_dict(state["codebook"]) if state.get("codebook") else None
    if trial := state.get("trial"):  # Checking the overrides drops it, if one of them changes the policy.
        parts.trial, parts.tried = Trial.from_dict(trial["result"]), trial["policy"]
    if is_version_1:
        migration.spell_out_network(model)
    model._check_arguments(overrides)
    parts.named |= overrides.keys() - {"n_steps"}
    if env is not None:
        env = model._vec_env(env)
        if is_resized := has_other_rows(model.observation_space, env.observation_space):  # No weight depends on that.
            model.observation_space = env.observation_space
            model.action_space = env.action_space if model.choose_from else model.action_space
        env = fitted_env(env, model.observation_space, model.action_space)
        if env.num_envs != model.n_envs or is_resized:
            model._last_obs = data["_last_obs"] = None
        model._attach(env)
        hand_over(state["statistics"], model._vec_normalize_env, model._n_updates > 0)
    for name in state.get("as_built", ()):
        vars(model).pop(name, None)
    set_up(model)
    for key, term in _limits(model).items():
        term.load_state_dict(state.get("prices", {}).get(key) or term.state_dict())
    own_layers.restore_settings(model.policy, state.get("layer_settings", {}))
    own_state.restore_attributes(model, data | overrides, {*cls.defaults(), *parts.as_built})
    return model


def freeze(model: Any, names: Collection[str]) -> None:
    """Let these parameters of the policy be frozen, as they were when it was saved."""
    parameters = dict(model.policy.named_parameters(remove_duplicate=False))
    for name in model.policy.with_current_keys(dict.fromkeys(names)).keys() & parameters.keys():
        parameters[name].requires_grad_(False)


def take_up(model: Any, overrides: Collection[str]) -> None:
    """The last step of loading: go over to fine-tuning, and let each override act as if it had been assigned."""
    progress = model._axiom.progress
    progress.is_fine_tuning = progress.keeps_final_exploration = model._n_updates > 0
    for name, declaration in model._schema.arguments.items():
        if name in overrides and declaration.then:
            declaration.then(model)


# Parameters


def _with_current_names(model: Any, parameters: dict[str, Any]) -> dict[str, Any]:
    """SAC has the temperature's optimiser only while it learns that, and on loading it may begin or cease to."""
    parameters = {migration.OPTIMIZERS.get(name, name): state for name, state in parameters.items()}
    own = model.get_parameters()
    if "ent_coef_optimizer" not in own:
        return {name: state for name, state in parameters.items() if name != "ent_coef_optimizer"}
    return {"ent_coef_optimizer": own["ent_coef_optimizer"]} | parameters


def set_parameters(model: Any, source: Any, exact_match: bool) -> None:
    """:param source: State dicts by name, or a zip."""
    parameters: dict[Any, Any]
    model._axiom.refuse_if_live("set_parameters()")
    if isinstance(source, dict):
        parameters = {migration.OPTIMIZERS.get(name, name): state for name, state in source.items()}
    elif files.read_header(source) is None:
        parameters = model.from_sb3(source, device="cpu").get_parameters()
    else:
        parameters = _with_current_names(model, files.read_zip(source, device="cpu", load_data=False)[1])
    names = model._get_torch_save_params()[0]
    if exact_match and parameters.keys() != set(names):
        raise ValueError(
            f"Names of parameters do not match agents' parameters: expected {set(names)}, got {set(parameters)}"
        )
    with model.policy.shared.lock:
        model._axiom.forget_weights()
        for name, state in parameters.items():
            try:
                owner = recursive_getattr(model, name)
            except AttributeError as error:
                raise ValueError(f"Key {name} is an invalid object name.") from error
            if not isinstance(owner, th.optim.Optimizer):
                owner.load_state_dict(state, strict=exact_match)
            elif not load_in_place(owner, state):
                owner.load_state_dict(state)


# Checkpoints and replay buffers


def load_checkpoint(cls: Any, path: PathLike, env: Any, device: th.device | str) -> Any:
    checkpoint, model = files.read_checkpoint(path), cls.load(path, env, device)
    parts, header = model._axiom, files.read_header(path) or {}
    vars(parts.progress).update(
        header["state"]["progress"] if "state" in header else migration.progress_of(checkpoint["flags"])
    )
    freeze(model, checkpoint.get("frozen", ()))  # Where version 2 has them.
    if isinstance(checkpoint["buffer"], np.ndarray) and isinstance(model.replay_buffer, AxiomReplayBuffer):
        # For hindsight, version 1 has SB3's own buffer, whose pickle holds all else.
        buffer = object.__new__(model.replay_buffer_class)
        vars(buffer).update(device=model.device, env=model.env)
        model.replay_buffer = buffer
    parts.replay.load_state_dict(checkpoint["buffer"])
    for name, contest in _CONTESTS.items():
        setattr(parts, name, contest.from_state(checkpoint[name], model.device) if checkpoint.get(name) else None)
    parts.imitation.load_state_dict(checkpoint.get("imitation") or parts.imitation.state_dict())
    if (normalizer := model.get_vec_normalize_env()) and parts.saved_statistics:
        restore_statistics(normalizer, parts.saved_statistics)
        parts.resumes = True
    files.restore_generators(checkpoint["generators"], (parts.rng, parts.predict_rng), model.device)
    if model.env is not None and model.seed is not None:
        model.env.seed(model.seed + parts.progress.lifetime_steps)  # The first seed would replay the first episodes.
    return model


def load_into(model: Any, path: Any, with_buffer: bool = True, grows: bool = True) -> None:
    """Let a model go on from a checkpoint of one that was built alike. Its arguments and the global generators stay."""
    parts, checkpoint, header = model._axiom, files.read_checkpoint(path), _header_for(type(model), path)
    kept = {*model.defaults(), *header["state"]["as_built"], "policy_class", "exploration_schedule", "default_network"}
    data, parameters, _ = files.read_zip(path, device="cpu", custom_objects=dict.fromkeys(kept))
    parameters = _with_current_names(model, parameters)
    for name in ("action_space", "observation_space"):
        if data[name] != getattr(model, name):
            raise ValueError(f"its {name} is {data[name]}, and this model's is {getattr(model, name)}")
    own, saved = model.policy.state_dict(), parameters["policy"]
    for key in sorted((own.keys() | saved.keys()) - set(model.policy.OWN_KEYS)):
        if len(set(shapes := [tuple(x[key].shape) if key in x else "absent" for x in (saved, own)])) > 1:
            raise ValueError(f"it has another network: {key} is {shapes[0]} there, and {shapes[1]} in this model")
    if with_buffer:
        parts.replay.load_state_dict(checkpoint["buffer"], grows)
    set_parameters(model, parameters, exact_match=True)
    own_state.restore_attributes(model, data, kept)
    model._resize_statistics()
    vars(parts.progress).update(header["state"]["progress"])
    parts.imitation.load_state_dict(checkpoint["imitation"])
    parts.rng.bit_generator.state = checkpoint["generators"]["model"][0]


def save_replay_buffer(model: Any, path: Any) -> None:
    with model.policy.shared.lock, files.writing(path, "pkl") as file:
        save_to_pkl(file, model.replay_buffer)


def load_replay_buffer(model: Any, path: Any, truncate_last_traj: bool) -> None:
    buffer, progress = model.replay_buffer, model._axiom.progress
    model._axiom.refuse_if_live("load_replay_buffer()")
    try:
        if not isinstance(buffer, AxiomReplayBuffer):
            OffPolicyAlgorithm.load_replay_buffer(model, path, truncate_last_traj)
        elif isinstance(saved := load_from_pkl(path, model.verbose), AxiomReplayBuffer):
            buffer.take_over(saved)
            if truncate_last_traj and isinstance(buffer, HindsightBuffer):
                buffer.truncate_last_trajectory()
        else:
            model.add_transitions(saved)
    except (pickle.UnpicklingError, EOFError, ImportError, AttributeError, UnicodeError) as error:
        raise ValueError(f"{path} is damaged or is not a saved replay buffer: {error}") from error
    model._axiom.open_log = None
    progress.had_demos |= model.imitates
    progress.scaling_is_due = True
