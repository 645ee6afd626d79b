"""Continuous control on a small budget: the results of SAC's and TD3's defaults, and the study behind them.

    python benchmarks/continuous.py train sac Hopper-v5 --seeds 0 1 2
    python benchmarks/continuous.py train sac Hopper-v5 --seeds 100 --steps 60000 --set "n_steps: 3, net_arch: [64, 64]"
    python benchmarks/continuous.py again --results mine.jsonl      # every run of continuous.jsonl, with its settings
    python benchmarks/continuous.py report                          # rewrites the tables in docs/benchmarks.md

Each run has one thread, and adds a line to continuous.jsonl. One with no settings and a seed under 100 is a result of the
defaults, and the others are the study. It needs ``pip install "gymnasium[mujoco,box2d]"``.
"""

import argparse
import json
import re
import time
from collections import defaultdict
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch as th
import yaml
from learning import cpu, greedy_return
from report import DOCS, table
from stable_baselines3 import SAC
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.noise import NormalActionNoise

from sb3_axiom import AxiomDDPG, AxiomSAC, AxiomTD3
from sb3_axiom.files import atomic_write
from sb3_axiom.learner.progress import FallingRate

RESULTS = Path(__file__).with_suffix(".jsonl")
CLASSES = {"sac": AxiomSAC, "td3": AxiomTD3, "ddpg": AxiomDDPG, "sb3_sac": SAC}
N_POINTS, FIRST_STUDY_SEED = 10, 100
#: How many greedy episodes score the last model. Pendulum's returns depend much on the start.
N_EPISODES = defaultdict(lambda: 10, {"Pendulum-v1": 500, "Reacher-v5": 100, "LunarLanderContinuous-v3": 50})
#: Names for what many of the study's recipes share.
COMMON = {
    "plain": {"residual": False},
    "hasty": {"gradient_steps": 1, "learning_rate": [3e-3, 3e-4], "tau": 0.05, "weight_decay": 0.05},
}


def arguments(cls, settings, n_actions):
    """The constructor's, from one flat mapping. A pair of rates is a falling one, and a ``weight_decay`` means AdamW."""
    options = {key: value for key, value in settings.items() if key in cls.defaults()}
    network = {key: value for key, value in settings.items() if key not in options}
    if "noise_std" in network:
        options["action_noise"] = NormalActionNoise(np.zeros(n_actions), np.full(n_actions, network.pop("noise_std")))
    if isinstance(options.get("learning_rate"), list):
        options["learning_rate"] = FallingRate(*options["learning_rate"])
    if "weight_decay" in network:
        decay = {"weight_decay": network.pop("weight_decay")}
        network |= {"optimizer_class": th.optim.AdamW, "optimizer_kwargs": decay}
    return options | ({"policy_kwargs": network} if network else {})


def run(algo, task, steps, seed, settings):
    """``training`` is the mean return of the episodes that ended in each tenth of the run, with exploration on."""
    env, cls = Monitor(gym.make(task)), CLASSES[algo]
    start = time.process_time()
    options = settings and arguments(cls, settings, env.action_space.shape[0])
    model = cls("MlpPolicy", env, seed=seed, device="cpu", **options).learn(steps)
    seconds = time.process_time() - start
    returns, ends = np.array(env.get_episode_rewards()), np.cumsum(env.get_episode_lengths())
    tenths = (ends - 1) * N_POINTS // steps
    training = [round(returns[tenths == x].mean()) if x in tenths else None for x in range(N_POINTS)]
    final = greedy_return(model, [gym.make(task) for _ in range(N_EPISODES[task])])
    row = {"algo": algo, "task": task, "steps": steps, "seed": seed, "settings": settings, "cpu": cpu()}
    return row | {"final": round(final, 1), "seconds": round(seconds, 1), "training": training}


def read_results():
    return [json.loads(line) for line in RESULTS.read_text().splitlines()]


def is_result(row):
    return not row["settings"] and row["seed"] < FIRST_STUDY_SEED


