"""Trained models: saving one with its statistics, and finding it and its environment again."""

import dataclasses
import json
import math
import warnings
import zipfile
import zlib
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_axiom import registry
from sb3_axiom.envs.normalization import Statistics
from sb3_axiom.envs.pipeline import active_wrappers, describe_pipeline
from sb3_axiom.files import PathLike, atomic_write
from sb3_axiom.files.archive import open_archive
from sb3_axiom.files.fit_folder import ESTIMATE
from sb3_axiom.stock.views import view_of
from sb3_axiom.stock.zips import algorithm_of, read_attributes
from sb3_axiom.zoo.config.blocks import Config, tidy
from sb3_axiom.zoo.config.experiment import Experiment
from sb3_axiom.zoo.config.hyperparameters import class_list
from sb3_axiom.zoo.config.registration import register_env
from sb3_axiom.zoo.runs.envs import make_vec_env, use_statistics, was_stacked_last
from sb3_axiom.zoo.runs.folder import Run, is_run

_SCORE, _MEANS = "score.json", "means.json"
# Wrappers that a model's own record of them is enough to replace.
_REBUILT = ("VecNormalize", "VecFrameStack", "VecTransposeImage")


def save_model(
    model: BaseAlgorithm, path: Path, score: float | None = None, means: dict[str, float] | None = None
) -> None:
    """Write a model's zip atomically, with its env's statistics of this moment inside.

    :param score: In its evaluation, the mean of ``best_on`` or else of the return.
    :param means: Those of all the evaluation's columns.
    """
    with atomic_write(path) as file:
        view_of(model).save(file)
        if score is not None:
            with zipfile.ZipFile(file, "a") as archive:
                archive.writestr(_SCORE, json.dumps(score))
                archive.writestr(_MEANS, json.dumps(means))


def is_whole(path: Path) -> bool:
    """Whether a model's zip is there, with every byte as it was written."""
    with suppress(FileNotFoundError, zipfile.BadZipFile, zlib.error, EOFError), open_archive(path) as archive:
        return "data" in archive.namelist() and archive.testzip() is None
    return False


def best_score(run: Run) -> float:
    """The score of the run's best model."""
    if is_whole(run.best_model):
        with suppress(KeyError), open_archive(run.best_model) as archive:
            return json.loads(archive.read(_SCORE))
    if run.best_model.exists():
        warnings.warn(f"{run.best_model} is damaged, so the run's best model so far is lost", stacklevel=2)
    return -math.inf


def best_means(run: Run) -> dict[str, float] | None:
    """The means in the evaluation of the run's best model. A zip of an earlier release has only its score."""
    if is_whole(run.best_model):
        with suppress(KeyError), open_archive(run.best_model) as archive:
            return json.loads(archive.read(_MEANS))
    return None


@dataclass(frozen=True)
class EnvChoice:
    """What the user says of the env that a saved policy is to play in. The fields are ``make_env``'s arguments."""

    env_id: str | None = None
    env_kwargs: Config | None = None
    wrappers: list[Any] | None = None

    def experiment(self, path: Path, run: Run | None, algo: str) -> Experiment:
        """What the policy at ``path`` is evaluated in: its run's experiment, or else the bare env, with these changes."""
        if run is None and self.env_id is None:
            raise ValueError(f"{path} is not in a run folder, so name its environment with --env")
        base = run.experiment if run else Experiment(algo, str(self.env_id), {})
        config = dict(base.config)
        if self.wrappers is not None:
            given = tidy({"env_wrapper": self.wrappers}, Path())
            config |= {"env_wrapper": [], "vec_env_wrapper": []}
            for entry, (cls, _) in zip(given["env_wrapper"], class_list(given, "env_wrapper"), strict=True):
                is_vec = isinstance(cls, type) and issubclass(cls, VecEnv)
                config["vec_env_wrapper" if is_vec else "env_wrapper"].append(entry)
        env_kwargs = {**(base.eval_env_kwargs or {}), **(self.env_kwargs or {})}
        # --eval-env-kwargs need an --eval-freq above 0.
        experiment = dataclasses.replace(base, vec_env="dummy", eval_freq=1, eval_env_kwargs=env_kwargs)
        return dataclasses.replace(experiment, algo=algo, env=self.env_id or base.env, config=config)

    def check_wrappers(self, path: Path, run: Run | None, needed: list[str], env: VecEnv) -> None:
        """Refuse an env that lacks wrappers of the policy's, unless a run or the user has said which it should have.

        A file knows only their names. So they cannot be built from it, and nothing that it names is imported.
        """
        missing = Counter(needed) - Counter([*active_wrappers(describe_pipeline(env)), *_REBUILT])
        if not missing or (run and run.from_rl_zoo):  # There the names are the config's, and some are of functions.
            return
        problem = f"{path} was trained behind {', '.join(missing)}, which this env lacks"
        if run or self.wrappers is not None:
            warnings.warn(problem, stacklevel=3)
            return
        env.close()
        raise ValueError(
            f"{problem}; give each with its arguments, innermost first, as in --wrappers "
            '"gymnasium.wrappers.RescaleAction: {min_action: 0, max_action: 1}", or --wrappers alone to play without'
        )


