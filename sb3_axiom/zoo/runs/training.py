"""Training a run to the end of its budget, from nothing or from its checkpoint."""

import dataclasses
import math
import pickle
import shutil
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.image import imread
from stable_baselines3.common.logger import HumanOutputFormat, KVWriter, Logger, TensorBoardOutputFormat
from tqdm import tqdm

from sb3_axiom.callbacks import save_checkpoint
from sb3_axiom.export import export_onnx, save_safetensors
from sb3_axiom.export.safetensors_file import read_header
from sb3_axiom.files import PathLike, atomic_write
from sb3_axiom.files.atomic import copy_permissions
from sb3_axiom.files.folders import lock
from sb3_axiom.runtime import OnnxPolicy
from sb3_axiom.stock.views import view_of
from sb3_axiom.stock.zips import read_attributes
from sb3_axiom.zoo.config.blocks import ZOO_KEYS
from sb3_axiom.zoo.config.experiment import Experiment
from sb3_axiom.zoo.plots.figures import save_run_curve
from sb3_axiom.zoo.runs.building import Setup, build
from sb3_axiom.zoo.runs.callbacks import Evaluate, ProgressBar, RunCheckpoint, RunRecorder
from sb3_axiom.zoo.runs.findings import keep_findings, kept_findings, report
from sb3_axiom.zoo.runs.folder import Run
from sb3_axiom.zoo.runs.history import SECONDS, History, read_evaluations, read_metrics
from sb3_axiom.zoo.runs.limits import limits_of
from sb3_axiom.zoo.runs.trained import best_score, find_model, is_whole, load_trained, save_model


def train(experiment: Experiment, log_folder: PathLike = "logs", progress: bool = False) -> Run:
    """Train in a new run folder. A mistake that shows before the first episode has ended leaves no folder.

    :param progress: Show a progress bar.
    """
    experiment = experiment.resolved()
    with build(experiment) as setup:
        if limits := limits_of(setup.model):  # A trained agent brings its own.
            experiment = dataclasses.replace(experiment, config=experiment.config | {"limits": limits})
        run = Run.create(experiment, log_folder)
        try:
            with lock(run.folder):
                _train(run, setup, progress)
        except Exception:
            if not setup.model.ep_info_buffer and not any(run.folder.glob("*.zip")):
                shutil.rmtree(run.folder, ignore_errors=True)
            raise
    return run


def resume(
    folder: PathLike, progress: bool = False, on_checkpoint: Callable[[], None] | None = None, **changes: Any
) -> Run:
    """Finish a run's budget, from its checkpoint if it has one. A finished run is left as it is.

    :param on_checkpoint: Is called after each checkpoint, when the folder's files agree with each other.
    :param changes: Fields of the experiment that differ this time, such as ``device``.
    """
    run = Run(folder)
    budget = _budget(run)
    run.experiment = dataclasses.replace(run.experiment, **changes)
    with lock(run.folder):
        if run.result is not None:
            return run
        if _has_final_model(run, budget):
            _finish_again(run)
            return run
        if not run.checkpoint.exists():
            _check_restart(run)
        with build(run.experiment, run.checkpoint if run.checkpoint.exists() else None) as setup:
            _train(run, setup, progress, on_checkpoint)
    return run


def extend(run: Run, budget: int) -> None:
    """Raise a run's budget, so that ``resume`` trains it further. A finished run goes on from its final model."""
    if budget < (before := _budget(run)):
        raise ValueError(f"{run.folder} has a budget of {before:,} steps, and -n can only raise that")
    with lock(run.folder):
        if budget == before:
            return
        if not run.checkpoint.exists() and run.final_files():
            _checkpoint_final_model(run)
        run.reopen(budget)


def _checkpoint_final_model(run: Run) -> None:
    """The final model also stays as a periodic one, since the end of the run will replace it."""
    steps = read_attributes(find_model(run.folder))["num_timesteps"]
    if view_of(run.experiment.cls).has_replay_buffer and not run.replay_buffer.exists():
        warnings.warn(f"{run.folder} goes on with an empty replay buffer; --save-replay-buffer keeps it", stacklevel=3)
    seed = (run.experiment.seed + steps) % 2**31  # The first would replay the first episodes.
    # Only what the env needs, or a zip lacks. Any other key would replace the model's own, and start its schedule again.
    config = {key: value for key, value in run.experiment.config.items() if key in (*ZOO_KEYS, "budget", "demos")}
    experiment = dataclasses.replace(run.experiment, config=config, trained_agent=str(run.model), seed=seed)
    with build(dataclasses.replace(experiment, vec_env="dummy")) as setup:
        for path, save in ((run.snapshot(steps), save_model), (run.checkpoint, save_checkpoint)):
            save(setup.model, path)
            copy_permissions(run.model, path)


def _budget(run: Run) -> int:
    if run.from_rl_zoo:
        raise ValueError(f"{run.folder} is a run of RL Zoo, which has no checkpoint; start from its model with -i")
    if not {"n_envs", "n_timesteps", "policy"} <= run.experiment.config.keys():
        raise ValueError(f"the config.yml of {run.folder} is damaged")
    return run.experiment.config["n_timesteps"]


