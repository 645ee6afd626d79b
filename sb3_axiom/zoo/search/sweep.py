"""Many runs at once."""

import dataclasses
from collections.abc import Generator, Sequence
from contextlib import closing
from pathlib import Path

from sb3_axiom.files import PathLike
from sb3_axiom.zoo.config.experiment import Experiment
from sb3_axiom.zoo.runs.building import build
from sb3_axiom.zoo.runs.folder import Run
from sb3_axiom.zoo.runs.training import resume
from sb3_axiom.zoo.search.workers import JobError, check_shared, run_jobs


def create_runs(experiments: Sequence[Experiment], seeds: Sequence[int], log_folder: PathLike) -> list[Run]:
    """A folder for each experiment and seed. Each experiment is built first, so that a mistake leaves none."""
    experiments = [experiment.resolved() for experiment in experiments]
    seeded = [dataclasses.replace(experiment, seed=seed) for experiment in experiments for seed in seeds]
    for experiment in experiments:
        with build(dataclasses.replace(experiment, vec_env="dummy")):
            pass
    return [Run.create(experiment, log_folder) for experiment in seeded]


def finish_runs(
    runs: Sequence[Run], n_jobs: int | None = None, on_ray: bool = False
) -> Generator[tuple[Run, JobError | None], None, None]:
    """Train each run to its end, and yield it with its error, if any. The other arguments are ``run_jobs``'s."""
    by_folder = {run.folder.resolve(): run for run in runs}
    with closing(run_jobs(_finish, list(by_folder), n_jobs, on_ray)) as outcomes:
        for folder, outcome in outcomes:
            yield by_folder[folder], outcome


def _finish(folder: Path) -> None:
    check_shared(folder)
    resume(folder, verbose=0)
