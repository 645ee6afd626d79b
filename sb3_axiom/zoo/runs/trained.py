"""Trained models: saving one with its statistics, and finding it and its environment again."""

import dataclasses
import json
import pickle
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import json_to_data
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_axiom import registry
from sb3_axiom.algorithms.base import AxiomAlgorithm
from sb3_axiom.algorithms.persistence import read_header
from sb3_axiom.algorithms.summary import plain
from sb3_axiom.archive import TooLargeError, open_archive
from sb3_axiom.envs.normalization import Statistics, statistics_of
from sb3_axiom.envs.pipeline import describe_pipeline
from sb3_axiom.files import PathLike, atomic_write
from sb3_axiom.zoo.config.blocks import Config
from sb3_axiom.zoo.config.experiment import Experiment
from sb3_axiom.zoo.config.hyperparameters import defaults, is_axiom
from sb3_axiom.zoo.config.registration import register_env
from sb3_axiom.zoo.runs.envs import make_vec_env, use_statistics
from sb3_axiom.zoo.runs.folder import Run, is_run

_STATISTICS = "vecnormalize.pkl"
_SCORE = "score.json"


def save_model(model: BaseAlgorithm, path: Path, score: float | None = None) -> None:
    """Write a model's zip atomically, with its evaluation score and its env's statistics of this moment inside."""
    is_stock = not is_axiom(type(model))
    if is_stock and model.env is not None:
        # As in our own zips, so that export knows of frame stacking and transposed images without an env.
        vars(model)["env_pipeline"] = describe_pipeline(model.env)
    with atomic_write(path) as file:
        model.save(file)  # type: ignore[arg-type]
        with zipfile.ZipFile(file, "a") as archive:
            if score is not None:
                archive.writestr(_SCORE, json.dumps(score))
            if is_stock and model.get_vec_normalize_env() is not None:
                archive.writestr(_STATISTICS, pickle.dumps(model.get_vec_normalize_env()))


def saved_score(path: Path) -> float:
    """The score that ``save_model`` was given."""
    with open_archive(path) as archive:
        return json.loads(archive.read(_SCORE))


@dataclass(frozen=True)
class Trained:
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
        if isinstance(self.model, AxiomAlgorithm):
            return self.model.vec_normalize_statistics()
        return statistics_of(self.vec_normalize) if self.vec_normalize else None

    def make_env(
        self, env_id: str | None = None, env_kwargs: Config | None = None, n_envs: int = 1, seed: int | None = None
    ) -> VecEnv:
        """The evaluation env: the run's wrappers, frame stacking and frozen statistics, with rewards as they are.

        :param env_id: Replaces the run's. A zip outside a run folder needs it.
        :param env_kwargs: Arguments of the environment that replace the run's.
        """
        experiment = evaluation_experiment(self.path, self.run, self.algo, env_id)
        if self.run is None and (stack := (getattr(self.model, "env_pipeline", None) or {}).get("frame_stack")):
            experiment.config["frame_stack"] = stack["n"]
        statistics, normalize = self.statistics, {}
        if statistics:
            keys = list(statistics["observations"])
            normalize = {"norm_obs": bool(keys), "clip_obs": statistics["clip_obs"], "epsilon": statistics["epsilon"]}
            if isinstance(self.model.observation_space, spaces.Dict):
                normalize["norm_obs_keys"] = keys
        experiment = dataclasses.replace(experiment, config={**experiment.config, "normalize": normalize or False})
        env = make_vec_env(experiment, n_envs, {**(experiment.eval_env_kwargs or {}), **(env_kwargs or {})})
        use_statistics(env, statistics)
        env.seed(seed)
        return env


def evaluation_experiment(path: Path, run: Run | None, algo: str, env_id: str | None) -> Experiment:
    """What a saved policy is evaluated in: its run's experiment, in this process, or else the bare ``env_id``."""
    if run is not None:
        return dataclasses.replace(run.experiment, env=env_id or run.experiment.env, vec_env="dummy")
    if env_id is None:
        raise ValueError(f"{path} is not in a run folder, so name its environment with --env")
    return Experiment(algo, env_id, {})


