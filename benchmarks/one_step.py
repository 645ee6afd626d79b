"""``fit`` and ``estimate`` on one-step logs with a known truth, beside inverse propensity scoring and Vowpal Wabbit.

    python benchmarks/one_step.py run       # whatever one_step.jsonl does not hold yet; needs vowpalwabbit
    python benchmarks/one_step.py report

The methods were worked out on seeds from 100 up, and the results are on those from 0.
"""

import argparse
import json
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import torch as th
from scipy import special

from sb3_axiom import estimate, fit


class Trial:
    """IHDP's shape: 750 people and 25 inputs, with a fifth treated at random, and noise of 1."""

    n_rows, n_inputs, n_actions = 750, 25, 2

    def __init__(self, effect):
        self.effect = effect

    def means(self, x):
        level = x[:, 0] + 0.5 * np.abs(x[:, 1])
        return np.column_stack([level, level + self.effect(x)])

    def chances(self, x):
        return np.tile([0.8, 0.2], (len(x), 1))

    def draw(self, means, rng):
        return means + rng.normal(size=len(means))


class Offers:
    """40,000 clicks on 6 offers. The deployed policy reads two of the eight inputs, and explores 5% of the time."""

    n_rows, n_inputs, n_actions = 40_000, 8, 6

    def __init__(self, seed):
        self.weights = np.random.default_rng([seed, 1]).normal(0, 0.35, (self.n_inputs, self.n_actions))

    def means(self, x):
        return special.expit(
            -1.8 + 0.6 * x[:, :1] + x @ self.weights + 0.4 * np.sign(x[:, 2:3] * x[:, 3:4]) * (np.arange(6) % 2)
        )

    def chances(self, x):
        return 0.05 / self.n_actions + 0.95 * np.eye(self.n_actions)[(x[:, :2] @ self.weights[:2]).argmax(axis=1)]

    def draw(self, means, rng):
        return 1.0 * (rng.random(len(means)) < means)


TASKS = {
    "trial, all gain": lambda _: Trial(lambda x: 4 + 0 * x[:, 0]),
    "trial, half gain": lambda _: Trial(lambda x: 3 * x[:, 2] - x[:, 3]),
    "trial, no effect": lambda _: Trial(lambda x: 0 * x[:, 0]),
    "offers": Offers,
}


def vowpal_wabbit(x, actions, rewards, chances, n_actions, fresh):
    """Its contextual bandit learner with the doubly robust reduction, at its defaults, in one pass."""
    from vowpalwabbit import Workspace

    def features(row):
        return "| " + " ".join(f"x{at}:{value:.4f}" for at, value in enumerate(row))

    learner = Workspace(f"--cb {n_actions} --cb_type dr --quiet")
    for row, action, reward, chance in zip(x, actions, rewards, chances, strict=True):
        learner.learn(f"{action + 1}:{-reward}:{chance} {features(row)}")
    return np.array([learner.predict(features(row)) - 1 for row in fresh])


def run(task, seed):
    rng = np.random.default_rng(seed)
    x, fresh = (rng.normal(size=(n, task.n_inputs)) for n in (task.n_rows, 20_000))
    actions = (task.chances(x).cumsum(axis=1) > rng.random((len(x), 1))).argmax(axis=1)
    chances, rewards = task.chances(x)[range(len(x)), actions], task.draw(task.means(x)[range(len(x)), actions], rng)
    table = pd.DataFrame(x).add_prefix("x")
    roles = {"observations": list(table), "actions": "arm", "rewards": "outcome"}
    roles |= {"probabilities": "chance"} if isinstance(task, Offers) else {}
    log = {
        "path": table.assign(arm=actions, outcome=rewards, **{"chance": chances} if "probabilities" in roles else {}),
        "columns": roles,
    }
    means = task.means(fresh)
    operator = (means * task.chances(fresh)).sum(axis=1).mean()

    def gain(choices):
        return float(means[range(len(means)), choices].mean() - operator)

    start = time.process_time()
    found = fit(log, seed=seed)
    result = {"seconds": time.process_time() - start, "chosen": next(x.name for x in found.candidates if x.chosen)}
    result |= {"best": gain(means.argmax(axis=1)), "ours": gain(found.model.predict(fresh, deterministic=True)[0])}
    result |= {"peer": gain(vowpal_wabbit(x, actions, rewards, chances, task.n_actions, fresh))}
    result |= {"verdict": found.estimate.verdict, "interval": found.estimate.interval}
    if isinstance(task, Offers):  # The best policy, by our estimate and by inverse propensity scoring.
        own = estimate(lambda row: int(task.means(row[None]).argmax()), log, seed=seed)
        scores = ((task.means(x).argmax(axis=1) == actions) / chances - 1) * rewards
        result |= {"interval of the best": own.interval, "width by IPS": 2 * 1.645 * scores.std() / len(x) ** 0.5}
    return result


def report(results):
    for name, runs in pd.DataFrame(results).groupby("task", sort=False):
        low, high = np.transpose([*runs.interval])
        print(
            f"{name}: {len(runs)} seeds, {runs.seconds.median():.1f} s, called better in {(runs.verdict == 'better').sum()}"
        )
        print(
            f"  the interval holds the fitted policy's true gain in {((low <= runs.ours) & (runs.ours <= high)).sum()}"
        )
        for side in ("ours", "peer") if runs.best.min() > 1e-9 else ():
            shares = runs[side] / runs.best
            print(f"  {side}: {shares.mean():.0%} of the possible gain, from {shares.min():.0%} to {shares.max():.0%}")
        if name == "offers":
            low, high = np.transpose([*runs["interval of the best"]])
            ratios = (high - low) / runs["width by IPS"]
            n_holding = ((low <= runs.best) & (runs.best <= high)).sum()
            print(f"  width against IPS: {ratios.min():.2f} to {ratios.max():.2f}; holds in {n_holding}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=["run", "report"])
    parser.add_argument("--seeds", nargs=2, type=int, default=[0, 10], metavar=("FIRST", "END"))
    parser.add_argument("--results", type=Path, default=Path(__file__).with_suffix(".jsonl"))
    args = parser.parse_args()
    th.set_num_threads(1)
    warnings.simplefilter("ignore")
    results = [json.loads(line) for line in args.results.read_text().splitlines()] if args.results.exists() else []
    done = {(result["task"], result["seed"]) for result in results}
    for seed in range(*args.seeds) if args.task == "run" else ():
        for name in (name for name in TASKS if (name, seed) not in done):
            results.append({"task": name, "seed": seed, **run(TASKS[name](seed), seed)})
            with args.results.open("a") as file:
                file.write(json.dumps(results[-1]) + "\n")
    report(results)


if __name__ == "__main__":
    main()
