"""Train every combination of some algorithms, environments, configs and seeds."""

import argparse
import itertools
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from sb3_axiom.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_experiment_flags(parser, many=True)
    options.add_run_flags(parser)
    options.add_gpu_flag(parser)
    add = parser.add_argument
    add("--seeds", nargs="+", type=options.integer, metavar="SEED", help="default: 0 1 2 3 4")
    add("--n-jobs", type=options.count, metavar="N", help="runs at once (default: one a core, or all that fit on Ray)")
    add("--resume", nargs="+", metavar="FOLDER", help="finish every run in or below these folders")


def run(args: argparse.Namespace) -> int:
    from sb3_axiom.native.machine import usable_cores
    from sb3_axiom.zoo.runs.folder import find_runs
    from sb3_axiom.zoo.runs.training import extend
    from sb3_axiom.zoo.search.cluster import cluster_for, reservation
    from sb3_axiom.zoo.search.home import check_reach
    from sb3_axiom.zoo.search.sweep import create_runs, finish_runs

    if args.resume:
        options.refuse_with_resume(args, ("n_jobs", "gpus_per_job"))
        runs = [each for folder in args.resume for each in find_runs(folder) if not each.from_rl_zoo]
        for each in runs if args.n_timesteps is not None else ():
            extend(each, args.n_timesteps)
        runs = [each for each in runs if each.result is None]
        experiments, folders = [each.experiment for each in runs], [each.folder.parent for each in runs]
    else:
        threads = args.num_threads or 1
        combinations = itertools.product(args.algo or [None], args.env or [None], args.conf_file or [None])
        experiments = [
            options.read_experiment(args, algo=algo, env=env, conf_file=file, num_threads=threads)
            for algo, env, file in combinations
        ]
        folders = [Path(args.log_folder or "logs")]
    seeds = args.seeds or range(5)
    if len(set(seeds)) < len(seeds):
        raise ValueError("--seeds names a seed twice, which would give the same run twice")
    on_ray, failures = options.jobs_on_ray(args, experiments), 0
    with cluster_for(on_ray, args.ray):
        if on_ray:  # So that a refusal leaves no folder.
            check_reach(experiments, folders)
            for experiment in experiments:
                reservation(experiment, args.gpus_per_job)
        if not args.resume:
            runs = create_runs(experiments, seeds, folders[0])
        threads = max([1, *(each.num_threads or 1 for each in experiments)])
        n_jobs = args.n_jobs or (None if on_ray else min(len(runs), usable_cores() // threads))
        print(f"{len(runs)} runs to finish", flush=True)
        with _hint_on_stop(), closing(finish_runs(runs, n_jobs, on_ray, args.gpus_per_job)) as outcomes:
            for each, error in outcomes:
                failures += error is not None
                outcome = f"failed: {error}" if error else _outcome(each)
                print(f"{each.folder} (seed {each.experiment.seed}): {outcome}", flush=True)
    if failures:
        print(f"sb3-axiom: error: {failures} of {len(runs)} runs failed; sweep --resume tries again", file=sys.stderr)
    return int(failures > 0)


def _outcome(run: Any) -> str:
    """The last evaluation of a finished run, and the kinds of its findings."""
    result = run.result or {}
    figures = {"return": "mean_reward", "success": "success_rate", run.experiment.best_on: "mean_score"}
    parts = [f"{name} {result[key]:.2f}" for name, key in figures.items() if key in result] or ["finished"]
    kinds = dict.fromkeys(finding["kind"] for finding in result.get("findings", ()))
    return ", ".join(parts) + f"; diagnose finds {', '.join(kinds)}" * bool(kinds)


@contextmanager
def _hint_on_stop() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        print("Stopped. Go on with sb3-axiom sweep --resume and the log folder", file=sys.stderr)
        raise
