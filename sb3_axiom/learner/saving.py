"""What a model stores, and how it comes back: its arguments, its declared state and its weights."""

import pickle
import warnings
from abc import abstractmethod
from collections.abc import Collection, Iterable
from dataclasses import asdict
from functools import partial
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.save_util import load_from_pkl, recursive_setattr, save_to_pkl
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import get_system_info
from stable_baselines3.common.vec_env import VecEnv

from sb3_axiom.checks import check_names
from sb3_axiom.envs.normalization import Statistics, hand_over, restore_statistics, statistics_of
from sb3_axiom.envs.vec import fitted_env
from sb3_axiom.files import PathLike
from sb3_axiom.learner import files, migration
from sb3_axiom.learner.collector import Collector
from sb3_axiom.learner.progress import FallingRate, Progress
from sb3_axiom.learner.spec import AlgorithmSpec
from sb3_axiom.learner.summary import LOCAL, library_versions, plain
from sb3_axiom.policies.base import uncompiled
from sb3_axiom.replay import AxiomReplayBuffer
from sb3_axiom.spaces import Codebook

Self = TypeVar("Self", bound="Saved")

_SWITCHES = ("double", "dueling", "noisy", "per", "n_steps", "trap_aware", "normalize_obs", "mixed_precision")
_LOCAL = ("demos", *LOCAL)
#: What ``declared_state`` stands for, and what building a model makes again.
_NOT_PICKLED = (
    *("progress", "policy_name", "env_pipeline", "_saved_statistics", "demos", "lr_schedule", "collector", "updater"),
    *("rng", "_predict_rng", "_named", "_is_built", "_is_learning", "_logger_options", "_absent_env", "codebook"),
)


