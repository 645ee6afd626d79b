"""Time our ``predict`` and ``OnnxPolicy``'s against SB3's: the same 256×256 network, on one thread.

python benchmarks/inference.py
"""

import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from sb3_contrib import QRDQN
from stable_baselines3 import DQN, PPO, SAC, TD3

from sb3_axiom import compat, export_onnx
from sb3_axiom.runtime import OnnxPolicy

#: Our class or the one that is exported, the stock one, the env, and how many observations a call has, if it has a batch.
CASES = [
    (compat.DQN, DQN, "CartPole-v1", None),
    (compat.QRDQN, QRDQN, "CartPole-v1", None),
    (compat.TD3, TD3, "Pendulum-v1", None),
    (compat.SAC, SAC, "Pendulum-v1", None),
    (PPO, PPO, "CartPole-v1", None),
    (compat.DQN, DQN, "CartPole-v1", 16),
    (compat.SAC, SAC, "Pendulum-v1", 256),
]
ROUNDS, CALLS = 15, 300


def microseconds(predict: Callable[[Any], Any], observations: list[Any]) -> float:
    start = time.process_time()
    for observation in observations:
        predict(observation)
    return (time.process_time() - start) / len(observations) * 1e6


def main() -> None:
    th.set_num_threads(1)
    titles = ["model, observations", "SB3, µs", "`predict`", "exploring", "`OnnxPolicy`"]
    print(f"| {' | '.join(titles)} |\n{'| --- ' * len(titles)}|")
    for cls, stock_cls, env_id, size in CASES:
        env = gym.make(env_id)
        ours, stock = (
            x("MlpPolicy", env, policy_kwargs={"net_arch": [256, 256]}, device="cpu") for x in (cls, stock_cls)
        )
        ours.exploration_rate = stock.exploration_rate = 0.05
        with tempfile.TemporaryDirectory() as folder:
            policy = OnnxPolicy(export_onnx(ours, Path(folder, "policy.onnx")))
        observations = [env.reset(seed=seed)[0] for seed in range(CALLS)]
        observations = [np.roll(observations, n, axis=0)[:size] for n in range(CALLS)] if size else observations
        # They take turns, so that a change in the machine's load reaches all.
        predicts = [partial(x.predict, deterministic=flag) for flag in (True, False) for x in (stock, ours)] + [
            policy.predict
        ]
        rounds = [[microseconds(predict, observations) for predict in predicts] for _ in range(ROUNDS)]
        stock_greedy, greedy, stock_exploring, exploring, exported = map(statistics.median, zip(*rounds, strict=True))
        pairs = (stock_greedy, greedy), (stock_exploring, exploring), (stock_greedy, exported)
        cells = [f"{own:.0f} ({theirs / own:.1f}×)" for theirs, own in pairs]
        cells[:2] = cells[:2] if cls is not stock_cls else ["", ""]
        print(f"| {stock_cls.__name__}, {size or 1} | {stock_greedy:.0f} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