def results_table(rows):
    cells = defaultdict(lambda: defaultdict(list))
    for row in sorted(rows, key=lambda row: (-row["steps"], row["seed"])):
        if is_result(row) and row["algo"] != "sb3_sac":
            cells[f"{row['task']}, {row['steps']:,} steps"][row["algo"]].append(row["final"])

    def cell(finals):
        numbers = [f"{x:,.{1 if abs(x) < 100 else 0}f}" for x in (np.mean(finals), *finals)] if finals else [""]
        return f"{numbers[0]} ({'; '.join(numbers[1:])})" if len(finals) > 1 else numbers[0]

    algos = ("sac", "td3")
    lines = [[name, *(cell(finals[algo]) for algo in algos)] for name, finals in cells.items()]
    return table(["final return", *(f"`{CLASSES[algo].__name__}`" for algo in algos)], lines).replace("(-", "(−")


def study_table(rows):
    """A line for each recipe, named by where it differs from its class's defaults."""
    cells, tasks = defaultdict(lambda: defaultdict(list)), ("Hopper-v5", "Walker2d-v5", "HalfCheetah-v5")
    for row in (row for row in rows if not is_result(row) and row["task"] in tasks):
        model = CLASSES[row["algo"]]("MlpPolicy", "Pendulum-v1", buffer_size=1)
        rate, usual = model.learning_rate, vars(model.policy) | model.policy.optimizer_kwargs | vars(model)
        usual |= {"learning_rate": [rate.start, rate.end], "learning_starts": 5000}
        names = [name for name, common in COMMON.items() if row["settings"] | common == row["settings"]]
        usual |= {key: x for name in names for key, x in COMMON[name].items()}
        others = [f"{key} {x}" for key, x in row["settings"].items() if x != usual.get(key)]
        changes = ", ".join(names + others).replace("'", "")
        cell = f"{row['final']:,.0f} ({row['steps'] // 1000})"
        cells[row["algo"].upper(), changes or "none"][row["task"]].append(cell)
    lines = [[*recipe, *("; ".join(found[task]) for task in tasks)] for recipe, found in cells.items()]
    return table(["", "changes from the defaults", *tasks], sorted(lines, key=lambda x: (x[0], len(x[1]))))


def report():
    page = DOCS / "benchmarks.md"
    text = page.read_text(encoding="utf-8")
    for name, make in {"results": results_table, "study": study_table}.items():
        start, end = f"<!-- continuous.py: {name} -->\n", f"<!-- end of the {name} -->"
        text = re.sub(f"(?<={start}).*(?={end})", f"\n{make(read_results())}\n", text, flags=re.DOTALL)
    with atomic_write(page) as file:
        file.write(text.encode())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    train, again, _ = (commands.add_parser(name) for name in ("train", "again", "report"))
    train.add_argument("algo", choices=CLASSES)
    train.add_argument("task")
    train.add_argument("--steps", type=int, default=100_000)
    train.add_argument("--seeds", nargs="+", type=int, default=[0])
    train.add_argument("--set", type=lambda text: yaml.safe_load(f"{{{text}}}"), default={}, help="settings, as YAML")
    train.add_argument("--results", type=Path, default=RESULTS)
    again.add_argument("--results", type=Path, required=True)
    args = parser.parse_args()
    th.set_num_threads(1)
    if args.command == "report":
        return report()
    if args.command == "train":
        jobs = [(args.algo, args.task, args.steps, seed, args.set) for seed in args.seeds]
    else:
        jobs = [[row[key] for key in ("algo", "task", "steps", "seed", "settings")] for row in read_results()]
    for job in jobs:
        row = run(*job)
        with args.results.open("a") as file:
            file.write(json.dumps(row, separators=(",", ":")) + "\n")
        print("{algo} {task} seed {seed}: {final} in {seconds:.0f} s".format(**row), flush=True)


if __name__ == "__main__":
    main()
