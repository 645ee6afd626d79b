"""Time ``OnnxPolicy.predict`` against SB3's ``predict``: one observation, the same 256×256 network, one thread.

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
import torch as th
from sb3_contrib import QRDQN
from stable_baselines3 import DQN, PPO, SAC, TD3

from sb3_axiom import AxiomDQN, AxiomTD3, export_onnx
from sb3_axiom.runtime import OnnxPolicy

#: The class that is exported, the stock one that it is timed against, the env, and the observations' type.
CASES = [
    (DQN, DQN, "CartPole-v1", "float32"),
    (DQN, DQN, "CartPole-v1", "float64"),
    (AxiomDQN, DQN, "CartPole-v1", "float32"),
    (QRDQN, QRDQN, "CartPole-v1", "float32"),
    (PPO, PPO, "CartPole-v1", "float32"),
    (TD3, TD3, "Pendulum-v1", "float32"),
    (AxiomTD3, TD3, "Pendulum-v1", "float32"),
    (SAC, SAC, "Pendulum-v1", "float32"),
]
ROUNDS, CALLS = 15, 300


def microseconds(predict: Callable[[Any], Any], observations: list[Any]) -> float:
    start = time.process_time()
    for observation in observations:
        predict(observation)
    return (time.process_time() - start) / len(observations) * 1e6


def main() -> None:
    th.set_num_threads(1)
    print("| exported model, observation | SB3, µs | `OnnxPolicy`, µs | ratio |\n| --- | --- | --- | --- |")
    for cls, stock_cls, env_id, dtype in CASES:
        env = gym.make(env_id)
        exported, model = (
            each("MlpPolicy", env, policy_kwargs={"net_arch": [256, 256], **own}, device="cpu")
            for each, own in ((cls, {"plain": True}), (stock_cls, {}))
        )
        with tempfile.TemporaryDirectory() as folder:
            policy = OnnxPolicy(export_onnx(exported, Path(folder, "policy.onnx")))
        observations = [env.reset(seed=seed)[0].astype(dtype) for seed in range(CALLS)]
        # The two take turns, so that a change in the machine's load reaches both.
        predicts = (partial(model.predict, deterministic=True), policy.predict)
        rounds = [[microseconds(predict, observations) for predict in predicts] for _ in range(ROUNDS)]
        stock, ours = map(statistics.median, zip(*rounds, strict=True))
        print(f"| {cls.__name__}, {env_id}, {dtype} | {stock:.0f} | {ours:.1f} | {stock / ours:.1f} |")


if __name__ == "__main__":
    main()
