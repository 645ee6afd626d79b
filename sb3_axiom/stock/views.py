"""One view of any algorithm, ours or a stock one, so that export, the zoo and the callbacks need not ask whose it is."""

import json
import pickle
import zipfile
from collections.abc import Collection, Mapping
from contextlib import nullcontext, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import gymnasium as gym
import numpy as np
import torch as th
from sb3_contrib import MaskablePPO
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.save_util import json_to_data
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize

from sb3_axiom.checks import keyword_defaults
from sb3_axiom.envs.lean import LeanVecEnv
from sb3_axiom.envs.normalization import Statistics, statistics_of
from sb3_axiom.envs.pipeline import Pipeline, describe_pipeline
from sb3_axiom.envs.wrapper import wrap_env
from sb3_axiom.files import PathLike
from sb3_axiom.files.archive import open_archive
from sb3_axiom.learner import saving
from sb3_axiom.learner.config import Schema
from sb3_axiom.learner.own_state import restore_attributes
from sb3_axiom.learner.parts import method_of
from sb3_axiom.learner.summary import plain
from sb3_axiom.networks.preprocessing import Tensors
from sb3_axiom.networks.stages import Stages
from sb3_axiom.runtime.spaces.budget import Budget
from sb3_axiom.spaces import MASK_KEY, ActionCodec, ObservationCodec
from sb3_axiom.spaces.description import describe
from sb3_axiom.stock import arguments as stock_arguments
from sb3_axiom.stock import checkpoints as stock_checkpoints
from sb3_axiom.stock import policies as stock_policies

_NORMALIZER = "vecnormalize.pkl"


def is_axiom(cls: type) -> bool:
    """Whether a class is one of this package's algorithms, or a plugin's subclass of one."""
    return isinstance(getattr(cls, "_schema", None), Schema)


def view_of(subject: Any) -> "ModelView":
    """The view of a model, or of an algorithm's class for the questions that need no model."""
    cls, model = (subject, None) if isinstance(subject, type) else (type(subject), subject)
    return (ModelView if is_axiom(cls) else StockView)(cls, model)


