"""What each feature costs through each interface: µs of CPU time on one thread, and the ratio to the plain model's.

    python benchmarks/features.py                 # every feature, at both sizes
    python benchmarks/features.py limits traps --interfaces learn --widths 64

A model has our defaults, but for a fixed horizon and two layers of the given width. The interfaces that train make a whole
run in each round, so that the phases of a race or a trial are all in it. The features take turns.
"""

import argparse
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces

from sb3_axiom import AxiomDQN, AxiomSAC, export_onnx, registry, zoo
from sb3_axiom.runtime import OnnxPolicy


class Costly(gym.Wrapper):
    """Every tenth step or so has a cost, and is a trap."""

    def step(self, action):
        *outcome, info = self.env.step(action)
        is_trap = self.np_random.random() < 0.1
        return *outcome, info | {"cost": float(is_trap), "is_trap": is_trap}


class Queue(gym.Env):
    """Up to eight jobs to choose from."""

    observation_space = spaces.Dict(jobs=spaces.Sequence(spaces.Box(0, 1, (4,)), stack=True))
    action_space = spaces.Discrete(8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.jobs = self.np_random.random((self.np_random.integers(1, 9), 4), np.float32)
        return {"jobs": self.jobs}, {}

    def step(self, action):
        reward = float(self.jobs[action, 0])
        return self.reset()[0], reward, False, False, {}


gym.register("CostlyCartPole-v0", lambda: Costly(gym.make("CartPole-v1").unwrapped), max_episode_steps=100)
gym.register("CostlyPendulum-v0", lambda: Costly(gym.make("Pendulum-v1").unwrapped), max_episode_steps=100)
gym.register("Queue-v0", Queue, max_episode_steps=100)

#: For each: the algorithm, the env, and the arguments. The first of an algorithm's is its plain model.
FEATURES = {
    "dqn": ("dqn", "CostlyCartPole-v0", {}),
    "race": ("dqn", "CostlyCartPole-v0", {"gamma": "auto", "n_steps": "auto"}),
    "keep_best": ("dqn", "CostlyCartPole-v0", {"keep_best": True}),
    "limits": ("dqn", "CostlyCartPole-v0", {"limits": {"cost": 2}}),
    "traps": ("dqn", "CostlyCartPole-v0", {"trap_aware": True}),
    "memory": ("dqn", "CostlyCartPole-v0", {"memory": True}),
    "choose_from": ("dqn", "Queue-v0", {"choose_from": "jobs"}),
    "plugin": ("munchausen", "CostlyCartPole-v0", {"n_steps": 1}),
    "sac": ("sac", "CostlyPendulum-v0", {"gradient_steps": 1}),
    "sac-limits": ("sac", "CostlyPendulum-v0", {"gradient_steps": 1, "limits": {"cost": 2}}),
    "max_change": ("sac", "CostlyPendulum-v0", {"gradient_steps": 1, "max_change": 0.5}),
}


def arguments(feature, width):
    usual = {"gamma": 0.99, "n_steps": 2, "learning_starts": 100, "policy_kwargs": {"net_arch": [width] * 2}}
    return usual | FEATURES[feature][2]


def built(feature, width):
    algorithm, env_id, _ = FEATURES[feature]
    cls = {"dqn": AxiomDQN, "sac": AxiomSAC}.get(algorithm) or registry.algorithm(algorithm)
    return cls("MultiInputPolicy", env_id, seed=0, device="cpu", **arguments(feature, width))


# Each interface gives a function that makes so many steps, or None where the feature has no meaning there.


def learn(feature, width, folder):
    return built(feature, width).learn


def callback(feature, width, folder):
    model = built(feature, width)
    return lambda steps: model.learn(steps, lambda *_: True)


def command(feature, width, folder):
    """As ``sb3-axiom train``: with a new model, its recording, its evaluations and its files."""
    algorithm, env_id, _ = FEATURES[feature]
    config = arguments(feature, width) | {"policy": "MultiInputPolicy"}
    return lambda steps: zoo.train(
        zoo.Experiment(algorithm, env_id, config | {"n_timesteps": steps}, seed=0, device="cpu", verbose=0), folder
    )


def live(feature, width, folder):
    if feature in ("race", "keep_best"):
        return None
    model, env = built(feature, width), gym.make(FEATURES[feature][1])

    def run(steps):
        observation, _ = env.reset(seed=0)
        with model.live(background=False, log_interval=None) as agent:
            for _ in range(steps):
                observation, reward, terminated, truncated, info = env.step(agent.act(observation))
                agent.observe(reward, observation, terminated, truncated, info)
                observation = env.reset()[0] if terminated or truncated else observation

    return run


def predicting(feature, player):
    observation, _ = gym.make(FEATURES[feature][1]).reset(seed=0)

    def run(steps):
        state = None
        for _ in range(steps):
            _, state = player.predict(observation, state, deterministic=True)

    return run


def predict(feature, width, folder):
    return predicting(feature, built(feature, width))


def onnx(feature, width, folder):
    return predicting(feature, OnnxPolicy(export_onnx(built(feature, width), Path(folder, f"{feature}.onnx"))))


INTERFACES = {function.__name__: function for function in (learn, callback, command, live, predict, onnx)}


def microseconds(run, steps):
    start = time.process_time()
    run(steps)
    return (time.process_time() - start) / steps * 1e6


def column(interface, features, width, args):
    with tempfile.TemporaryDirectory() as folder:
        runs = {name: run for name in features if (run := INTERFACES[interface](name, width, folder))}
        for run in runs.values():
            run(300)
        rounds = [{name: microseconds(run, args.steps) for name, run in runs.items()} for _ in range(args.rounds)]
    cells = dict.fromkeys(features, "")
    for name in runs:
        plain = "sac" if FEATURES[name][0] == "sac" else "dqn"
        cells[name] = f"{statistics.median(times[name] for times in rounds):,.0f}"
        cells[name] += f" ({statistics.median(x[name] / x[plain] for x in rounds):.2f}×)" * (name != plain)
    return cells


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("features", nargs="*", default=list(FEATURES), help=", ".join(FEATURES))
    parser.add_argument("--interfaces", nargs="+", default=list(INTERFACES), choices=INTERFACES)
    parser.add_argument("--widths", nargs="+", type=int, default=[64, 256])
    parser.add_argument("--steps", type=int, default=5000, help="of a run; a race needs 5,000")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    th.set_num_threads(1)
    warnings.simplefilter("ignore")  # Of limits that are not kept.
    plain = {"sac" if FEATURES[name][0] == "sac" else "dqn" for name in args.features}
    features = [name for name in FEATURES if name in plain or name in args.features]
    for width in args.widths:
        columns = [column(interface, features, width, args) for interface in args.interfaces]
        print(f"\n| {width}×{width} | {' | '.join(args.interfaces)} |\n{'| --- ' * (1 + len(columns))}|")
        for name in features:
            print(f"| {name} | {' | '.join(cells[name] for cells in columns)} |", flush=True)


if __name__ == "__main__":
    main()