def run_of(path: Path) -> Run | None:
    """The run that a file lies in, if any."""
    return Run(path.parent) if is_run(path.parent) else None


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


def load_trained(source: PathLike, best: bool = False, device: str = "cpu", algo: str | None = None) -> Trained:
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
    _read_data(path)
    cls = registry.algorithm(algo)
    if is_axiom(cls):
        return Trained(cls.load(path, device=device), algo, path, None, run)
    # With no env there is no training, and HER's buffer would ask for one.
    no_buffer: Config = {"replay_buffer_class": None, "replay_buffer_kwargs": {}}
    model = cls.load(path, device=device, custom_objects=no_buffer)
    trained = Trained(model, algo, path, stock_vec_normalize(path), run)
    # A stock model is told what its run folder knows, in the attributes that ours have and that export reads.
    model._saved_statistics = trained.statistics
    if run and not getattr(model, "env_pipeline", None):
        model.env_pipeline = _pipeline(run.experiment.config)
    return trained


def _pipeline(config: dict[str, Any]) -> dict[str, Any]:
    """As much of ``describe_pipeline`` as a config tells."""

    def names(key: str) -> list[str]:
        dotted = [name for entry in config.get(key, []) for name in ([entry] if isinstance(entry, str) else entry)]
        return [name.replace(":", ".").rpartition(".")[2] for name in reversed(dotted)]

    frame_stack = {"n": config["frame_stack"]} if config.get("frame_stack") else None
    return {"vec_wrappers": names("vec_env_wrapper"), "wrappers": names("env_wrapper"), "frame_stack": frame_stack}


def stock_vec_normalize(path: Path) -> VecNormalize | None:
    """The ``VecNormalize`` in a stock model's zip, else the one in its run folder, else the one beside it."""
    with open_archive(path) as archive:
        if _STATISTICS in archive.namelist():
            return pickle.loads(archive.read(_STATISTICS))
    run = run_of(path)
    file = run.statistics if run else path.with_name(_STATISTICS)
    if file.exists():
        return pickle.loads(file.read_bytes())
    if run and run.experiment.config.get("normalize"):
        raise ValueError(f"{path} was trained with normalize, and {file} is missing")
    return None


def _read_data(path: Path) -> dict[str, Any]:
    try:
        with open_archive(path) as archive:
            data = json.loads(archive.read("data"))
        data["observation_space"]
    except TooLargeError:
        raise
    except (zipfile.BadZipFile, KeyError, TypeError, ValueError):
        raise ValueError(f"{path} is damaged, or is not the zip of a model") from None
    return data


def algorithm_of(path: Path) -> str:
    """The name of the algorithm that saved a zip. SB3 records no class, so it is told by its policy and arguments."""
    data = _read_data(path)
    classes: dict[str, Any] = registry.algorithms()
    if header := read_header(path):
        # A subclass that is not installed has the weights of the class that it extends.
        own = [name for name, cls in classes.items() if plain(cls) == header["class"]]
        return (own or [name for name, cls in classes.items() if cls.__name__ == header["family"]])[0]
    policy = json_to_data(json.dumps({"policy_class": data["policy_class"]})).get("policy_class", object)
    fits = {
        name: sum(1 if key in data else -1 for key in defaults(cls))
        for name, cls in classes.items()
        if issubclass(policy, tuple(cls.policy_aliases.values()))
    }
    if not fits:
        raise ValueError(f"no installed algorithm has the policy of {path}, {policy.__name__}; name one with --algo")
    if "sb3_ddpg" in fits and data.get("policy_delay") == 1 and data.get("target_noise_clip") == 0:
        return "sb3_ddpg"
    return max(fits, key=fits.__getitem__)