@dataclass(frozen=True)
class SavedModel:
    """A model read from a zip.

    :param algo: Its algorithm's name.
    :param vec_normalize: What a stock model was trained under, attached to no env. Ours carry their own statistics.
    :param run: The run that the zip lies in. ``run.experiment.config`` has its frame stacking and wrappers.
    """

    model: BaseAlgorithm
    algo: str
    path: Path
    vec_normalize: VecNormalize | None
    run: Run | None

    @property
    def statistics(self) -> Statistics | None:
        """The ``VecNormalize`` statistics that it was trained with, wherever they were kept."""
        return view_of(self.model).statistics

    def make_env(
        self,
        env_id: str | None = None,
        env_kwargs: Config | None = None,
        n_envs: int = 1,
        seed: int | None = None,
        wrappers: list[Any] | None = None,
    ) -> VecEnv:
        """The evaluation env: the run's wrappers, frame stacking and frozen statistics, with rewards as they are.

        :param env_id: Replaces the run's. A zip outside a run folder needs it.
        :param env_kwargs: Arguments of the environment that replace the run's.
        :param wrappers: Replace the run's: entries as under a config's ``env_wrapper`` and ``vec_env_wrapper``.
        """
        choice, pipeline = EnvChoice(env_id, env_kwargs, wrappers), view_of(self.model).pipeline or {}
        experiment = choice.experiment(self.path, self.run, self.algo)
        if self.run is None and (stack := pipeline.get("frame_stack")):
            experiment.config["frame_stack"] = stack["n"]
        statistics, normalize = self.statistics, {}
        if statistics:
            keys = list(statistics["observations"])
            normalize = {"norm_obs": bool(keys), "clip_obs": statistics["clip_obs"], "epsilon": statistics["epsilon"]}
            if isinstance(self.model.observation_space, spaces.Dict):
                normalize["norm_obs_keys"] = keys
        experiment = dataclasses.replace(experiment, config={**experiment.config, "normalize": normalize or False})
        stack_last = was_stacked_last(statistics, self.model.observation_space)
        env = make_vec_env(experiment, n_envs, experiment.eval_env_kwargs, stack_last)
        choice.check_wrappers(self.path, self.run, active_wrappers(pipeline), env)
        use_statistics(env, statistics)
        env.seed(seed)
        return env


def run_of(path: Path) -> Run | None:
    """The run that a file lies in, if any. A fit's folder is only data, so no config in it is followed."""
    return Run(path.parent) if is_run(path.parent) and not (path.parent / ESTIMATE).exists() else None


def find_model(source: PathLike, best: bool = False) -> Path:
    """The zip that a run folder or a file's name stands for."""
    path = Path(source)
    if path.is_dir():
        run = Run(path)
        if not best and not run.model.exists():
            raise ValueError(f"{path} is unfinished; finish it with train --resume, or name one of its zips")
        path = run.best_model if best else run.model
    elif best:
        raise ValueError(f"--load-best needs a run folder, and {path} is not one")
    found = next((each for each in (path, Path(f"{path}.zip")) if each.is_file()), None)
    if found is None:
        raise FileNotFoundError(f"there is no file or folder {path}")
    if found.suffix.lower() in (".onnx", ".safetensors"):
        raise ValueError(f"{found} is an exported file; give the run folder or the model's zip that it came from")
    return found


def load_trained(source: PathLike, best: bool = False, device: str = "cpu", algo: str | None = None) -> SavedModel:
    """Load a model of any installed algorithm, with no environment. Like SB3's ``load``, it unpickles.

    :param source: A run folder, of this package or of RL Zoo, or a model's zip.
    :param best: Take the folder's ``best_model.zip``, and not the final model.
    :param algo: The algorithm's name, where the zip should not be trusted to tell.
    """
    path = find_model(source, best)
    run = run_of(path)
    if run is not None:
        register_env(run.experiment.env, run.experiment.gym_packages)
    algo = algo or (run.experiment.algo if run else algorithm_of(path))
    read_attributes(path)  # Refuses a damaged zip.
    cls = registry.algorithm(algo)
    normalizer = saved_normalizer(cls, path, run)
    model = view_of(cls).load(path, device, normalizer, _pipeline(run.experiment.config) if run else None)
    return SavedModel(model, algo, path, normalizer, run)


def _pipeline(config: dict[str, Any]) -> dict[str, Any]:
    """As much of ``describe_pipeline`` as a config tells."""

    def names(key: str) -> list[str]:
        dotted = [name for entry in config.get(key, []) for name in ([entry] if isinstance(entry, str) else entry)]
        return [name.replace(":", ".").rpartition(".")[2] for name in reversed(dotted)]

    frame_stack = {"n": config["frame_stack"]} if config.get("frame_stack") else None
    return {"vec_wrappers": names("vec_env_wrapper"), "wrappers": names("env_wrapper"), "frame_stack": frame_stack}


def saved_normalizer(cls: type, path: Path, run: Run | None) -> VecNormalize | None:
    """The ``VecNormalize`` of a zip that has no statistics of its own: from its run folder, or else from beside it."""
    beside = run.statistics if run else path.with_name("vecnormalize.pkl")
    return view_of(cls).read_normalizer(path, beside, bool(run and run.experiment.config.get("normalize")))
