"""Models, checkpoints and replay buffers as files. ``docs/formats.md`` describes them.

A model is SB3's zip with one more entry, ``axiom.json``. A checkpoint is a model with ``checkpoint.json`` and its arrays.
"""

import os
import pickle
import random
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import load_from_pkl, load_from_zip_file, save_to_pkl
from stable_baselines3.common.utils import check_for_correct_spaces, get_system_info

from sb3_axiom.algorithms.summary import plain
from sb3_axiom.archive import read_tree, write_tree
from sb3_axiom.checks import check_names
from sb3_axiom.envs.normalization import is_unused, restore_statistics
from sb3_axiom.files import PathLike, atomic_write, check_format_version
from sb3_axiom.replay import AxiomReplayBuffer

if TYPE_CHECKING:
    from sb3_axiom.algorithms.base import AxiomAlgorithm

Model = TypeVar("Model", bound="AxiomAlgorithm")

MODEL_FORMAT = 1
CHECKPOINT_FORMAT = 1
#: Arguments that shape the weights, and so cannot change on loading.
STRUCTURAL = ("policy_kwargs", "dueling", "noisy", "normalize_obs")


def _writing(path: Any, suffix: str) -> Any:
    """An open file as it is, or a path written atomically, with SB3's suffix if it has none."""
    if not isinstance(path, str | os.PathLike):
        return nullcontext(path)
    return atomic_write(path if Path(path).suffix else f"{os.fspath(path)}.{suffix}")


@contextmanager
def open_zip(path: Any) -> Iterator[zipfile.ZipFile]:
    """A saved model, with or without its ".zip"; a damaged one gives one clear error."""
    if isinstance(path, str | os.PathLike) and not Path(path).is_file():
        if not Path(f"{os.fspath(path)}.zip").is_file():
            raise FileNotFoundError(f"there is no saved model at {path}")
        path = f"{os.fspath(path)}.zip"
    try:
        with zipfile.ZipFile(path) as archive:
            # What is left of a cut file may pass for one of the zips that torch nests inside it.
            if not {"data", "axiom.json"} & set(archive.namelist()):
                raise zipfile.BadZipFile("it has no entry 'data'")
            yield archive
    except (zipfile.BadZipFile, EOFError) as error:
        raise ValueError(f"{path} is damaged or is not a saved model: {error}") from error


def read_header(path: Any) -> dict[str, Any] | None:
    """``axiom.json``, read without running anything in the file; None for a zip that has none."""
    with open_zip(path) as archive:
        if "axiom.json" not in archive.namelist():
            return None
        header = read_tree(archive, "axiom")
    check_format_version(path, "model", header["format_version"], MODEL_FORMAT)
    return header