class Saved(AlgorithmSpec):
    """The calls of ``AxiomAlgorithm`` that write and read files."""

    #: What a file that lacks one of these attributes, being older than it, was saved with.
    implied_attributes: ClassVar[dict[str, Any]] = {}

    collector: Collector
    #: None for a policy class of the user's.
    policy_name: str | None
    #: The wrappers of the env it was last given; see ``describe_pipeline``.
    env_pipeline: dict[str, Any] | None = None
    #: The statistics of the VecNormalize it was saved under; ``vec_normalize_statistics()`` gives those in force.
    _saved_statistics: Statistics | None = None
    #: For a model that was made from a log: how that log's columns stand for its observations and actions.
    codebook: Codebook | None = None

    @abstractmethod
    def _attach(self, env: VecEnv) -> None: ...

    @abstractmethod
    def _make_buffer(self) -> ReplayBuffer: ...

    @abstractmethod
    def add_transitions(self, data: Any) -> None: ...

    @classmethod
    def family(cls) -> str:
        """The name of the first class to give it its networks: one of ours that it extends, or else a plugin's own."""
        classes = [base for base in cls.__mro__ if issubclass(base, Saved)]
        ours = [base for base in classes if base.__module__.startswith("sb3_axiom.algorithms.")]
        is_concrete = not ours[0].__name__.endswith("Algorithm")
        return (ours[0] if is_concrete else classes[max(classes.index(ours[0]) - 1, 0)]).__name__

    def vec_normalize_statistics(self) -> Statistics | None:
        """The statistics of the env's ``VecNormalize`` or, failing that, those that were saved with the model."""
        return self._saved_statistics if self._vec_normalize_env is None else statistics_of(self._vec_normalize_env)

    def _take_statistics(self, statistics: Statistics | None) -> None:
        self._saved_statistics = statistics
        hand_over(statistics, self._vec_normalize_env, self._n_updates > 0)

    def declared_state(self) -> dict[str, Any]:
        """All that files store of the learner beside its arguments, SB3's own attributes and the weights, as JSON."""
        return {
            "progress": asdict(self.progress),
            # Among the attributes it is only a number.
            "falling_rate": [rate.start, rate.end] if isinstance(rate := self.learning_rate, FallingRate) else None,
            "policy_name": self.policy_name,
            "env_pipeline": self.env_pipeline,
            "statistics": self.vec_normalize_statistics(),
            "codebook": self.codebook and self.codebook.to_dict(),
        }

    def info(self) -> dict[str, Any]:
        """The algorithm, its switches and hyperparameters, spaces, parameter count, steps, episodes and versions."""
        policy, actions, progress = self.policy, self.policy.action_codec, self.progress
        values = {name: getattr(self, name) for name in self.defaults() if name not in _LOCAL and hasattr(self, name)}
        targets = {x for phase in self.phases() if phase.target is not None for x in phase.target.parameters()}
        info = {
            "algorithm": type(self).__name__,
            "policy": self.policy_name or type(policy).__name__,
            "switches": {**{name: values[name] for name in _SWITCHES if name in values}, "demos": progress.had_demos},
            "hyperparameters": values,
            "observation_space": policy.observation_codec.description,
            "action_space": actions.description,
            "n_parameters": sum(parameter.numel() for parameter in policy.parameters() if parameter not in targets),
            "steps": progress.lifetime_steps,
            "episodes": progress.lifetime_episodes,
            "updates": self._n_updates,
            "versions": library_versions(),
        }
        if actions.ownership is not None:
            info["parameters_of_each_choice"] = [leaf.name for leaf in actions.leaves if leaf.kind == "box"]
        return plain(info)

    # Models

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), *_NOT_PICKLED, *(["policy_class"] if self.policy_name else [])]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        policy = uncompiled(self.policy)
        owners = {"": self} | dict(policy.named_modules(prefix="policy"))
        paths = {
            id(x): f"{path}.{name}".lstrip(".") for path, owner in owners.items() for name, x in vars(owner).items()
        }
        if lost := [phase.name for phase in self.phases() if id(phase.optimizer) not in paths]:
            raise ValueError(
                f"the optimiser of phase {lost[0]!r} would not be saved; make it an attribute of the policy"
            )
        return ["policy", *dict.fromkeys(paths[id(phase.optimizer)] for phase in self.phases())], []

    def save(self, path: Any, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """As in SB3, but atomic, and with the statistics of the env's ``VecNormalize``. Demonstrations are left out."""
        files.write_model(path, partial(BaseAlgorithm.save, self, exclude=exclude, include=include), self._header())

    def _header(self) -> dict[str, Any]:
        return {
            "class": plain(type(self)),
            "family": self.family(),
            "info": self.info(),
            "state": self.declared_state(),
        }

    @classmethod
    def load(
        cls: type[Self],
        path: Any,
        env: GymEnv | str | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **overrides: Any,
    ) -> Self:
        """As in SB3, with ``overrides`` checked as the constructor checks its arguments.

        A following ``learn()`` fine-tunes: exploration stays at its final value unless an override sets its start, and
        the warm-up acts from the policy. With ``reset_num_timesteps=False`` it goes on with the saved run's schedules.
        """
        check_names(f"{cls.__name__}.load", overrides, cls.defaults())
        header, lineage = files.read_header(path), [base.__name__ for base in cls.__mro__]
        if header is None:
            raise ValueError(
                f"{path} was not saved by sb3-axiom; for a model of SB3's own, use {cls.__name__}.from_sb3"
            )
        if header["family"] not in lineage:
            raise ValueError(f"{path} holds an {header['family']}; load it with that class, not {cls.__name__}")
        if header["class"].rpartition(".")[2] not in lineage and not header["class"].startswith("sb3_axiom.compat."):
            warnings.warn(
                f"{path} was saved by {header['class']}; as an {cls.__name__} it may train differently", stacklevel=2
            )
        custom_objects = custom_objects or {}
        overrides = {name: value for name, value in custom_objects.items() if name in cls.defaults()} | overrides
        if print_system_info:
            print("== CURRENT SYSTEM INFO ==")
            get_system_info()
        # The saved switches are read as they are, to be compared. Saved policy_kwargs may be what does not unpickle.
        replaced = {
            name: x for name, x in custom_objects.items() if name == "policy_kwargs" or name not in cls._structural()
        }
        data, parameters, variables = files.read_zip(
            path, device=device, custom_objects=replaced, print_system_info=print_system_info
        )
        if force_reset and env is not None:
            data["_last_obs"] = None
        model = cls.restore(data, header.get("state"), env, device, overrides)
        model._replace_unfit_optimizers(parameters)
        try:
            model.set_parameters(parameters, device=device)
        except RuntimeError as error:
            raise ValueError(f"the saved weights do not fit policy_kwargs={model.policy_kwargs}: {error}") from error
        for name in model._get_torch_save_params()[1]:  # A subclass's loose tensors.
            if variables.get(name) is not None:
                recursive_setattr(model, f"{name}.data", variables[name].data)
        model.take_up(overrides)
        return model

    def _replace_unfit_optimizers(self, saved: dict[str, Any]) -> None:
        """The state of one that the user put in the place of the policy's own may be of other parameters, or another kind."""

        def outline(state: dict[str, Any]) -> Any:
            return [(len(group["params"]), "betas" in group) for group in state["param_groups"]]

        for name, own in self.get_parameters().items():
            if "param_groups" in own and name in saved and outline(saved[name]) != outline(own):
                saved[name] = own
                warnings.warn(
                    f"the saved {name} is not the one that policy_kwargs describes, so a new one of those takes its place",
                    stacklevel=3,
                )

    @classmethod
    def _structural(cls) -> list[str]:
        """The arguments that shape the weights."""
        return [name for name, declared in cls.arguments.items() if declared.changes == "never"]

    @classmethod
    def restore(
        cls: type[Self],
        data: dict[str, Any],
        state: dict[str, Any] | None,
        env: Any,
        device: Any,
        overrides: dict[str, Any],
    ) -> Self:
        """A model from saved attributes and a ``declared_state``. Its weights come next, and then ``take_up``."""
        is_version_1, state = not state, state or migration.take_state(data)
        data = cls.implied_attributes | data
        if state["falling_rate"]:
            data["learning_rate"] = FallingRate(*state["falling_rate"])
        for name in overrides.keys() & cls._structural() & data.keys():
            if plain(overrides[name] or {}) != plain(data[name] or {}):
                raise ValueError(
                    f"{name} shapes the weights and cannot change on loading: the model has {data[name]!r}"
                )
        make: Any = cls
        model = make(state["policy_name"] or data["policy_class"], None, device=device, _init_setup_model=False)
        vars(model).update(data | overrides, progress=Progress(**state["progress"]), env_pipeline=state["env_pipeline"])
        model._saved_statistics = state["statistics"]
        if state.get("codebook"):
            model.codebook = Codebook.from_dict(state["codebook"])
        if is_version_1:
            migration.spell_out_network(model)
        model._check_arguments(overrides)
        if env is not None:
            env = model._wrap_env(env, model.verbose)
            env = fitted_env(env, model.observation_space, model.action_space)
            if env.num_envs != model.n_envs:
                model._last_obs = None
            model._attach(env)
            model._take_statistics(state["statistics"])
        model._setup_model()
        return model

    def take_up(self, overrides: Collection[str]) -> None:
        """The last step of loading: go over to fine-tuning, and let each override act as if it had been assigned."""
        self.progress.is_fine_tuning = self.progress.keeps_final_exploration = self._n_updates > 0
        for name, declared in self.arguments.items():
            if name in overrides and declared.then:
                declared.then(self)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        saved: Any = self.replay_buffer
        if hasattr(saved, "state_of_rules"):  # A pickled buffer has lost the model's rules.
            self.replay_buffer = self._make_buffer()
            self.replay.own("pickling").take_over(saved)
            self._take_up_n_steps(False)

    # Checkpoints and replay buffers

    def save_checkpoint(self, path: PathLike) -> None:
        """Save the whole learner in one file, atomically: what ``save`` does, the replay buffer and the generators."""
        generators = files.generator_states((self.rng, self._predict_rng), self.device)
        checkpoint: dict[str, Any] = {"buffer": self.replay.state_dict(), "generators": generators}
        checkpoint["frozen"] = [name for name, x in self.policy.named_parameters() if not x.requires_grad]
        files.write_model(path, partial(BaseAlgorithm.save, self), self._header(), checkpoint)

    @classmethod
    def load_checkpoint(
        cls: type[Self], path: PathLike, env: GymEnv | str | None = None, device: th.device | str = "auto"
    ) -> Self:
        """The learner as ``save_checkpoint`` found it. Go on with ``learn(remaining, reset_num_timesteps=False)``."""
        checkpoint, model = files.read_checkpoint(path), cls.load(path, env, device)
        header: Any = files.read_header(path)
        saved = header["state"]["progress"] if "state" in header else migration.progress_of(checkpoint["flags"])
        vars(model.progress).update(saved)
        for name in checkpoint.get("frozen", ()):
            model.policy.get_parameter(name).requires_grad_(False)
        if isinstance(checkpoint["buffer"], np.ndarray) and not model._has_stock_buffer:
            # For hindsight, release 0.1 had SB3's own buffer, whose pickle holds all else.
            model.replay_buffer = object.__new__(model.replay_buffer_class)
            vars(model.replay_buffer).update(device=model.device, env=model.env)
        model.replay.load_state_dict(checkpoint["buffer"])
        if (normalizer := model.get_vec_normalize_env()) and model._saved_statistics:
            restore_statistics(normalizer, model._saved_statistics)
            model.collector.resumes = True
        files.restore_generators(checkpoint["generators"], (model.rng, model._predict_rng), model.device)
        if model.env is not None and model.seed is not None:
            # The first seed would replay the first episodes.
            model.env.seed(model.seed + model.progress.lifetime_steps)
        return model

    def save_replay_buffer(self, path: Any) -> None:
        """As in SB3, but atomic. Demonstrations and priorities are part of it."""
        with files.writing(path, "pkl") as file:
            save_to_pkl(file, self.replay_buffer)

    def load_replay_buffer(self, path: Any, truncate_last_traj: bool = True) -> None:
        """Take over a saved buffer's contents, ours or SB3's. The settings stay this model's."""
        if vars(self).get("replay_buffer") is None:
            self.replay_buffer = self._make_buffer()
            self._take_up_n_steps(False)
        try:
            if self._has_stock_buffer:
                super().load_replay_buffer(path, truncate_last_traj)
            elif isinstance(saved := load_from_pkl(path, self.verbose), AxiomReplayBuffer):
                self.replay.own("load_replay_buffer").take_over(saved)
                if truncate_last_traj and self._relabels:
                    self.replay.own("load_replay_buffer").truncate_last_trajectory()  # type: ignore[union-attr]
            else:
                self.add_transitions(saved)
        except (pickle.UnpicklingError, EOFError) as error:
            raise ValueError(f"{path} is damaged or is not a saved replay buffer: {error}") from error
        self.progress.had_demos |= self.imitates
        self.progress.scaling_is_due = True
