"""What ``choose_from`` earns, with no other argument, scored from the exported file; and what a step costs.

    python benchmarks/sets.py run      # whatever sets.jsonl does not hold yet
    python benchmarks/sets.py table
    python benchmarks/sets.py speed    # a step's time by the number of rows, and against SB3's DQN

It needs plugins/plants. Seconds are the process's own, on one thread.
"""

import argparse
import json
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import axiom_plants as plants
import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3 import DQN

from sb3_axiom import AxiomDQN
from sb3_axiom.export import to_onnx
from sb3_axiom.export.comparison import paired_difference
from sb3_axiom.runtime import OnnxPolicy

RESULTS = Path(__file__).with_suffix(".jsonl")
STEPS, N_EPISODES = 40_000, 200


class Task(NamedTuple):
    #: From a size. The first of ``sizes`` is the one that it trains on.
    make_env: Callable[[int], gym.Env]
    key: str
    sizes: tuple[int, ...]
    rules: dict[str, Callable]
    #: From an episode's first observation.
    optimum: Callable | None = None


SETUP_RULES = {
    "WSPT": partial(plants.wspt_with_setups, factor=0),
    "WSPT with set-ups": partial(plants.wspt_with_setups, factor=1),
    "WSPT with weighted set-ups": plants.wspt_with_setups,
    "whole families": plants.whole_families,
}
# The defaults were chosen on the first two, with the seeds 0 to 2 and on the episodes from 5000.
TASKS = {
    "Dispatch": Task(lambda n: plants.Dispatch(n, max(n, 40)), "obs", (20, 40, 200), {"WSPT": plants.wspt}),
    "Setups": Task(plants.Setups, "obs", (10, 30), SETUP_RULES, plants.best_schedule),
    "Courier": Task(plants.Courier, "offers", (6, 18), {"best rate": plants.best_rate}),
    "Knapsack": Task(plants.Knapsack, "items", (20, 60), {"densest": plants.densest}, plants.best_packing),
}


def play(task, size, act):
    """The returns on the seeds from 1000. The episodes run side by side, so ``act`` gets ragged batches."""
    envs = [task.make_env(size) for _ in range(N_EPISODES)]
    observations = {n: env.reset(seed=1000 + n)[0] for n, env in enumerate(envs)}
    returns = np.zeros(len(envs))
    while playing := list(observations):
        masks = [envs[n].action_masks() for n in playing] if hasattr(envs[0], "action_masks") else None
        for n, action in zip(playing, act(list(observations.values()), masks), strict=True):
            observations[n], reward, terminated, truncated, _ = envs[n].step(action)
            returns[n] += reward
            if terminated or truncated:
                del observations[n]
    return returns


@cache
def rivals(name, size):
    """The best rule's name and its returns; and the mean optimum, where that is known."""
    task = TASKS[name]
    scores = {key: play(task, size, lambda batch, _, rule=rule: map(rule, batch)) for key, rule in task.rules.items()}
    firsts = (task.make_env(size).reset(seed=1000 + n)[0] for n in range(N_EPISODES))
    best = max(scores, key=lambda key: scores[key].mean())
    return best, scores[best], task.optimum and np.mean(list(map(task.optimum, firsts)))


def measure(name, seed):
    task, start = TASKS[name], time.process_time()
    model = AxiomDQN("MultiInputPolicy", task.make_env(task.sizes[0]), choose_from=task.key, seed=seed).learn(STEPS)
    run = {"task": name, "seed": seed, "seconds": time.process_time() - start, "gamma": model.gamma}
    policy = OnnxPolicy(to_onnx(model).SerializeToString())
    for size in task.sizes:
        returns = play(task, size, lambda batch, masks: policy.predict(batch, action_masks=masks)[0])
        rule, theirs, optimum = rivals(name, size)
        gain = paired_difference(theirs, returns)
        scores = {"return": gain["new"], "rule": rule, "rival": gain["old"], "low": gain["low"], "high": gain["high"]}
        yield run | {"size": size, **scores, "optimum": optimum}


