"""Our defaults and our zoo configs, beside SB3 with RL Zoo's tuned configs, at RL Zoo's budgets.

    python benchmarks/learning.py                                   # whatever learning.jsonl does not hold yet
    python benchmarks/learning.py --tasks Acrobot-v1 --columns zoo --again
    python benchmarks/report.py                                     # the tables and the picture

Each run has one thread, and adds a line to learning.jsonl when it ends, so a stopped sweep goes on where it was. It needs
``pip install rl_zoo3 "gymnasium[box2d]"``.
"""

import argparse
import importlib.resources
import json
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import numpy as np
from llvmlite import binding as llvm
from stable_baselines3.common.callbacks import BaseCallback

from sb3_axiom.zoo.config.experiment import Experiment
from sb3_axiom.zoo.plots.curves import curve
from sb3_axiom.zoo.search.sweep import create_runs, finish_runs

RESULTS = Path(__file__).with_suffix(".jsonl")
N_POINTS, N_EPISODES = 25, 20


class Task(NamedTuple):
    algo: str
    budget: int
    threshold: float


TASKS = {
    "CartPole-v1": Task("dqn", 50_000, 475),
    "Acrobot-v1": Task("dqn", 100_000, -100),
    "MountainCar-v0": Task("dqn", 120_000, -110),
    "LunarLander-v3": Task("dqn", 100_000, 150),
    "Pendulum-v1": Task("td3", 20_000, -200),
}
COLUMNS = ("defaults", "zoo", "sb3", "qrdqn", "qrdqn_defaults")
#: The tasks of the columns that do not have them all. A zoo config is kept only where it does not lose to the defaults.
ONLY = dict.fromkeys(["zoo", "qrdqn"], ("CartPole-v1", "MountainCar-v0"))
ONLY["qrdqn_defaults"] = (*ONLY["qrdqn"], "LunarLander-v3")


def greedy_return(model, envs):
    """The mean of one episode in each env. Unlike ``evaluate_policy``, it does not step those that have finished."""
    playing, total = {env: env.reset(seed=1_000_000 + number)[0] for number, env in enumerate(envs)}, 0.0
    while playing:
        actions, _ = model.predict(np.stack(list(playing.values())), deterministic=True)
        for env, action in zip(list(playing), actions, strict=True):
            playing[env], reward, terminated, truncated, _ = env.step(action)
            total += reward
            if terminated or truncated:
                del playing[env]
    return float(total) / len(envs)


class GreedyCurve(BaseCallback):
    """Logs the greedy return on the same episodes as the run goes on, and the seconds spent on all but finding it.

    The clock is the process's own: with one thread it is the wall clock of a free core, whatever else the machine does.
    """

    def __init__(self, task):
        super().__init__()
        self.envs, self.interval = [gym.make(task) for _ in range(N_EPISODES)], TASKS[task].budget // N_POINTS

    def _on_training_start(self):
        self.start = time.process_time()

    def _on_step(self):
        if self.num_timesteps % self.interval < self.model.n_envs:
            paused = time.process_time()
            self.logger.record("greedy/return", greedy_return(self.model, self.envs))
            self.logger.record("greedy/seconds", paused - self.start)
            self.logger.dump(self.num_timesteps)
            self.start += time.process_time() - paused
        return True


def experiment(task, column, folder):
    algo, budget, _ = TASKS[task]
    untuned = folder / "defaults.yml"
    untuned.write_text("default:\n  policy: MlpPolicy\n  n_timesteps: 1\n")
    algo, file = {
        "defaults": (algo, untuned),
        "zoo": (algo, None),
        "sb3": (f"sb3_{algo}", importlib.resources.files("rl_zoo3") / "hyperparams" / f"{algo}.yml"),
        "qrdqn": ("qrdqn", None),
        "qrdqn_defaults": ("qrdqn", untuned),
    }[column]
    overrides = {"n_timesteps": budget, "callback": [{"learning.GreedyCurve": {"task": task}}]}
    options = {"eval_freq": budget, "eval_episodes": 100, "n_eval_envs": N_EPISODES, "save_freq": -1}
    return Experiment.from_config(algo, task, file, overrides, num_threads=1, device="cpu", **options)


def read_results(path=RESULTS):
    """The latest line for each task, column and seed."""
    lines = path.read_text().splitlines() if path.exists() else []
    return {(row["task"], row["column"], row["seed"]): row for row in map(json.loads, lines)}


def cpu():
    """Which kind of machine this is. Seconds are compared only between rows from the same kind."""
    return llvm.get_host_cpu_name()


def row_of(run, column):
    returns, seconds = (curve(run, f"greedy/{name}") for name in ("return", "seconds"))
    row = {"task": run.experiment.env, "column": column, "seed": run.experiment.seed}
    row["cpu"], row["final"] = cpu(), round(run.result["mean_reward"], 2)
    return row | {"returns": returns.round(1).tolist(), "seconds": seconds.round(2).tolist()}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--columns", nargs="+", choices=COLUMNS, default=COLUMNS)
    parser.add_argument("--seeds", nargs="+", type=int, default=range(5))
    parser.add_argument("--n-jobs", type=int, default=1, help="runs at once")
    parser.add_argument("--again", action="store_true", help="repeat the runs that have a result, too")
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--log-folder", help="keep the run folders here")
    args = parser.parse_args(argv)
    done, columns = {} if args.again else read_results(args.results), {}
    with tempfile.TemporaryDirectory() as folder:
        for task in args.tasks:
            for column in args.columns:
                seeds = [seed for seed in args.seeds if (task, column, seed) not in done]
                if seeds and task in ONLY.get(column, TASKS):
                    runs = create_runs([experiment(task, column, Path(folder))], seeds, args.log_folder or folder)
                    columns |= dict.fromkeys(runs, column)
        for run, error in finish_runs(list(columns), args.n_jobs):
            if error:
                raise error
            row = row_of(run, columns[run])
            with args.results.open("a") as file:
                file.write(json.dumps(row, separators=(",", ":")) + "\n")
            print("{task} {column} seed {seed}: {final}".format(**row), f"in {row['seconds'][-1]:.0f} s", flush=True)


if __name__ == "__main__":
    main()
