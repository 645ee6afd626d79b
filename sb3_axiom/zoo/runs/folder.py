"""A run's folder, laid out as RL Zoo's."""

import dataclasses
import json
import os
import re
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from sb3_axiom.files import PathLike, atomic_write, check_format_version
from sb3_axiom.files.partials import partial_path
from sb3_axiom.zoo.config.blocks import CLASS_LISTS, ZOO_KEYS, tidy
from sb3_axiom.zoo.config.experiment import Experiment, file_name
from sb3_axiom.zoo.config.paths import map_paths
from sb3_axiom.zoo.config.yaml_files import read_yaml, write_yaml

FORMAT_VERSION = 1


class Run:
    """The files of one run, of this package or of RL Zoo.

    :param folder: The run's folder, ``<log folder>/<algo>/<env>_<n>``.
    """

    def __init__(self, folder: PathLike) -> None:
        self.folder = Path(folder)
        args_file = _args_file(self.folder)
        if args_file is None:
            raise ValueError(f"{folder} is not a run folder, such as logs/dqn/CartPole-v1_1: it has no <env>/args.yml")
        self._config = args_file.with_name("config.yml")
        args, config = (read_yaml(path, objects=True) for path in (args_file, self._config))
        keys = set(args) if isinstance(config, dict) and isinstance(args, dict) else set()
        # Our keys are sorted, so a file that was cut short lacks the last.
        if not {"algo", "env"} <= keys or ("class" in keys and "verbose" not in keys):
            raise ValueError(f"{args_file} or the config.yml beside it is damaged")
        self.from_rl_zoo = "format_version" not in args
        check_format_version(args_file, "run", args.get("format_version", 0), FORMAT_VERSION)
        if self.from_rl_zoo:
            self.experiment = _rl_zoo_experiment(args, config, self._config)
        else:
            options = {each.name: args[each.name] for each in dataclasses.fields(Experiment) if each.name in args}
            self.experiment = Experiment(config=config, **options)
            if args.get("started_in", os.getcwd()) != os.getcwd():  # From here a relative path means another file.
                self.experiment = _absolute(self.experiment, args["started_in"])
        self.model = self.folder / f"{args_file.parent.name}.zip"
        self.statistics = args_file.with_name("vecnormalize.pkl")
        self.best_model = self.folder / "best_model.zip"
        self.checkpoint = self.folder / "checkpoint.zip"
        self.replay_buffer = self.folder / "replay_buffer.pkl"
        self.evaluations = self.folder / "evaluations.npz"
        self.progress = self.folder / "progress.json"
        self.onnx = self.folder / "policy.onnx"
        self.safetensors = self.folder / "policy.safetensors"
        self.curve = self.folder / "curve.png"
        self.findings = self.folder / "findings.json"
        self._result = self.folder / "result.json"

    @classmethod
    def create(cls, experiment: Experiment, log_folder: PathLike) -> "Run":
        """Make the next free folder. It appears whole, so a run that is killed at any moment can be resumed."""
        parent = Path(log_folder) / experiment.algo
        args = dataclasses.asdict(experiment)
        config = args.pop("config")
        name = f"{experiment.cls.__module__}.{experiment.cls.__qualname__}"
        args |= {"format_version": FORMAT_VERSION, "class": name}
        if _absolute(experiment, os.getcwd()) != experiment:
            args["started_in"] = os.getcwd()
        with partial_path(parent / experiment.env_name) as staged:
            write_yaml(staged / experiment.env_name / "args.yml", args)
            write_yaml(staged / experiment.env_name / "config.yml", config)
            while True:
                folder = parent / f"{experiment.env_name}_{latest_number(parent, experiment.env) + 1}"
                try:
                    return cls(staged.rename(folder))
                except OSError:
                    if not folder.exists():  # Otherwise another run took the number first.
                        raise

    @property
    def result(self) -> dict[str, Any] | None:
        """The summary that is written last of all, or None while the run has no whole one."""
        with suppress(FileNotFoundError, ValueError):
            result = json.loads(self._result.read_bytes())
            return result if isinstance(result, dict) else None
        return None

    def final_files(self) -> list[Path]:
        """Those of its files that are written only once training has ended."""
        files = (self.model, self.onnx, self.safetensors, self.replay_buffer, self._result)
        return [path for path in files if path.exists()]

    def finish(self, result: dict[str, Any]) -> None:
        with atomic_write(self._result) as file:
            file.write(json.dumps(result, indent=2).encode())
        with suppress(PermissionError):  # On Windows a reader may have it open, and it does no harm.
            self.checkpoint.unlink(missing_ok=True)

    def reopen(self, budget: int) -> None:
        """Give the run another budget, and mark it as unfinished."""
        self._result.unlink(missing_ok=True)
        write_yaml(self._config, read_yaml(self._config) | {"n_timesteps": budget})
        self.experiment.config["n_timesteps"] = budget

    def snapshot(self, step: int) -> Path:
        return self.folder / f"rl_model_{step}_steps.zip"


def _args_file(folder: Path) -> Path | None:
    return next((file for file in sorted(folder.glob("*/args.yml")) if file.with_name("config.yml").exists()), None)


def _absolute(experiment: Experiment, start: str) -> Experiment:
    """With the paths among the arguments of its env, wrappers and callbacks read from the folder ``start``."""
    config, eval_env_kwargs = dict(experiment.config), map_paths(experiment.eval_env_kwargs, start, str)
    config |= {key: map_paths(config[key], start, str) for key in ("env_kwargs", *CLASS_LISTS) if key in config}
    return dataclasses.replace(experiment, config=config, eval_env_kwargs=eval_env_kwargs)


def _rl_zoo_experiment(args: dict[str, Any], config: dict[str, Any], file: Path) -> Experiment:
    algo = args["algo"].removeprefix("axiom_") if args["algo"].startswith("axiom_") else f"sb3_{args['algo']}"
    config["env_kwargs"] = args.get("env_kwargs") or config.get("env_kwargs")
    for key, value in config.items():
        try:
            config |= tidy({key: value}, Path())
        except ValueError as error:  # RL Zoo runs any code. That matters only where the env is made from it.
            if key in ("env_kwargs", "monitor_kwargs", "env_wrapper", "vec_env_wrapper"):
                raise ValueError(f"{file}: {error}") from None
    config = {key: value for key, value in config.items() if value or key not in ZOO_KEYS}
    return Experiment(algo, args["env"], config, gym_packages=args.get("gym_packages", []))


def is_run(folder: Path) -> bool:
    return _args_file(folder) is not None


def latest_number(algo_folder: Path, env_id: str) -> int:
    """The highest ``n`` among the folders ``<env>_<n>``, or 0."""
    found = (re.fullmatch(rf"{re.escape(file_name(env_id))}_(\d+)", path.name) for path in algo_folder.glob("*"))
    return max((int(match[1]) for match in found if match), default=0)


def find_runs(folder: PathLike) -> list[Run]:
    """The run in a folder, or every run below it. One that cannot be read is left out, with a warning."""
    runs, faults = [], []
    for each in sorted({file.parent.parent for file in Path(folder).rglob("args.yml")}):
        try:
            runs += [Run(each)] if is_run(each) and each.suffix != ".partial" else []
        except (ValueError, OSError) as error:
            faults.append(error)
    if not runs:
        raise faults[0] if faults else ValueError(f"there is no run in or below {folder}")
    for fault in faults:
        warnings.warn(f"a run is left out: {fault}", stacklevel=2)
    return runs