class ModelView:
    """The questions, with the answers for our own classes."""

    vec_env_class: type[DummyVecEnv] = LeanVecEnv

    def __init__(self, cls: Any, model: Any) -> None:
        self.cls, self.model = cls, model
        self.has_replay_buffer = issubclass(cls, OffPolicyAlgorithm)
        #: Whether ``predict`` must be given the env's masks, and does not find them in the observation.
        self.asks_env_for_masks = issubclass(cls, MaskablePPO)

    # Of a class

    def defaults(self) -> dict[str, Any]:
        """Each optional argument of the constructor, with its default."""
        return self.cls.defaults()

    def resolve(self, policy: Any, arguments: dict[str, Any], sb3_defaults: bool) -> dict[str, Any]:
        """Check the constructor's arguments without an env, and give each optional one's value, if it is known yet."""
        # Some defaults follow from other arguments, so they are read from a model that has no env or network.
        make = self.cls.with_sb3_defaults if sb3_defaults else self.cls
        model = make(policy, None, _init_setup_model=False, **arguments)
        values = {key: plain(getattr(model, key, default)) for key, default in self.defaults().items()}
        values |= dict.fromkeys(model._axiom.progress.sought, "auto")
        for key in model._left_to_env():
            del values[key]
        return values | {"policy_kwargs": values["policy_kwargs"] or None, "replay_buffer_kwargs": None}

    def wrap_env(self, env: gym.Env, arguments: Mapping[str, Any] = {}) -> gym.Env:
        """An env as it must be to go into a VecEnv, for a model with these arguments."""
        return wrap_env(env, arguments.get("choose_from"), arguments.get("max_rows"))

    def read_normalizer(self, path: Path, beside: Path, was_normalized: bool) -> VecNormalize | None:
        """The ``VecNormalize`` of a zip that has no statistics of its own. ``beside`` is where its pickle may be."""
        return None

    def load(self, path: Path, device: str, normalizer: VecNormalize | None, pipeline: Pipeline | None) -> Any:
        """A model with no env. The last two arguments are for a zip that does not know them."""
        return self.cls.load(path, device=device)

    def start_from(self, path: Path, saver: type, env: VecEnv, arguments: dict[str, Any]) -> Any:
        """A model that goes on from a zip of the class ``saver``."""
        return (self.cls.load if is_axiom(saver) else self.cls.from_sb3)(path, env, **arguments)

    def load_checkpoint(self, path: PathLike, env: Any, device: str) -> Any:
        return self.cls.load_checkpoint(path, env, device=device)

    def overridable(self) -> Collection[str]:
        """What a caller may replace when loading."""
        return self.cls.defaults()

    def restore(self, data: dict[str, Any], state: Any, env: Any, device: Any, overrides: dict[str, Any]) -> Any:
        """A model with new weights, from its attributes and its ``declared_state``, which version 1 of a format lacks."""
        return saving.restore(self.cls, data, state, env, device, overrides)

    # Of a model

    @property
    def pipeline(self) -> Pipeline | None:
        """The wrappers of its env, or those that were saved with it."""
        return self.model._axiom.env_pipeline

    @property
    def met_unknown_wrappers(self) -> bool:
        """Whether it may have been trained behind wrappers of which there is no record, as SB3's zips keep none."""
        return self.pipeline is None and self.model._axiom.progress.lifetime_steps > 0

    @property
    def statistics(self) -> Statistics | None:
        """The statistics of its env's ``VecNormalize``, or those that were saved with it."""
        return self.model.vec_normalize_statistics()

    def at_rest(self) -> Any:
        """For a ``with`` block in which no other thread trains it."""
        return self.model.policy.shared.lock

    def info(self) -> dict[str, Any]:
        return method_of(self.model, "info")()

    def notes(self) -> list[str]:
        """What the last ``learn`` chose by itself."""
        return self.model._axiom.notes

    def declared_state(self) -> dict[str, Any]:
        return saving.declared_state(self.model)

    def take_up(self, overrides: Collection[str]) -> None:
        """After ``restore``, once it has its weights."""
        saving.take_up(self.model, overrides)

    def save(self, file: BinaryIO) -> None:
        """Write a zip that keeps ``pipeline`` and ``statistics``."""
        self.model.save(file)

    def save_checkpoint(self, path: PathLike) -> None:
        self.model.save_checkpoint(path)

    # Of its policy, for export

    @cached_property
    def codecs(self) -> tuple[ObservationCodec, ActionCodec]:
        """The observation as the policy takes it, and the action as it gives it."""
        observations, actions = describe(self.model.observation_space), describe(self.model.action_space, "action")
        return ObservationCodec(observations), ActionCodec(actions)

    @property
    def is_masked(self) -> bool:
        return self.codecs[0].mask is not None

    @property
    def budget(self) -> Budget | None:
        return next(
            (x.budget for x in self.constraints(self.model.policy) if isinstance(getattr(x, "budget", None), Budget)),
            None,
        )

    def stages(self, policy: Any) -> Stages | None:
        return policy.shared.stages

    def constraints(self, policy: Any) -> list[Any]:
        return list(policy.constraints.members.values())

    def is_feasible(self, policy: Any, seen: Tensors, mask: th.Tensor | None) -> list[th.Tensor]:
        """``[batch]`` flags that are all set where its constraints leave some action."""
        return policy.constraints.is_feasible(seen if mask is None else {**seen, MASK_KEY: mask})

    @property
    def squashes_actions(self) -> bool:
        """Whether its continuous outputs lie from -1 to 1, and not in the env's units."""
        return True

    def outputs(self, policy: Any, seen: Tensors, mask: th.Tensor | None) -> Tensors:
        """What a copy of the policy gives: ``parameters``, ``q_values`` or ``logits``, and ``quantiles``, as it has them."""
        return policy.decide(seen if mask is None else {**seen, MASK_KEY: mask}, quantiles=True)

    def spread(self, policy: Any, key: str) -> tuple[np.ndarray, np.ndarray] | None:
        """The mean and standard deviation of an input in training, if the policy keeps them."""
        part = policy.preprocessor.standardized.get(key)
        return (part.shift.numpy(), part.std.numpy()) if part is not None and part.count else None


