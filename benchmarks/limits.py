"""Whether the exported policy keeps its ``limits`` on 400 fresh episodes, and what it earns.

    python benchmarks/limits.py run press --seeds 110 111 112 113 114 115 116 117 118 119
    python benchmarks/limits.py run desk --seeds 100 101 102 103 104
    python benchmarks/limits.py run mill ball                  # ball needs bullet-safety-gym
    python benchmarks/limits.py run ball --price 15            # a fixed price in place of the limit
    python benchmarks/limits.py run desk --limit 11000         # a limit that does not bind
    python benchmarks/limits.py run desk --price 0             # none at all
    python benchmarks/limits.py run press --limit -1           # one that cannot be met
    python benchmarks/limits.py report

Each run has one thread and the defaults, and adds a line to limits.jsonl.
"""

import argparse
import json
import tempfile
import time
import warnings
from collections import defaultdict
from functools import partial
from itertools import product
from pathlib import Path

import axiom_plants as plants
import gymnasium as gym
import numpy as np
import torch as th

from sb3_axiom import AxiomDQN, AxiomSAC, RewardTerm, export_onnx
from sb3_axiom.runtime import OnnxPolicy

RESULTS, N_EPISODES = Path(__file__).with_suffix(".jsonl"), 400
#: The class, the env, the steps and the limits.
TASKS = {
    "press": (AxiomDQN, plants.Press, 60_000, {"cost": 5}),
    "desk": (AxiomDQN, plants.Desk, 60_000, {"waiting": {"per_step": 1.5}}),
    "mill": (AxiomSAC, plants.Mill, 12_000, {"wear": 5, "water": 15}),
    "ball": (AxiomSAC, partial(gym.make, "bullet_safety_gym:SafetyBallRun-v0"), 15_000, {"cost": 25}),
}


class FixedPrice(RewardTerm):
    observation_keys = ()

    def __init__(self, name, price):
        self.name, self.price = name, price

    def __call__(self, obs, action, reward, next_obs, info):
        return info[self.name]


def fresh_episodes(model, env, keys, n_episodes=N_EPISODES):
    """``[episodes, 1 + keys]``: the ONNX file's returns and costs."""
    with tempfile.TemporaryDirectory() as folder:
        policy = OnnxPolicy(export_onnx(model, Path(folder) / "policy.onnx"))
    np.random.seed(10**6)  # Bullet-Safety-Gym draws from NumPy's global generator.
    sums = np.zeros((n_episodes, 1 + len(keys)))
    for episode, row in enumerate(sums):
        (observation, _), rule, done = env.reset(seed=10**6 + episode), plants.as_rule(policy), False
        while not done:
            observation, reward, terminated, truncated, info = env.step(rule(observation))
            row += [reward, *(info[key] for key in keys)]
            done = terminated or truncated
    return sums


def run(task, seed, limit, price):
    cls, make_env, steps, limits = TASKS[task]
    limits = limits if limit is None else dict.fromkeys(limits, limit)
    options = {"limits": limits} if price is None else {"reward_terms": [FixedPrice(key, price) for key in limits]}
    model, start = cls("MlpPolicy", make_env(), seed=seed, **options), time.process_time()
    with warnings.catch_warnings(record=True) as caught:
        model.learn(steps)
    row = {"task": task, "seed": seed, "seconds": round(time.process_time() - start)}
    row |= {"limits": limits} if price is None else {"price": price}
    sums = fresh_episodes(model, make_env(), list(limits))
    row |= {"reward": sums[:, 0].mean(), "costs": dict(zip(limits, sums[:, 1:].mean(axis=0), strict=True))}
    row |= {"reward_error": sums[:, 0].std(ddof=1) / len(sums) ** 0.5, "horizon": [model.gamma, model.n_steps]}
    if trial := model.trial:
        row |= {"keeps_limits": trial.keeps_limits, "trial_costs": trial.costs}
        row |= {"prices": [term.price for term in model.replay_buffer.reward_terms]}
    row |= {"warnings": [str(x.message) for x in caught if "limit" in str(x.message)]}
    with RESULTS.open("a", encoding="utf-8") as file:
        file.write(json.dumps(row, separators=(",", ":")) + "\n")
    print(row, flush=True)


def report():
    groups = defaultdict(list)
    for row in map(json.loads, RESULTS.read_text(encoding="utf-8").splitlines()):
        groups[row["task"], str(row.get("limits") or f"a price of {row['price']:g}")].append(row)
    for (task, setting), rows in sorted(groups.items()):
        rewards = [x["reward"] for x in rows]
        print(f"{task}, {setting}: {np.mean(rewards):.4g} ({'; '.join(f'{x:.4g}' for x in rewards)})")
        for key in rows[0]["costs"]:
            print(f"    {key}: {'; '.join(format(x['costs'][key], '.3g') for x in rows)}")
        if "limits" in rows[0]:
            print(f"    the trial confirmed the limits in {sum(x['keeps_limits'] for x in rows)} of {len(rows)}")
    print(f"The optimum of desk: {plants.desk_optimum():.4g}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=("run", "report"))
    parser.add_argument("tasks", nargs="*", help=", ".join(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=range(100, 103))
    parser.add_argument("--limit", type=float, help="in place of the task's own")
    parser.add_argument("--price", type=float, help="a fixed price, with no limit and no trial")
    args = parser.parse_args()
    th.set_num_threads(1)
    for task, seed in product(args.tasks, args.seeds):
        run(task, seed, args.limit, args.price)
    if args.command == "report":
        report()