def _has_final_model(run: Run, budget: int) -> bool:
    """One that falls short of the budget, beside a checkpoint, is from before the budget was raised."""
    if not is_whole(run.model):
        return False
    return not run.checkpoint.exists() or read_attributes(run.model)["num_timesteps"] >= budget


def _check_restart(run: Run) -> None:
    if files := run.final_files():
        raise ValueError(
            f"{run.model} is damaged or missing, and there is no checkpoint. Starting again would replace "
            f"{', '.join(path.name for path in files)}, so put the model back, or train a new run"
        )
    if run.progress.exists():
        warnings.warn(f"there is no {run.checkpoint}, so the run starts again from step 0", stacklevel=3)


def _finish_again(run: Run) -> None:
    """Write what a run lacks whose training has ended, from its model and its logs."""
    model = load_trained(run.folder).model
    _export(run, model, keep_whole=not run.checkpoint.exists())  # With one, they may be those of an earlier end.
    seconds = max((row[SECONDS] for row in read_metrics(run)), default=0.0)
    _finish(run, model, seconds, read_evaluations(run), best_score(run))


def _train(run: Run, setup: Setup, progress: bool, on_checkpoint: Callable[[], None] | None = None) -> None:
    experiment, model = run.experiment, setup.model
    budget, resumed = experiment.config["n_timesteps"], run.checkpoint.exists()
    start = model.num_timesteps if resumed else 0
    if experiment.verbose:
        where = f"from step {start:,}" if resumed else f"with seed {experiment.seed}"
        print(f"Training {experiment.algo} on {experiment.env} {where} in {run.folder}", flush=True)
    with _hint_on_stop(run), closing(History(run, start)) as history, _logger(run, history) as logger:
        model.set_logger(logger)
        logs_steps = _logging(experiment) != {"log_interval": None}
        record = RunRecorder(history, experiment.verbose, logs_steps, setup.baseline)
        evaluate = None
        if setup.eval_env is not None:
            last_step = history.evaluations.get("timesteps", [0])[-1]
            evaluate = Evaluate(experiment, setup.eval_env, record.add_evaluation, last_step)
        with ExitStack() as stack:
            callbacks = [*setup.callbacks, record, *filter(None, [evaluate])]
            if progress:
                bar = stack.enter_context(tqdm(initial=start, total=budget, unit=" steps"))
                callbacks.append(ProgressBar(bar, record))
            callbacks.append(checkpoint := stack.enter_context(RunCheckpoint(history, on_checkpoint)))
            model.learn(max(budget - start, 0), callbacks, reset_num_timesteps=not resumed, **_logging(experiment))
        seconds = history.seconds
        for note in view_of(model).notes() if experiment.verbose else ():
            print(note, flush=True)
        try:
            if evaluate:
                evaluate.finish()
        except BaseException:
            checkpoint.save()  # The training is done, and must not be lost with its evaluation.
            raise
    _save(run, model)
    keep_findings(run, model)
    _export(run, model)
    _finish(run, model, seconds, history.evaluations, record.best_score)


def _finish(run: Run, model: Any, seconds: float, evaluations: dict[str, list[Any]], best: float) -> None:
    result = {"steps": model.num_timesteps, "seconds": seconds}
    means = {"mean_reward": "results", "success_rate": "successes", "mean_score": "scores"}
    result |= {name: np.mean(evaluations[key][-1]) for name, key in means.items() if key in evaluations}
    if (findings := kept_findings(run)) is not None:
        result["findings"] = [dataclasses.asdict(each) for each in findings]
    run.finish(result | ({"best_score": best} if best > -math.inf else {}))
    if run.experiment.verbose:
        print(f"Finished {model.num_timesteps:,} steps in {seconds:.1f} s: {run.folder}")
        if findings is not None:
            print("\n" * bool(findings) + report(findings))


@contextmanager
def _hint_on_stop(run: Run) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        folder = f'"{run.folder}"' if " " in str(run.folder) else run.folder
        if run.experiment.verbose:  # A sweep's run may be in a copy of its folder, which is about to go.
            print(f"Stopped. Go on with: sb3-axiom train --resume {folder}", file=sys.stderr)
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


def _save(run: Run, model: Any) -> None:
    if model.get_vec_normalize_env() is not None:
        with atomic_write(run.statistics) as file:
            pickle.dump(model.get_vec_normalize_env(), file)
    if run.experiment.save_replay_buffer:
        with atomic_write(run.replay_buffer) as file:
            model.save_replay_buffer(file)
    save_model(model, run.model)


def _export(run: Run, model: Any, keep_whole: bool = False) -> None:
    """:param keep_whole: Write only the files that are missing or damaged."""
    files: dict[Path, tuple[Callable[[Any, Path], object], Callable[[Path], object]]] = {
        run.curve: (lambda *_: save_run_curve(run), imread),
        run.safetensors: (save_safetensors, read_header),
        run.onnx: (export_onnx, OnnxPolicy),
    }
    for path, (export, read) in files.items():
        with suppress(ValueError, OSError, SyntaxError):  # The last is Pillow's word for a broken PNG.
            if keep_whole and read(path) is not None:
                continue
        try:
            export(model, path)
        except (ValueError, TypeError, RuntimeError) as error:  # A network that will not export has still been trained.
            warnings.warn(f"{path} was not written: {error}", stacklevel=2)
