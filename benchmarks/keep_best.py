"""What ``keep_best`` gains on Hopper, and how often the interval of its trial holds the mean of fresh episodes.

    python benchmarks/keep_best.py run --tasks hopper --seeds 100 101 102 103 104      # needs gymnasium[mujoco]
    python benchmarks/keep_best.py run --tasks hopper --seeds 100 101 102 103 104 --plain
    python benchmarks/keep_best.py run --tasks cartpole level machine lake --seeds 100 101 102 103 104
    python benchmarks/keep_best.py report

Each run has one thread and the defaults, and adds a line to keep_best.jsonl.
"""

import argparse
import json
import time
from functools import partial
from itertools import product
from pathlib import Path

import gymnasium as gym
import numpy as np
import own_tasks
import torch as th
from defaults import greedy, play

from sb3_axiom import AxiomDQN, AxiomSAC, wrap_env

RESULTS = Path(__file__).with_suffix(".jsonl")
#: The class, the env, the steps and the number of fresh episodes. The cheap runs are too short to learn all there is.
TASKS = {
    "hopper": (AxiomSAC, partial(gym.make, "Hopper-v5"), 100_000, 20),
    "cartpole": (AxiomDQN, partial(gym.make, "CartPole-v1"), 15_000, 300),
    "level": (AxiomDQN, own_tasks.Level, 6000, 1000),
    "machine": (AxiomDQN, own_tasks.Machine, 12_000, 500),
    "lake": (AxiomDQN, partial(gym.make, "FrozenLake-v1"), 12_000, 2000),
}


def run(tasks, seeds, plain):
    th.set_num_threads(1)
    for task, seed in product(tasks, seeds):
        cls, make_env, steps, n_episodes = TASKS[task]
        model, start = cls("MultiInputPolicy", make_env(), seed=seed, keep_best=not plain), time.process_time()
        model.learn(steps)
        row = {"task": task, "seed": seed, "keep_best": not plain, "seconds": round(time.process_time() - start)}
        episodes = play(
            lambda make=make_env: wrap_env(make()), partial(greedy, model), range(10**6, 10**6 + n_episodes)
        )
        row |= {"fresh": np.mean([sum(x.rewards) for x in episodes]), "horizon": [model.gamma, model.n_steps]}
        if trial := model.trial:
            row |= {"episodes": trial.episodes, "reward": trial.reward, "interval": trial.intervals["reward"]}
        with RESULTS.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row, separators=(",", ":")) + "\n")
        print(row, flush=True)


def report():
    rows = [json.loads(line) for line in RESULTS.read_text(encoding="utf-8").splitlines()]
    for keep_best in (False, True):
        fresh = [x["fresh"] for x in rows if x["task"] == "hopper" and x["keep_best"] == keep_best]
        print(f"Hopper, keep_best={keep_best}: {np.mean(fresh):,.0f} ({'; '.join(f'{x:,.0f}' for x in fresh)})")
    cheap = [x for x in rows if x["task"] != "hopper" and x["keep_best"]]
    holds = [x["interval"][0] <= x["fresh"] <= x["interval"][1] for x in cheap if "interval" in x]
    print(
        f"Of {len(cheap)} cheap runs, {len(holds)} have a trial, and its interval holds the fresh mean in {sum(holds)}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=("run", "report"))
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=["hopper"])
    parser.add_argument("--seeds", nargs="+", type=int, default=range(100, 105))
    parser.add_argument("--plain", action="store_true", help="without keep_best")
    args = parser.parse_args()
    report() if args.command == "report" else run(args.tasks, args.seeds, args.plain)