def read_zip(path: Any, **options: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The attributes and the state dicts in SB3's part of a zip."""
    with open_zip(path) as archive:
        source: Any = archive.filename if isinstance(path, str | os.PathLike) else path
        data, parameters, _ = load_from_zip_file(source, **options)
    if not data or "observation_space" not in data or "policy" not in parameters:
        raise ValueError(f"{path} is a zip file, but not a saved model")
    return data, parameters


def family_of(cls: type) -> str:
    """The name of our class that ``cls`` is, or extends."""
    return next(base.__name__ for base in cls.__mro__ if base.__module__.startswith("sb3_axiom.algorithms."))


def save(model: "AxiomAlgorithm", path: Any, write: Callable[[Any], None], checkpoint: Any = None) -> None:
    """:param write: Writes SB3's part of the zip to an open file."""
    model._saved_statistics = model.vec_normalize_statistics()
    header = {"format_version": MODEL_FORMAT, "class": plain(type(model)), "family": family_of(type(model))}
    with _writing(path, "zip") as file:
        write(file)
        with zipfile.ZipFile(file, "a") as archive:
            write_tree(archive, "axiom", {**header, "info": model.info()})
            if checkpoint is not None:
                write_tree(archive, "checkpoint", checkpoint)


def load(
    cls: type[Model],
    path: Any,
    env: Any,
    device: th.device | str,
    custom_objects: dict[str, Any] | None,
    print_system_info: bool,
    force_reset: bool,
    overrides: dict[str, Any],
) -> Model:
    check_names(f"{cls.__name__}.load", overrides, cls.defaults())
    header = read_header(path)
    if header is None:
        raise ValueError(f"{path} was not saved by sb3-axiom; for a model of SB3's own, use {cls.__name__}.from_sb3")
    if header["family"] != family_of(cls):
        raise ValueError(f"{path} holds an {header['family']}; load it with that class, not {cls.__name__}")
    if header["class"].rpartition(".")[2] not in [base.__name__ for base in cls.__mro__]:
        warnings.warn(
            f"{path} was saved by {header['class']}; as an {cls.__name__} it may train differently", stacklevel=3
        )
    overrides = {name: value for name, value in (custom_objects or {}).items() if name in cls.defaults()} | overrides
    if print_system_info:
        print("== CURRENT SYSTEM INFO ==")
        get_system_info()
    # The saved switches are read as they are, to be compared. Saved policy_kwargs may be what does not unpickle.
    replaced = {name: x for name, x in (custom_objects or {}).items() if name not in STRUCTURAL[1:]}
    data, parameters = read_zip(path, device=device, custom_objects=replaced, print_system_info=print_system_info)
    if force_reset and env is not None:
        data["_last_obs"] = None
    return restore(cls, data, parameters, env, device, overrides)


def restore(
    cls: type[Model], data: dict[str, Any], parameters: dict[str, Any], env: Any, device: Any, overrides: dict[str, Any]
) -> Model:
    """A model from saved attributes and state dicts, the policy's at the least."""
    for name in overrides.keys() & set(STRUCTURAL):
        if plain(overrides[name] or {}) != plain(data[name] or {}):
            raise ValueError(f"{name} shapes the weights and cannot change on loading: the model has {data[name]!r}")
    model = cls(data["policy_name"] or data["policy_class"], None, device=device, _init_setup_model=False)
    vars(model).update(data | overrides)
    model._check_arguments(overrides)
    model._is_fine_tuning = model._n_updates > 0
    model._is_pretrained &= "pretrain_steps" not in overrides
    sets_exploration = overrides.keys() & {"exploration_initial_eps", "exploration_fraction"}
    model._keeps_final_exploration = model._is_fine_tuning and not sets_exploration
    if env is not None:
        env = model._wrap_env(env, model.verbose)
        check_for_correct_spaces(env, model.observation_space, model.action_space)
        if env.num_envs != model.n_envs:
            model._last_obs = None
        model._attach(env)
        restore_normalization(model)
    model._setup_model()
    try:
        model.set_parameters(parameters, exact_match=len(parameters) > 1, device=device)
    except RuntimeError as error:
        raise ValueError(f"the saved weights do not fit policy_kwargs={model.policy_kwargs}: {error}") from error
    if "reward_scale" in overrides:
        model.policy.measure([], model.reward_scale)
    return model


def restore_normalization(model: "AxiomAlgorithm") -> None:
    """Fill a new ``VecNormalize`` with the model's statistics, and warn of an env that is normalised differently."""
    normalizer, saved, problem = model.get_vec_normalize_env(), model._saved_statistics, None
    if saved is None:
        if normalizer is not None and model._n_updates:
            problem = "without VecNormalize, and the env has one, so its inputs or rewards will be in other units"
    elif normalizer is None:
        problem = "under VecNormalize, and the env has none; wrap it in a new one, which gets the saved statistics"
    else:
        if is_unused(normalizer):
            restore_statistics(normalizer, saved)
        if normalizer.training and normalizer.norm_reward != saved["norm_reward"]:
            problem = f"under VecNormalize(norm_reward={saved['norm_reward']}), and the env's has the opposite"
    if problem:
        warnings.warn(f"this model was trained {problem}", stacklevel=3)


def save_checkpoint(model: "AxiomAlgorithm", path: PathLike) -> None:
    buffer = model.replay_buffer
    state = {
        "format_version": CHECKPOINT_FORMAT,
        # Another class of buffer has only its pickle, as in SB3.
        "buffer": buffer.state_dict()
        if isinstance(buffer, AxiomReplayBuffer)
        else np.frombuffer(pickle.dumps(buffer), np.uint8),
        "flags": {name: getattr(model, name) for name in ("_is_fine_tuning", "_keeps_final_exploration")},
        "generators": {
            "model": [generator.bit_generator.state for generator in (model._rng, model._predict_rng)],
            "python": random.getstate()[1],
            "numpy": np.random.get_state(legacy=False),
            "torch": th.get_rng_state().numpy(),
            "cuda": th.cuda.get_rng_state(model.device).numpy() if model.device.type == "cuda" else None,
        },
    }
    save(model, path, lambda file: BaseAlgorithm.save(model, file), state)


def load_checkpoint(cls: type[Model], path: PathLike, env: Any, device: th.device | str) -> Model:
    with open_zip(path) as archive:
        if "checkpoint.json" not in archive.namelist():
            raise ValueError(f"{path} is not a checkpoint; a model that save() wrote opens with load()")
        state = read_tree(archive, "checkpoint")
    check_format_version(path, "checkpoint", state["format_version"], CHECKPOINT_FORMAT)
    model = cls.load(path, env, device)
    vars(model).update(state["flags"])
    if isinstance(model.replay_buffer, AxiomReplayBuffer):
        model.replay_buffer.load_state_dict(state["buffer"])
    else:
        buffer = model.replay_buffer = pickle.loads(state["buffer"].tobytes())
        buffer.device = model.device
        if hasattr(buffer, "set_env"):
            buffer.set_env(model.env)
    if (normalizer := model.get_vec_normalize_env()) and model._saved_statistics:
        restore_statistics(normalizer, model._saved_statistics)
    generators = state["generators"]
    model._rng.bit_generator.state, model._predict_rng.bit_generator.state = generators["model"]
    random.setstate((3, tuple(generators["python"]), None))
    np.random.set_state(generators["numpy"])
    th.set_rng_state(th.from_numpy(generators["torch"]))
    if generators["cuda"] is not None and model.device.type == "cuda":
        th.cuda.set_rng_state(th.from_numpy(generators["cuda"]), model.device)
    if model.env is not None and model.seed is not None:
        model.env.seed(model.seed + model._lifetime_steps)  # The first seed would replay the run's first episodes.
    return model


def save_replay_buffer(model: "AxiomAlgorithm", path: Any) -> None:
    with _writing(path, "pkl") as file:
        save_to_pkl(file, model.replay_buffer)


def load_replay_buffer(model: "AxiomAlgorithm", buffer: AxiomReplayBuffer, path: Any) -> None:
    try:
        saved = load_from_pkl(path, model.verbose)
    except (pickle.UnpicklingError, EOFError) as error:
        raise ValueError(f"{path} is damaged or is not a saved replay buffer: {error}") from error
    if isinstance(saved, AxiomReplayBuffer):
        buffer.load_state_dict(saved.state_dict() | saved.state_of_rules)
        model._had_demos |= model.imitates
    else:
        model.add_transitions(saved)
