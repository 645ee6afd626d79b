"""Whole ``learn()`` steps beside SB3's, with the same network, batch, number of updates and threads.

    python benchmarks/speed.py                      # every workload, one thread, one env
    python benchmarks/speed.py dqn-64 --threads 2 --envs 16

The contestants take turns, a slice each, so that a change in the machine's load falls on all of them; the figure is
the median slice. Construction, compilation and the first updates are timed apart, as the warm-up.
"""

import argparse
import statistics
import time
from dataclasses import dataclass, field

import gymnasium as gym
import numpy as np
import torch as th
from sb3_contrib import QRDQN
from stable_baselines3 import DQN, TD3
from stable_baselines3.common.env_util import make_vec_env

from sb3_axiom import AxiomDQN, AxiomQRDQN, AxiomTD3

SWITCHES = {"double": True, "dueling": True, "per": True, "n_steps": 3}
FAMILIES = {"DQN": (DQN, AxiomDQN), "QRDQN": (QRDQN, AxiomQRDQN), "TD3": (TD3, AxiomTD3)}


class Frames(gym.Env):
    """Four stacked 84×84 frames that cost almost nothing to make."""

    observation_space, action_space = gym.spaces.Box(0, 255, (84, 84, 4), np.uint8), gym.spaces.Discrete(6)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.film, self.time = self.np_random.integers(0, 256, (84, 84, 204), np.uint8), 0
        return self.film[..., :4], {}

    def step(self, action):
        self.time += 1
        return self.film[..., self.time : self.time + 4], float(action == 0), self.time == 200, False, {}


@dataclass
class Workload:
    family: str
    widths: list[int]
    batch_size: int
    env: object = "CartPole-v1"
    policy: str = "MlpPolicy"
    #: Given to our model alone.
    ours: dict = field(default_factory=dict)


WORKLOADS = {
    "dqn-64": Workload("DQN", [64, 64], 32),
    "dqn-64-switches": Workload("DQN", [64, 64], 32, ours=SWITCHES),
    "dqn-256": Workload("DQN", [256, 256], 64),
    "dqn-256-switches": Workload("DQN", [256, 256], 64, ours=SWITCHES),
    "qrdqn-256": Workload("QRDQN", [256, 256], 64),
    "td3-64": Workload("TD3", [64, 64], 64, "Pendulum-v1"),
    "td3-256": Workload("TD3", [256, 256], 256, "Pendulum-v1"),
    "dqn-64-torch": Workload("DQN", [64, 64], 32, ours={"engine": "torch"}),
    "dqn-cnn": Workload("DQN", [], 32, Frames, "CnnPolicy"),
}


def contestants(workload, n_envs):
    """A constructor for each library. Every step of the VecEnv is followed by one update for each env."""
    stock, ours = FAMILIES[workload.family]

    def build(constructor, **extra):
        env = make_vec_env(workload.env, n_envs, seed=0) if n_envs > 1 or callable(workload.env) else workload.env
        shared = {"train_freq": 1, "gradient_steps": n_envs, "learning_starts": 0, "buffer_size": 20_000, "seed": 0}
        shared |= {"batch_size": workload.batch_size, "policy_kwargs": {"net_arch": workload.widths}}
        return constructor(workload.policy, env, **shared, **extra)

    return {
        "ours": lambda: build(ours.with_sb3_defaults, device="cpu", **workload.ours),
        "sb3": lambda: build(stock, device="cpu"),
    }


def timed(model, steps):
    """Seconds for each step."""
    before, start = model.num_timesteps, time.perf_counter()
    model.learn(steps, reset_num_timesteps=False)
    return (time.perf_counter() - start) / (model.num_timesteps - before)


def race(workload, n_envs, rounds, slice_seconds):
    """For each library: the seconds of warm-up, and the seconds for each step."""
    models, warm_ups, steps = {}, {}, {}
    for name, build in contestants(workload, n_envs).items():
        start = time.perf_counter()
        models[name] = build()
        timed(models[name], 16)
        warm_ups[name] = time.perf_counter() - start
        steps[name] = max(16, int(slice_seconds / timed(models[name], 32)))
    slices = [{name: timed(model, steps[name]) for name, model in models.items()} for _ in range(rounds)]
    return {name: (warm_ups[name], statistics.median(times[name] for times in slices)) for name in models}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--envs", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--slice", type=float, default=0.5, help="seconds that a contestant runs in each round")
    args = parser.parse_args()
    th.set_num_threads(args.threads)
    print("| workload | ours, steps/s | ours, µs | SB3, µs | ratio | warm-up, s: ours, SB3 |\n" + "| --- " * 6 + "|")
    for name in args.workloads:
        results = race(WORKLOADS[name], args.envs, args.rounds, args.slice)
        (our_start, ours), (their_start, theirs) = results["ours"], results["sb3"]
        print(
            f"| {name} | {1 / ours:,.0f} | {ours * 1e6:,.0f} | {theirs * 1e6:,.0f} | {theirs / ours:.1f}× "
            f"| {our_start:.1f}, {their_start:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
