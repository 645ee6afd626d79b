"""The study behind the defaults of AxiomDQN and AxiomQRDQN: one change at a time, on tasks that are cheap.

    python benchmarks/discrete.py                                       # the table, from discrete.jsonl
    python benchmarks/discrete.py "dqn, ε 0.1 to 0.05" --tasks Taxi     # first run what is missing of these cells

Choices are made on seeds from 100 up, and the defaults' own rows are from others. Each run has one thread, and
adds a line to discrete.jsonl when it ends. LunarLander needs ``pip install "gymnasium[box2d]"``.
"""

import argparse
import json
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import torch as th
from learning import cpu, greedy_return
from report import table
from stable_baselines3.common.envs import IdentityEnv
from stable_baselines3.common.utils import LinearSchedule

from sb3_axiom import AxiomDQN, AxiomQRDQN

RESULTS = Path(__file__).with_suffix(".jsonl")
N_POINTS = 10


def sampled_return(model, make_env, n_episodes):
    return greedy_return(model, [make_env() for _ in range(n_episodes)])


def exact_return(model, make_env, _):
    """The greedy policy's expected return within the time limit, from the task's table of transitions."""
    env = make_env()
    task, n_states = env.unwrapped, env.observation_space.n
    rewards, moves, values = np.zeros(n_states), np.zeros((n_states, n_states)), np.zeros(n_states)
    for state, action in enumerate(model.predict(np.arange(n_states), deterministic=True)[0]):
        for chance, next_state, reward, terminated in task.P[state][action]:
            rewards[state] += chance * reward
            moves[state, next_state] += chance * (not terminated)
    for _ in range(env.spec.max_episode_steps):
        values = rewards + moves @ values
    return float(task.initial_state_distrib @ values)


class Task(NamedTuple):
    make_env: Callable
    budget: int
    score: Callable = sampled_return
    #: Arguments that the task sets, whatever the variant.
    fixed: dict = {}  # noqa: RUF012


def newest(name):
    return partial(gym.make, f"{name}-v{gym.envs.registration.find_highest_version(None, name)}")


IDENTITY = {"gamma": 0.4, "batch_size": 256, "train_freq": 2, "target_update_interval": 10, "learning_rate": 1e-3}
IDENTITY |= {"net_arch": [32], "n_quantiles": 25}
TASKS = {
    "Identity": Task(partial(IdentityEnv, 4), 1_500, fixed=IDENTITY),
    "IdentityCold": Task(partial(IdentityEnv, 4), 1_500, fixed=IDENTITY | {"learning_starts": 0}),
    "CartPole": Task(newest("CartPole"), 50_000),
    "Acrobot": Task(newest("Acrobot"), 100_000),
    "MountainCar": Task(newest("MountainCar"), 120_000),
    "LunarLander": Task(newest("LunarLander"), 100_000),
    "Taxi": Task(newest("Taxi"), 100_000, exact_return),
    "FrozenLake": Task(newest("FrozenLake"), 100_000, exact_return),
}

# Spelled out, so that a variant means the same when a default moves. A pair is a falling rate.
DQN = {"learning_rate": (1e-3, 5e-5), "n_steps": 3, "target_update_interval": 150, "noisy": False}
DQN |= {"exploration_fraction": 0.4, "exploration_final_eps": 0.01}
DQN |= {"net_arch": [128], "head_arch": [64], "layer_norm": True}
QRDQN = DQN | {"n_quantiles": 32}
SHORT = {"exploration_fraction": 0.2, "exploration_final_eps": 0.05}
DECAY = {"optimizer_class": th.optim.AdamW, "optimizer_kwargs": {"weight_decay": 0.1}}
NO_EPSILON = {"noisy": True, "exploration_initial_eps": 0.0, "exploration_final_eps": 0.0}
LARGE = {"net_arch": [256], "head_arch": [128], "layer_norm": False, "n_quantiles": 200}
#: The first of each class is its defaults.
VARIANTS = {
    "dqn, decay 0.1": DQN | DECAY,
    "dqn, decay 0.03": DQN | DECAY | {"optimizer_kwargs": {"weight_decay": 0.03}},
    "dqn, ε 0.4 to 0.05, decay 0.1": DQN | DECAY | {"exploration_final_eps": 0.05},
    "dqn, ε 0.4 to 0.01": DQN,
    "dqn, ε 0.2 to 0.01": DQN | {"exploration_fraction": 0.2},
    "dqn, ε 0.2 to 0.05": DQN | SHORT,
    "dqn, ε 0.2 to 0.05, decay 0.1": DQN | SHORT | DECAY,
    "dqn, ε 0.2 to 0.01, 2 steps": DQN | {"exploration_fraction": 0.2, "n_steps": 2},
    "dqn, γ 0.995": DQN | {"gamma": 0.995},
    "dqn, Huber": DQN | {"td_loss": "huber"},
    "dqn, ε 0.1 to 0.05": DQN | {"exploration_fraction": 0.1, "exploration_final_eps": 0.05},
    "qrdqn, decay 0.1": QRDQN | DECAY,
    "qrdqn, ε 0.4 to 0.01": QRDQN,
    "qrdqn, noisy without ε": QRDQN | NO_EPSILON,
    "qrdqn, large and noisy": QRDQN
    | NO_EPSILON
    | LARGE
    | {"learning_rate": (5e-4, 5e-5), "target_update_interval": 50},
}