class StockView(ModelView):
    """The answers for SB3's and sb3-contrib's own classes. A model keeps them in two attributes that SB3 lacks."""

    vec_env_class = DummyVecEnv

    def defaults(self) -> dict[str, Any]:
        return {parameter.name: parameter.default for parameter in stock_arguments.optional(self.cls)}

    def resolve(self, policy: Any, arguments: dict[str, Any], sb3_defaults: bool) -> dict[str, Any]:
        stock_arguments.check(self.cls, policy, arguments)
        return self.defaults()

    def wrap_env(self, env: gym.Env, arguments: Mapping[str, Any] = {}) -> gym.Env:
        return env

    def read_normalizer(self, path: Path, beside: Path, was_normalized: bool) -> VecNormalize | None:
        with open_archive(path) as archive:
            if _NORMALIZER in archive.namelist():
                return pickle.loads(archive.read(_NORMALIZER))
        if was_normalized and not beside.exists():
            raise ValueError(f"{path} was trained with normalize, and {beside} is missing")
        return stock_checkpoints.read_normalizer(beside) if beside.exists() else None

    def load(self, path: Path, device: str, normalizer: VecNormalize | None, pipeline: Pipeline | None) -> Any:
        # With no env there is no training, and HER's buffer would ask for one.
        no_buffer: dict[str, Any] = {"replay_buffer_class": None, "replay_buffer_kwargs": {}}
        model = self.cls.load(path, device=device, custom_objects=no_buffer)
        with open_archive(path) as archive, suppress(ImportError):  # Acting needs no buffer of the user's either.
            saved = {name: x for name, x in json.loads(archive.read("data")).items() if name in no_buffer}
            vars(model).update(json_to_data(json.dumps(saved)))
        model._saved_statistics = normalizer and statistics_of(normalizer)
        model.env_pipeline = getattr(model, "env_pipeline", None) or pipeline
        return model

    def start_from(self, path: Path, saver: type[BaseAlgorithm], env: VecEnv, arguments: dict[str, Any]) -> Any:
        if saver.policy_aliases != self.cls.policy_aliases:
            raise ValueError(f"{path} was trained by {saver.__name__}, and {self.cls.__name__} cannot go on from it")
        return self.cls.load(path, env, **arguments)

    def load_checkpoint(self, path: PathLike, env: Any, device: str) -> Any:
        return stock_checkpoints.load(self.cls, path, env, device)

    def overridable(self) -> Collection[str]:
        return {*keyword_defaults(self.cls, last=BaseAlgorithm), "policy_class"}

    def restore(self, data: dict[str, Any], state: Any, env: Any, device: Any, overrides: dict[str, Any]) -> Any:
        kept = {"env_pipeline": state["env_pipeline"], "_saved_statistics": state["statistics"]} if state else {}
        saved, model = dict(data), stock_checkpoints.restore(self.cls, data | kept, env, device)
        if state:  # Version 1 has its own state among the attributes, under names that are gone.
            restore_attributes(model, saved, self.overridable())
        return model

    @property
    def pipeline(self) -> Pipeline | None:
        model = self.model
        return getattr(model, "env_pipeline", None) if model.env is None else describe_pipeline(model.env)

    @property
    def met_unknown_wrappers(self) -> bool:
        return self.pipeline is None

    @property
    def statistics(self) -> Statistics | None:
        normalizer = self.model.get_vec_normalize_env()
        return getattr(self.model, "_saved_statistics", None) if normalizer is None else statistics_of(normalizer)

    def at_rest(self) -> Any:
        return nullcontext()

    def notes(self) -> list[str]:
        return []

    def info(self) -> dict[str, Any]:
        return stock_arguments.info(self.model)

    def declared_state(self) -> dict[str, Any]:
        return {"env_pipeline": self.pipeline, "statistics": self.statistics}

    def take_up(self, overrides: Collection[str]) -> None:
        """They were all there when it was set up."""

    def save(self, file: BinaryIO) -> None:
        self.model.env_pipeline = self.pipeline
        self.model.save(file)
        if (normalizer := self.model.get_vec_normalize_env()) is not None:
            with zipfile.ZipFile(file, "a") as archive:
                archive.writestr(_NORMALIZER, pickle.dumps(normalizer))

    def save_checkpoint(self, path: PathLike) -> None:
        stock_checkpoints.save(self.model, path)

    @cached_property
    def codecs(self) -> tuple[ObservationCodec, ActionCodec]:
        observations, actions = (stock_policies.from_zero(codec.description) for codec in super().codecs)
        return ObservationCodec(observations), ActionCodec(stock_policies.with_fractions(actions))

    @property
    def is_masked(self) -> bool:
        return self.asks_env_for_masks

    @property
    def squashes_actions(self) -> bool:
        return self.model.policy.squash_output

    def outputs(self, policy: Any, seen: Tensors, mask: th.Tensor | None) -> Tensors:
        return stock_policies.outputs(policy, self.codecs[0].from_arrays(seen), self.codecs[1])

    def stages(self, policy: Any) -> None:
        return None

    def constraints(self, policy: Any) -> list[Any]:
        return []

    def is_feasible(self, policy: Any, seen: Tensors, mask: th.Tensor | None) -> list[th.Tensor]:
        return []

    def spread(self, policy: Any, key: str) -> None:
        return None