def read_results():
    return list(map(json.loads, RESULTS.read_text().splitlines())) if RESULTS.exists() else []


def write(rows):
    with RESULTS.open("a") as file:
        for row in rows:
            print(json.dumps({key: round(x, 4) if isinstance(x, float) else x for key, x in row.items()}), file=file)


def run(args):
    done = {(row["task"], row.get("seed")) for row in read_results()}
    for name in args.tasks:
        for seed in (seed for seed in args.seeds if (name, seed) not in done):
            write(list(measure(name, seed)))


def table(args):
    print("| task | size | the best rule | its return | ours, by seed | against the rule | short of the optimum |")
    print("| --- " * 7 + "|")
    for name, size in [(task, size) for task in args.tasks for size in TASKS[task].sizes]:
        if rows := [row for row in read_results() if (row["task"], row.get("size")) == (name, size)]:
            rival, optimum = rows[0]["rival"], rows[0]["optimum"]
            ours = ", ".join(f"{row['return']:.2f}" for row in rows)
            gains = ", ".join(f"{(row['return'] - rival) / abs(rival):+.1%}" for row in rows)
            gaps = [f"{(optimum - x) / abs(optimum):.1%}" for x in [rival, *(row["return"] for row in rows)] if optimum]
            short = f"{', '.join(gaps[1:])}; the rule {gaps[0]}" if gaps else ""
            print(f"| {name} | {size} | {rows[0]['rule']} | {rival:.2f} | {ours} | {gains} | {short} |")


class Full(gym.Env):
    """Every row is present, and a step costs next to nothing."""

    def __init__(self, n_rows):
        self.observation_space, self.action_space = gym.spaces.Box(0, 1, (n_rows, 3)), gym.spaces.Discrete(n_rows)
        self.tables, self.mask = np.random.default_rng(0).random((101, n_rows, 3), np.float32), np.ones(n_rows, bool)

    def action_masks(self):
        return self.mask

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.tables[0], {}

    def step(self, action):
        self.t += 1
        return self.tables[self.t], float(self.tables[self.t - 1, action, 0]), self.t == 100, False, {}


def speed(args):
    """The median of five rounds in which the models take turns, at a fixed horizon and with one update for each step."""
    models = {}
    for n_rows in (10, 20, 100, 300, 1000):
        models["ours", n_rows, 32] = AxiomDQN("MlpPolicy", Full(n_rows), choose_from="obs", gamma=0.99, n_steps=1)
    models["ours", 20, 64] = AxiomDQN("MlpPolicy", Full(20), choose_from="obs", gamma=0.99, n_steps=1, batch_size=64)
    for size in (32, 64):
        models["SB3", 20, size] = DQN("MlpPolicy", Full(20), train_freq=1, batch_size=size, device="cpu")
    times = {key: [] for key in models}
    for _ in range(6):
        for key, model in models.items():
            steps, start = 300 if key[0] == "SB3" or key[1] > 100 else 3000, time.process_time()
            model.learn(steps, reset_num_timesteps=False)
            times[key].append(1e6 * (time.process_time() - start) / steps)
    rows = [
        {"task": "speed", "library": library, "rows": n_rows, "batch_size": size, "microseconds": np.median(each[1:])}
        for (library, n_rows, size), each in times.items()
    ]
    print(*rows, sep="\n")
    write(rows * args.keep)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=(commands := {x.__name__: x for x in (run, table, speed)}))
    parser.add_argument("--tasks", nargs="+", default=list(TASKS), choices=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[10, 11, 12])
    parser.add_argument("--keep", action="store_true", help="add the times to sets.jsonl")
    args = parser.parse_args()
    th.set_num_threads(1)
    commands[args.command](args)


if __name__ == "__main__":
    main()