def make_model(variant, task, seed):
    cls, options = AxiomQRDQN if variant.startswith("qrdqn") else AxiomDQN, VARIANTS[variant]
    if "net_arch" in task.fixed:
        options = {name: value for name, value in options.items() if name not in ("head_arch", "layer_norm", *DECAY)}
    options = options | task.fixed
    if isinstance(options.get("learning_rate"), tuple):
        options["learning_rate"] = LinearSchedule(*options["learning_rate"], 1.0)
    network = {name: options.pop(name) for name in options.keys() - cls.defaults().keys()}
    if cls is AxiomDQN:
        network.pop("n_quantiles", None)
    return cls(
        "MlpPolicy", task.make_env(), policy_kwargs={"plain": True, **network}, seed=seed, device="cpu", **options
    )


def run(variant, name, seed):
    """The greedy return on 10 episodes as training goes on, and on 100 at its end; and the seconds of training."""
    task, returns, scoring = TASKS[name], [], []
    model = make_model(variant, task, seed)

    def score(*_):
        if model.num_timesteps % (task.budget // N_POINTS) == 0:
            start = time.process_time()
            returns.append(round(task.score(model, task.make_env, 10), 3))
            scoring.append(time.process_time() - start)
        return True

    start = time.process_time()
    model.learn(task.budget, score)
    seconds = round(time.process_time() - start - sum(scoring), 1)
    final = round(task.score(model, task.make_env, 100), 3)
    row = {"variant": variant, "task": name, "seed": seed, "cpu": cpu(), "final": final}
    return row | {"returns": returns, "seconds": seconds}


def read_results(path):
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    return {(row["variant"], row["task"], row["seed"]): row for row in map(json.loads, lines)}


def summary(rows):
    """The mean final return, the worst seed's, the number of seeds, and a run's seconds."""
    cells = defaultdict(list)
    for row in rows:
        cells[row["variant"], row["task"]].append((row["final"], row["seconds"]))

    def cell(runs):
        finals, seconds = np.transpose(runs)
        return f"{finals.mean():.3g} (worst of {len(runs)}: {finals.min():.3g}), {np.median(seconds):.0f} s"

    tasks = [task for task in TASKS if any(key[1] == task for key in cells)]
    lines = [[name, *(cell(cells[name, x]) if (name, x) in cells else "" for x in tasks)] for name in VARIANTS]
    return table(["", *tasks], lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("variants", nargs="*", metavar="VARIANT", help="; ".join(VARIANTS))
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=range(3))
    parser.add_argument("--results", type=Path, default=RESULTS)
    args = parser.parse_args()
    th.set_num_threads(1)
    done = read_results(args.results)
    for cell in product(args.variants, args.tasks, args.seeds):
        if cell not in done:
            row = run(*cell)
            with args.results.open("a", encoding="utf-8") as file:
                file.write(json.dumps(row, separators=(",", ":"), ensure_ascii=False) + "\n")
            print("{variant} on {task}, seed {seed}: {final} in {seconds} s".format(**row), flush=True)
    print(summary(read_results(args.results).values()))


if __name__ == "__main__":
    main()
