"""Training a run to the end of its budget, from nothing or from its checkpoint."""

import dataclasses
import pickle
import shutil
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.logger import HumanOutputFormat, KVWriter, Logger, TensorBoardOutputFormat

from sb3_axiom.export import export_onnx, save_safetensors
from sb3_axiom.files import PathLike, atomic_write
from sb3_axiom.zoo.config.experiment import Experiment
from sb3_axiom.zoo.plots.figures import save_run_curve
from sb3_axiom.zoo.runs.building import Setup, build
from sb3_axiom.zoo.runs.callbacks import Evaluate, ProgressBar, RunCheckpoint, RunRecorder
from sb3_axiom.zoo.runs.folder import Run, lock
from sb3_axiom.zoo.runs.history import History
from sb3_axiom.zoo.runs.trained import save_model


def train(experiment: Experiment, log_folder: PathLike = "logs", progress: bool = False) -> Run:
    """Train in a new run folder. A mistake that shows before the first episode has ended leaves no folder.

    :param progress: Show a progress bar.
    """
    experiment = experiment.resolved()
    with build(experiment) as setup:
        run = Run.create(experiment, log_folder)
        try:
            with lock(run.folder):
                _train(run, setup, progress)
        except Exception:
            if not setup.model.ep_info_buffer and not any(run.folder.glob("*.zip")):
                shutil.rmtree(run.folder, ignore_errors=True)
            raise
    return run


def resume(folder: PathLike, progress: bool = False, **changes: Any) -> Run:
    """Finish a run's original budget, from its checkpoint if it has one. A finished run is left as it is.

    :param changes: Fields of the experiment that differ this time, such as ``device``.
    """
    run = Run(folder)
    if run.from_rl_zoo:
        raise ValueError(f"{folder} is a run of RL Zoo, which has no checkpoint; start from its model with -i")
    run.experiment = dataclasses.replace(run.experiment, **changes)
    with lock(run.folder):
        if run.result is None:
            with build(run.experiment, run.checkpoint if run.checkpoint.exists() else None) as setup:
                _train(run, setup, progress)
    return run


def _train(run: Run, setup: Setup, progress: bool) -> None:
    experiment, model = run.experiment, setup.model
    budget, resumed = experiment.config["n_timesteps"], run.checkpoint.exists()
    start = model.num_timesteps if resumed else 0
    if experiment.verbose:
        where = f"from step {start:,}" if resumed else f"with seed {experiment.seed}"
        print(f"Training {experiment.algo} on {experiment.env} {where} in {run.folder}", flush=True)
    with _hint_on_stop(run), closing(History(run, start)) as history, _logger(run, history) as logger:
        model.set_logger(logger)
        record = RunRecorder(history, experiment.verbose)
        evaluate = None
        if setup.eval_env is not None:
            last_step = history.evaluations.get("timesteps", [0])[-1]
            evaluate = Evaluate(experiment, setup.eval_env, record.add_evaluation, last_step)
        with ExitStack() as stack:
            callbacks = [*setup.callbacks, record, *filter(None, [evaluate])]
            if progress:
                callbacks.append(stack.enter_context(ProgressBar(budget)))
            callbacks.append(stack.enter_context(RunCheckpoint(history)))
            model.learn(max(budget - start, 0), callbacks, reset_num_timesteps=not resumed, **_logging(experiment))
        result = {"steps": model.num_timesteps, "seconds": history.seconds}
        if evaluate:
            evaluate.finish()
            result |= {"mean_reward": np.mean(history.evaluations["results"][-1]), "best_score": record.best_score}
    _save_outputs(run, model)
    run.finish(result)
    if experiment.verbose:
        print(f"Finished {model.num_timesteps:,} steps in {result['seconds']:.1f} s: {run.folder}")


@contextmanager
def _hint_on_stop(run: Run) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        print(f"Stopped. Go on with: sb3-axiom train --resume {run.folder}", file=sys.stderr)
        raise


def _logging(experiment: Experiment) -> dict[str, Any]:
    """RL Zoo's meaning of ``--log-interval``: -1 is the algorithm's own, and anything else below 1 is never."""
    interval = experiment.log_interval
    return {} if interval in (None, -1) else {"log_interval": interval if interval and interval > 0 else None}


@contextmanager
def _logger(run: Run, history: History) -> Iterator[Logger]:
    experiment = run.experiment
    formats: list[KVWriter] = [history]
    if experiment.verbose > 1:
        formats.append(HumanOutputFormat(sys.stdout))
    if experiment.tensorboard_log:
        name = f"{experiment.algo}_{run.folder.name.rpartition('_')[2]}"
        formats.append(TensorBoardOutputFormat(str(Path(experiment.tensorboard_log, experiment.env_name, name))))
    try:
        yield Logger(str(run.folder), formats)
    finally:
        for output in formats[1:]:
            output.close()


def _save_outputs(run: Run, model: Any) -> None:
    save_model(model, run.model)
    if model.get_vec_normalize_env() is not None:
        with atomic_write(run.statistics) as file:
            pickle.dump(model.get_vec_normalize_env(), file)
    if run.experiment.save_replay_buffer:
        with atomic_write(run.replay_buffer) as file:
            model.save_replay_buffer(file)
    save_run_curve(run)
    for export, path in [(save_safetensors, run.safetensors), (export_onnx, run.onnx)]:
        try:
            export(model, path)
        except (ValueError, TypeError, RuntimeError) as error:  # A network that will not export has still been trained.
            warnings.warn(f"{path} was not written: {error}", stacklevel=2)
